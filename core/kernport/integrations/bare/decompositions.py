"""Finds PyTorch's decomposition of an overload, or of one of its other forms."""

from functools import cache
from typing import Any

from torch import Tensor
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from kernport.integrations.bare.basics import BASICS
from kernport.integrations.bare.forms import Call, derived
from kernport.integrations.bare.gradients import by_autograd
from kernport.integrations.bare.overloads import functional_form, name_of


@cache
def find_decomposition(op: OpOverload) -> Call | None:
    if basic := BASICS.get(name_of(op)):
        return basic
    # PyTorch's own `out=` and in-place decompositions compute and copy too, but check less.
    if (functional := functional_form(op)) and (call := find_decomposition(functional)):
        return derived(op, functional, call)
    call = decomposition_table.get(op) or by_autograd(op)
    may_alias = any(result.alias_info for result in op._schema.returns)
    return call if call is None or may_alias else _unaliased(call)


def _unaliased(call: Call) -> Call:
    """A decomposition is written for tracers, and may return its input or a view of it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]

        def own(result: Tensor) -> Tensor:
            is_shared = any(_is_alias_of(result, other) for other in inputs)
            inputs.append(result)
            is_broadcast = any(
                n > 1 and not step for n, step in zip(result.shape, result.stride(), strict=True)
            )
            return result.clone() if is_shared or is_broadcast else result

        return tree_map_only(Tensor, own, call(*args, **kwargs))

    return run
