"""Each rewrite hands some neighbouring calls of a module's children to a function of `HELPERS`.

That function decides at each call whether to fuse them. If not, the same calls run in the same order. A
rewrite gives the names of the children that it took.
"""

import ast
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from kernport.integrations.models.rewriting.syntax import (
    Forward,
    assigned,
    is_straight,
    name_in,
    parsed,
    uses,
)
from kernport.records.layer import MAX_LAYERS

HELPERS = "_kernport_fused"


def fuse_residuals(forward: Forward, norms: Collection[str]) -> tuple[str, ...]:
    """`[x = a + b;] residual = x; y = self.norm(x)`, where the residual is only added to something."""
    body: list[Any] = forward.body
    pairs = [pair for pair in pairwise(body) if _forks_at_norm(forward, *pair, norms)]
    for kept, normed in pairs:
        at, residual, x, y = body.index(normed), assigned(kept), kept.value.id, normed.targets[0].id
        call = parsed(
            f"{y}, {residual} = {HELPERS}.residual_norm(0, {_reader(forward, y, at + 1)}, {x})", normed
        )
        call.value.args[0], start = normed.value.func, at - 1
        if start and assigned(before := body[start - 1]) == x and _is_sum(before.value):
            call.value.args[2:], start = [before.value.left, before.value.right], start - 1
        body[start : at + 1] = [call] if x == y else [call, parsed(f"{x} = {residual}", normed)]
    return tuple(normed.value.func.attr for _, normed in pairs)


def _forks_at_norm(forward: Forward, kept: Any, normed: Any, norms: Collection[str]) -> bool:
    residual, y = assigned(kept), assigned(normed)
    if not (residual and y and residual != y and forward.child_called(normed.value, norms)):
        return False
    if not (x := name_in(kept.value)) or x != name_in(normed.value.args[0]):
        return False
    later = forward.body[forward.body.index(normed) + 1 :]
    return all(_is_sum(forward.parent_of(use)) for name in {residual, x} - {y} for use in uses(name, later))


def _is_sum(node: Any) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _reader(forward: Forward, name: str, at: int) -> str:
    """The source of the child that alone gets this value, and of the keyword under which it does."""
    statement: Any = forward.body[at] if at < len(forward.body) else None
    call: Any = statement.value if isinstance(statement, ast.Assign) else None
    if child := forward.child_called(call):
        given = {keyword.arg: keyword.value for keyword in call.keywords} | dict(
            zip([""], call.args, strict=False)
        )
        is_dead = uses(name, statement.targets, ast.Store) or not uses(name, forward.body[at + 1 :])
        for keyword, value in given.items():
            if is_dead and keyword is not None and uses(name, [call]) == [value]:
                return f"({forward.self}.{child}, {keyword!r})"
    return "None"


def share_inputs(forward: Forward, linears: Collection[str]) -> tuple[tuple[str, ...], bool]:
    """Linear layers that read one value are computed together, and the others alone.

    It gives the former, and whether they alone read the forward's input.
    """
    calls: list[Any] = [node for node in ast.walk(forward.tree) if forward.child_called(node, linears)]
    group, span = _first_group(forward, calls)
    reads_input = False
    if group:
        x, layers = group[0].args[0].id, [ast.unparse(call.func) for call in group]
        reads_input = x == forward.input and _is_only_read_by(forward, x, group, forward.body)
        for index, call in enumerate(group):
            choice = parsed(f"_kernport_shared[{index}] if _kernport_shared else 0", call).value
            forward.replace(call, choice)
            choice.orelse = call
        first, last = forward.body[span.start], forward.body[span.stop - 1]
        forward.body.insert(span.stop, parsed("del _kernport_shared", last))
        forward.body.insert(
            span.start, parsed(f"_kernport_shared = {HELPERS}.shared({x}, {', '.join(layers)})", first)
        )
    for call in calls:
        if call not in group:
            call.func, call.args = parsed(f"{HELPERS}.projected", call).value, [call.func, *call.args]
    return tuple(call.func.attr for call in group), reads_input


def _first_group(forward: Forward, calls: list[Any]) -> tuple[list[Any], slice]:
    """Its calls in the order in which they run, and their statements."""
    body = forward.body
    places: dict[Any, int] = {
        call: at for at, statement in enumerate(body) for call in ast.walk(statement) if call in calls
    }
    ordered = sorted(places, key=lambda call: (call.end_lineno, call.end_col_offset))
    for first in ordered:
        x, group = name_in(first.args[0]), list[Any]()
        for call in ordered[ordered.index(first) :]:
            if x and name_in(call.args[0]) == x and len(group) < MAX_LAYERS:
                statements = body[places[first] : places[call] + 1]
                if all(map(is_straight, statements)) and not uses(x, statements[:-1], ast.Store):
                    group.append(call)
        span = slice(places[first], places[group[-1]] + 1 if group else 0)
        if x and len(group) > 1 and _is_only_read_by(forward, x, calls, body[span]):
            return group, span
    return [], slice(0)


def _is_only_read_by(forward: Forward, name: str, calls: list[Any], statements: list[ast.stmt]) -> bool:
    """But for its sizes."""
    parents = map(forward.parent_of, uses(name, statements))
    return all(each in calls or getattr(each, "attr", "") in ("shape", "size") for each in parents)


def defer_norms(forward: Forward, norms: Collection[str], rotations: Collection[str]) -> tuple[str, ...]:
    """`q = self.norm(...)[.transpose(1, 2)]`, likewise k, and then `q, k = rotation(q, k, ...)`."""
    for at, statement in enumerate(forward.body):
        call: Any = getattr(statement, "value", None)
        if not (
            isinstance(statement, ast.Assign)
            and isinstance(call, ast.Call)
            and name_in(call.func) in rotations
        ):
            continue
        names = [name for name in map(name_in, call.args[:2]) if name and len(uses(name, [call])) == 1]
        found = [
            _norm_behind(forward, name, at, norms)
            for name in names
            if uses(name, statement.targets, ast.Store)
        ]
        if len(found) == 2 and all(found):
            for norm in found:
                norm.func, norm.args = parsed(f"{HELPERS}.deferred", norm).value, [norm.func, *norm.args]
            return tuple(norm.args[0].attr for norm in found)
    return ()


def _norm_behind(forward: Forward, name: str, at: int, norms: Collection[str]) -> Any:
    for statement in reversed(forward.body[:at]):
        if not is_straight(statement):
            return None
        if assigned(statement) == name:
            value = statement.value  # type: ignore[attr-defined]
            value = value.func.value if _is_transpose(value) else value
            return value if forward.child_called(value, norms) else None
        if uses(name, [statement], ast.expr_context):
            return None
    return None


def _is_transpose(node: Any) -> bool:
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.keywords
    return is_method and (node.func.attr, *map(ast.unparse, node.args)) == ("transpose", "1", "2")
