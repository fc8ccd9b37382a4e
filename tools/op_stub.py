"""Tells type checkers where each op is defined, since `kernport.ops` finds them only when it runs."""

import ast
from collections.abc import Iterator
from pathlib import Path

import kernport

_FOLDER = Path(kernport.ops.__file__).parent / "specs"


def render() -> str:
    imports = [f"from {module} import {name} as {name}" for module, name in sorted(_definitions())]
    return "\n".join(
        [
            "# `make reference` writes this file.",
            "from collections.abc import Callable",
            "from typing import Any",
            "",
            *imports,
            "",
            "__all__ = [",
            *(f'    "{name}",' for name in kernport.ops.__all__),
            "]",
            "",
            "def __getattr__(name: str) -> Callable[..., Any]: ...",
            "",
        ]
    )


def _definitions() -> Iterator[tuple[str, str]]:
    """Each module-level assignment to an op's name, or decorated function of it."""
    ops = set(kernport.ops.__all__)
    for path in _FOLDER.rglob("*.py"):
        module = ".".join(["kernport.specs", *path.relative_to(_FOLDER).with_suffix("").parts])
        for statement in ast.parse(path.read_text("utf-8")).body:
            if isinstance(statement, ast.FunctionDef) and statement.decorator_list and statement.name in ops:
                yield module, statement.name
            for target in statement.targets if isinstance(statement, ast.Assign) else ():
                if isinstance(target, ast.Name) and target.id in ops:
                    yield module, target.id
