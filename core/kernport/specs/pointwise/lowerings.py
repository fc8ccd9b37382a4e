"""Finds the ATen overloads that a pointwise op serves: functional, in-place, `out=` and `_foreach_`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from kernport.records import Lowering
from kernport.specs.pointwise.definition import Pointwise

_Function = Callable[..., Any]


def lowerings_of(op: Pointwise, aten: str, function: _Function) -> Iterator[Lowering]:
    """`aten` is an op's name without an overload. It takes the op's arguments, in their order."""
    for name in aten, f"{aten}_", f"_foreach_{aten}", f"_foreach_{aten}_":
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            overload = f"{name}.{schema.overload_name}".rstrip(".")
            if _is_leaf(overload) and _takes(op, schema) and (call := _adapted(function, schema)):
                yield Lowering(name=overload, call=call)


def _is_leaf(overload: str) -> bool:
    """Autograd sees only a pure composite's parts, and some overloads exist only in TorchScript."""
    name = f"aten::{overload}"
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return torch._C._dispatch_has_kernel(name) and (
        has_kernel("CPU") or not has_kernel("CompositeImplicitAutograd")
    )


def _takes(op: Pointwise, schema: Any) -> bool:
    inputs, parameters = [each for each in schema.arguments if not each.is_out], op.signature.parameters
    required = sum(each.default is each.empty for each in parameters.values())
    # One CPU tensor that holds a number for each call.
    packs_scalars = any((each.name, str(each.type)) == ("scalars", "Tensor") for each in inputs)
    has_keywords = all(each.name in parameters for each in inputs if each.kwarg_only)
    return required <= len(inputs) <= len(parameters) and has_keywords and not packs_scalars


def _adapted(function: _Function, schema: Any) -> _Function | None:
    outs, is_foreach = [each.name for each in schema.arguments if each.is_out], "_foreach_" in schema.name

    def in_place(input: Any, *args: Any, **kwargs: Any) -> Any:
        function(input, *args, out=input, **kwargs)
        return None if is_foreach else input

    def into(*args: Any, **kwargs: Any) -> Any:
        out = tuple(map(kwargs.pop, outs))
        return function(*args, out=out if len(out) > 1 else out[0], **kwargs)

    if outs:
        return None if is_foreach else into
    return in_place if schema.is_mutable else function
