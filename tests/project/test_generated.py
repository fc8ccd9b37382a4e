"""The generated files are current, and the public API is as it was pinned."""

import ast

import pytest

import public_api
from regenerate import PUBLIC_API, RENDERERS, ROOT


@pytest.mark.parametrize("name", RENDERERS)
def test_generated_file_is_current(name):
    written, current = (ROOT / name).read_text("utf-8"), RENDERERS[name]()
    if name == PUBLIC_API:
        assert public_api.lost_lines(written, current) == [], "a released name has to stay"
    assert written.splitlines() == current.splitlines(), "run `make reference`"


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("kernport.f(x, dim=-1, *, dtype=None)\nkernport.g()", True),
        ("kernport.f(x, dim=0)", False),
        ("kernport.f(dim=-1, x)", False),
        ("kernport.f(x, other=0, dim=-1)", False),
        ("kernport.f(x, dim=-1, *, required)", False),
        ("kernport.f(input, dim=-1)", False),
        ("kernport.g(x, dim=-1)", False),
    ],
)
def test_pinned_line_may_only_gain_parts(now, is_kept):
    assert (public_api.lost_lines("# Names\nkernport.f(x, dim=-1)\n", now) == []) == is_kept


def imports_from_kernport(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "kernport":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_plugins_and_examples_import_only_pinned_names():
    pinned = {
        line.split("(")[0].split(":")[0] for line in (ROOT / PUBLIC_API).read_text("utf-8").splitlines()
    }
    sources = [
        *ROOT.glob("plugins/*/kernport_*/**/*.py"),
        *ROOT.glob("examples/**/*.py"),
        ROOT / "core/kernport/cli/template/package/softmax.py.in",
    ]
    imported = {name for path in sources for name in imports_from_kernport(path)}
    assert len(imported) > 100
    assert sorted(imported - pinned) == []
