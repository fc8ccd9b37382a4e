"""From a function to its syntax tree, and back to a function with the same globals and decorators."""

import ast
import copy
import linecache
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from kernport.nn.stock import NotStockError


def tree_of(function: FunctionType) -> ast.FunctionDef | None:
    """None unless the source that its file has now compiles to its very code."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definitions, compiled = _parsed(source)
    found = definitions.get(code.co_firstlineno) if code in compiled else None
    return copy.deepcopy(found)


@lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[dict[int, ast.FunctionDef], list[CodeType]]:
    try:
        tree = ast.parse(source)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:
        return {}, []
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return {
        min([node.lineno, *(each.lineno for each in node.decorator_list)]): node for node in definitions
    }, [*_nested(compiled)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def function_from(tree: ast.FunctionDef, original: FunctionType, names: Mapping[str, Any]) -> FunctionType:
    """The tree may use these further names. A traceback still shows the original's lines."""
    code = original.__code__
    cells = dict(zip(code.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in names.items()}
    owner = ["_", *original.__qualname__.replace("<locals>", "_").split(".")][-2]  # for its private names
    outer: Any = ast.parse(f"def outer({', '.join(cells)}):\n global {owner}\n class {owner}: pass")
    outer.body[0].body[-1].body = [tree]
    compiled = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", dont_inherit=True)
    code = next(each for each in _nested(compiled) if each.co_name == tree.name)
    return with_code(original, code, tuple(cells[name] for name in code.co_freevars))


def with_code(original: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
    return function


def inside_decorators(function: Any, change: Callable[[FunctionType], FunctionType]) -> FunctionType:
    """Copies of its decorators, around the changed function."""
    if not hasattr(function, "__wrapped__"):
        return change(function)
    cells = getattr(function, "__closure__", None) or ()
    if not any(_holds_wrapped(cell, function) for cell in cells):
        raise NotStockError("its forward has a decorator that cannot be copied")
    inner = CellType(inside_decorators(function.__wrapped__, change))
    closure = tuple(inner if _holds_wrapped(cell, function) else cell for cell in cells)
    # torch.compile tells functions apart by their code objects.
    return with_code(function, function.__code__.replace(), closure)


def _holds_wrapped(cell: CellType, wrapper: Any) -> bool:
    try:
        return cell.cell_contents is wrapper.__wrapped__
    except ValueError:  # a variable that was never set
        return False
