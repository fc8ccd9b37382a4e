"""Spares a forward the host sync with which transformers finds out whether its rows are packed.

The sync drains the device's queue, which then idles while the host launches the first layer. There is no
interface for that check, so its caller is wrapped during a patched module's call, and only acts on our view.
"""

import ast
import inspect
import re
import sys
from collections.abc import Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from kernport.integrations.models.callees import forward_and_callees
from kernport.integrations.models.parts.lazy_masks import MASKING
from kernport.integrations.models.rewriting.source import tree_of
from kernport.integrations.models.rewriting.syntax import uses
from kernport.nn.stock import (
    NotStockError,
    Stock,
    global_paths,
    has_stock_decorators,
    home_of,
    stock_function,
)

_CALLER, _POSITIONS = "_preprocess_mask_arguments", "position_ids"
_DEFAULT = re.compile(
    r"if position_ids is None:"
    r"\s+(\w+) = (\w+)\.get_seq_length\(\) if \2 is not None else 0"
    r"\s+position_ids = torch\.arange\((\w+)\.shape\[1\], device=\3\.device\) \+ \1"
    r"\s+position_ids = position_ids\.unsqueeze\(0\)\n"
)
_PASSED_ON = re.compile(r"(position_ids=|'position_ids': |, )position_ids(?=[,)}])")
_signature = cache(inspect.signature)


class _DefaultPositions(NamedTuple):
    """A forward that, given no positions, counts them up from the cache's length: one document a row."""

    code: Stock
    place: int
    """Among the positional arguments."""


def has_default_positions(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The arguments are those that its forward gets."""
    if kwargs.get(_POSITIONS) is not None or "forward" in vars(module):
        return False
    default = _default_positions(module.__class__)
    return default is not None and len(args) <= default.place and default.code.holds()


@cache
def _default_positions(cls: Any) -> _DefaultPositions | None:
    """None unless its source shows that the masks get those very positions."""
    if not (functions := forward_and_callees(cls)):
        return None
    forward, *helpers = functions
    creators = _mask_creators(forward)
    is_direct = not any(_mask_creators(each) for each in helpers if home_of(each) != MASKING)
    if not (is_direct and has_stock_decorators(cls.forward) and (tree := tree_of(forward))):
        return None
    body = "\n".join(map(ast.unparse, tree.body[bool(ast.get_docstring(tree)) :]))
    rest, defaults = _DEFAULT.subn("", body)
    parameters = [each.arg for each in tree.args.args[1:]]
    is_known = defaults == 1 and _POSITIONS in parameters and _POSITIONS not in _PASSED_ON.sub("", rest)
    is_rebound = len(uses(_POSITIONS, [tree], ast.Store)) > 2  # beyond the default's two assignments
    if not is_known or is_rebound or any(map(_may_pass_positions_by_place, ast.walk(tree))):
        return None
    try:
        found = [stock_function(sys.modules[forward.__module__], name) for name in creators]
    except NotStockError:
        return None
    lookups = {(cls, "forward", cls.forward), *(lookup for each in found for lookup in each.lookups)}
    return _DefaultPositions(Stock(tuple(lookups)), parameters.index(_POSITIONS))


def _may_pass_positions_by_place(node: ast.AST) -> bool:
    """A mask's function takes the config first, and the positions fifth."""
    return isinstance(node, ast.Call) and len(node.args) >= 5 and "config" in ast.unparse(node.args[0])


def _mask_creators(function: FunctionType) -> set[str]:
    named = {name: function.__globals__.get(name) for name, *_ in global_paths(function.__code__)}
    return {
        name
        for name, each in named.items()
        if isinstance(each, FunctionType) and home_of(inspect.unwrap(each)) == MASKING
    }


def wrap_check() -> None:
    masking = sys.modules[MASKING]
    caller, check = (getattr(masking, name, None) for name in (_CALLER, "find_packed_sequence_indices"))
    if home_of(caller) == home_of(check) == MASKING:
        setattr(masking, _CALLER, partial(_without_sync, caller))


def unwrap_check() -> None:
    masking = sys.modules[MASKING]
    wrapper: Any = getattr(masking, _CALLER, None)
    if getattr(wrapper, "func", None) is _without_sync:
        setattr(masking, _CALLER, *wrapper.args)


def _without_sync(stock: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(type(config), "_is_packed"):
        return stock(config, *args, **kwargs)
    named = _signature(stock).bind(config, *args, **kwargs).arguments
    if type(positions := named.get(_POSITIONS)) is not Tensor:
        return stock(**named)
    is_packed = config._is_packed(*named["inputs_embeds"].shape[:2])
    if is_packed is False:
        return stock(**named | {_POSITIONS: None})
    if is_packed:
        results = stock(**named | {_POSITIONS: positions.as_subclass(_Unread)})
        if any(type(each) is _Unread for each in results):  # the documents, which are right for any rows
            return tuple(each.as_subclass(Tensor) if type(each) is _Unread else each for each in results)
    return stock(**named)


class _Unread(Tensor):
    """It denies, unread, that each row is one document."""

    def __bool__(self) -> bool:
        return False
