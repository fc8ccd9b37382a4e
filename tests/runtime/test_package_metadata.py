"""Discovery beside packages whose metadata is odd, stale or missing."""

import sys

import pytest
import torch

import kernport
from kernport.backends import discovery


def statuses():
    return {backend.name: backend.status for backend in kernport.list_backends()}


@pytest.mark.parametrize("metadata", [None, b"", b"Name: \xff\n"], ids=["absent", "empty", "not UTF-8"])
def test_plugin_without_readable_metadata_is_broken_and_ops_run(install, tmp_path, metadata):
    others = statuses()
    file = tmp_path / f"{install('acme')}-1.0.dist-info" / "METADATA"
    file.unlink() if metadata is None else file.write_bytes(metadata)
    with pytest.warns(kernport.PluginWarning, match="no readable METADATA"):
        assert statuses() == others | {"acme": "broken"}
    assert kernport.ops.softmax(torch.zeros(2), 0).tolist() == [0.5, 0.5]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its importlib-metadata lets a stale folder hide one")
def test_odd_entry_point_and_stale_folder_hide_no_plugin(install, tmp_path, monkeypatch):
    module = install("acme")
    expected, earlier = statuses(), tmp_path / "earlier"
    (earlier / f"{module}-0.1.dist-info").mkdir(parents=True)
    (odd := earlier / "odd-1.dist-info").mkdir()
    (odd / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (odd / "entry_points.txt").write_text("[manifests]\nv = v:data/my-manifest.yaml\n")
    monkeypatch.syspath_prepend(earlier)
    discovery.forget_plugins()
    assert statuses() == expected
    assert expected["acme"] == "no-device"
