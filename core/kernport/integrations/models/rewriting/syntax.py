"""Reads and edits a forward's statements."""

import ast
from collections.abc import Collection, Iterable
from typing import Any

_BRANCHING = (
    ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.NamedExpr, ast.comprehension, ast.Yield, ast.Await,
)  # fmt: skip


class Forward:
    def __init__(self, tree: ast.FunctionDef) -> None:
        self.tree, self.body = tree, tree.body
        self.self, self.input, *_ = *(each.arg for each in (*tree.args.posonlyargs, *tree.args.args)), "", ""

    def child_called(self, node: Any, among: Collection[str] | None = None) -> str | None:
        """The name in `self.name(...)`. With `among`, it must be one of those, and get one argument."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return None
        if name_in(node.func.value) != self.self:
            return None
        is_plain = len(node.args) == 1 and not node.keywords and not isinstance(node.args[0], ast.Starred)
        return node.func.attr if among is None or (is_plain and node.func.attr in among) else None

    def replace(self, old: ast.AST, new: ast.AST) -> None:
        parent = self.parent_of(old)
        for field, value in ast.iter_fields(parent):
            if isinstance(value, list):
                value[:] = [new if each is old else each for each in value]
            elif value is old:
                setattr(parent, field, new)

    def parent_of(self, node: ast.AST) -> ast.AST:
        return next(
            each for each in ast.walk(self.tree) if any(c is node for c in ast.iter_child_nodes(each))
        )


def parsed(source: str, where: Any) -> Any:
    """One statement, at that node's place in the file."""
    (statement,) = ast.parse(source).body
    for node in ast.walk(statement):
        ast.copy_location(node, where)
    return statement


def name_in(node: Any) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def uses(name: str, nodes: Iterable[ast.AST], context: type = ast.Load) -> list[ast.Name]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each for each in found if each.id == name and isinstance(each.ctx, context)]


def assigned(statement: Any) -> str | None:
    """The name in `name = ...`."""
    is_single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return name_in(statement.targets[0]) if is_single else None


def is_straight(statement: ast.stmt) -> bool:
    """Whether all of it always runs, and it changes nothing but local names, as far as its text shows."""
    return isinstance(statement, ast.Assign | ast.Return) and not any(
        isinstance(node, _BRANCHING)
        or (isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))
        for node in ast.walk(statement)
    )
