"""The reference of the stable kernel kit: each name in an `__all__` under `kernport.kernels`."""

import ast
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Iterable, Iterator
from types import ModuleType

from kernport import kernels

_INTRODUCTION = """\
# The kernel kit

<!-- `make reference` writes this file from the docstrings. -->

The stable helpers for a plugin's kernels, which keep working from release to release. Every other name under
`kernport.kernels`, such as a family's formulas and schedules, may change with the minor version: a plugin
that imports one pins that version. These modules import Triton, so import them only from the module that a
`Kernel.code` names. [plugins.md](plugins.md) shows how to write a kernel.
"""
_LINE_LENGTH = 110


def kit_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return [module for module in modules if hasattr(module, "__all__")]


def render() -> str:
    modules = kit_modules()
    index = "\n".join(
        f"- [`{module.__name__}`](#{module.__name__.replace('.', '')}): `{'`, `'.join(module.__all__)}`"
        for module in modules
    )
    sections = [document(module.__name__, inspect.getsource(module), module.__all__) for module in modules]
    return "\n".join([_INTRODUCTION, index + "\n", *sections])


def document(module: str, source: str, names: Iterable[str]) -> str:
    """A module's section, in the order of its source. That is read because a constant has no `__doc__`."""
    tree, missing = ast.parse(source), set(names)
    paragraphs = [f"## {module}", ast.get_docstring(tree)]
    missing -= set(
        re.findall(r"`(\w+)\(", "".join(re.findall(r"(?m)^\|.*", paragraphs[1] or "")))
    )  # tabulated
    for name, node, docstring in _definitions(tree):
        if name in missing and docstring:
            missing.remove(name)
            paragraphs += [f"### {name}", _declaration(node), docstring]
            for member, method, text in _definitions(node) if isinstance(node, ast.ClassDef) else ():
                if not member.startswith("_"):
                    paragraphs += [f"#### {name}.{member}", _declaration(method), text or ""]
                    missing |= set() if text else {f"{name}.{member}"}
    if missing:
        raise ValueError("; ".join(f"{module}.{name} has no docstring" for name in sorted(missing)))
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _definitions(parent: ast.Module | ast.ClassDef) -> Iterator[tuple[str, ast.stmt, str | None]]:
    """Each with its docstring. A constant's is the string that follows its assignment."""
    for node, following in itertools.zip_longest(parent.body, parent.body[1:]):
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name, node, ast.get_docstring(node)
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                yield name, node, ast.get_docstring(ast.Module([following] if following else [], []))


def _declaration(node: ast.stmt) -> str:
    if isinstance(node, ast.ClassDef):
        constructors = [method for name, method, _ in _definitions(node) if name == "__init__"]
        parameters = next((_parameters(c) for c in constructors if isinstance(c, ast.FunctionDef)), "")
        lines = [_header(f"class {node.name}", parameters, "")]
    elif isinstance(node, ast.FunctionDef):
        lines = [f"@{ast.unparse(decorator)}" for decorator in node.decorator_list]
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        lines.append(_header(f"def {node.name}", _parameters(node), returns))
    else:
        lines = [ast.unparse(node).replace("'", '"')]  # as ruff formats it
    return "\n".join(["```python", *lines, "```"])


def _parameters(function: ast.FunctionDef) -> str:
    return ast.unparse(function.args).removeprefix("self").removeprefix(", ")


def _header(start: str, parameters: str, returns: str) -> str:
    line = f"{start}({parameters}){returns}"
    if len(line) <= _LINE_LENGTH:
        return line
    rows = re.findall(rf"(.{{1,{_LINE_LENGTH - 4}}}(?:,|$)) ?", parameters)  # broken only after a comma
    return "\n    ".join([f"{start}(", *rows]) + f"\n){returns}"
