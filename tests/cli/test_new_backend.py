"""`kernport new-backend`. tests/outside installs what it writes, and runs the whole kit on that."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kernport
from kernport.testing import compare_with_pytorch, observe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "device_type"),
    [("acme", "acme"), ("my-chip_2", "my_chip"), ("cpu", "cpu_chip"), ("nn", "nn_chip")],
)
def test_package_has_every_op_in_under_80_lines_and_claims_only_its_own_device(
    run, install, monkeypatch, name, device_type
):
    code, out, _ = run(f"new-backend {name} --json")
    package = f"kernport_{name.replace('-', '_')}"
    assert (code, f"{package}/tables/{name}.yaml" in json.loads(out)["files"]) == (0, True)
    assert len(Path(f"kernport-{name}/{package}/__init__.py").read_text().splitlines()) < 80
    monkeypatch.syspath_prepend(Path(f"kernport-{name}").absolute())
    install(name, f"from {package} import *", backend=False)

    plugin = importlib.import_module(package)
    profile = plugin.kernport_match_device(SimpleNamespace(type=device_type))
    assert (profile.device_type, plugin.kernport_runtime(profile).has_operator_library) == (
        device_type,
        False,
    )
    assert Path(f"kernport-{name}/stand_in/{plugin.kernport_backend().torch_package}.py").exists()
    (info,) = (info for info in kernport.list_backends() if info.name == name)
    assert (info.status, info.known_devices) == ("no-device", (f"{name}-example",))
    assert [op.name for op in kernport.list_ops(name)] == kernport.ops.__all__
    with kernport.simulate(f"{name}-example"), observe() as plans:
        assert compare_with_pytorch("softmax", (torch.randn(70, 100), -1)) == []
    assert (plans[0].kernel, str(plans[0].config)) == ("softmax_whole_rows", "BLOCK_ROWS=32, num_warps=8")


@pytest.mark.skipif(not importlib.util.find_spec("ruff"), reason="needs ruff")
def test_package_passes_the_projects_linter(run):
    run("new-backend acme")
    ruff = [sys.executable, "-m", "ruff", "check", "--config", Path(__file__).parents[2] / "pyproject.toml"]
    ruff += ["--config", "lint.isort.known-first-party = ['kernport']", "kernport-acme"]
    assert subprocess.run(ruff, capture_output=True, text=True).stdout == "All checks passed!\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (name, "is not a backend name")
            for name in ("''", "Acme", "2go", "a/b", "..", "'a b'", "a-", "é", "a" * 33)
        ),
        ("'acme\n'", "is not a backend name"),
        ("reference", "stands for plain PyTorch"),
        ("cuda", "installed already, by kernport-cuda"),
    ],
)
def test_bad_name_is_refused_and_nothing_is_written(run, folder, name, message):
    code, out, err = run(f"new-backend {name}")
    assert (code, out, len(err.splitlines()), contents(folder)) == (2, "", 1, {})
    assert message in err


@pytest.mark.parametrize(
    "occupy",
    [Path.mkdir, lambda path: path.write_text("mine"), lambda path: path.symlink_to("nowhere")],
    ids=["folder", "file", "dangling link"],
)
def test_whatever_has_the_folders_name_is_left_alone(run, folder, occupy):
    occupy(folder / "kernport-acme")
    before = contents(folder)
    code, _, err = run("new-backend acme")
    assert (code, "overwrites nothing" in err, contents(folder)) == (2, True, before)


def test_full_disk_leaves_no_half_package(run, folder, monkeypatch):
    def fail(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail)
    assert run("new-backend acme") == (
        2,
        "",
        "kernport: cannot write kernport-acme: No space left on device\n",
    )
    assert contents(folder) == {}
