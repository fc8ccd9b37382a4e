"""What the dispatcher knows of an overload, and which overloads are one op's in-place and `out=` forms."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

COMPOSITE = "CompositeImplicitAutograd"
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def find_overload(name: str) -> OpOverload | None:
    """By a name such as "sort.stable". None if this release of PyTorch lacks it."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def name_of(op: OpOverload) -> str:
    return str(op.name().removeprefix("aten::"))


def has_kernel_for(op: OpOverload, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def is_composite(op: OpOverload) -> bool:
    """Whether autograd sees only the ops that it calls."""
    return has_kernel_for(op, COMPOSITE) and not has_kernel_for(op, "Autograd")


def has_composite_kernel(op: OpOverload) -> bool:
    if op.name().endswith("_overrideable"):  # its kernel only raises
        return False
    return has_kernel_for(op, COMPOSITE, "CompositeExplicitAutograd") or is_structured(op)


def is_structured(op: OpOverload) -> bool:
    """Such a kernel checks the arguments, allocates, and calls the `out=` form."""
    return has_kernel_for(op, "CompositeExplicitAutogradNonFunctional")


@cache
def out_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


def is_in_place(op: OpOverload) -> bool:
    name = op._schema.name.partition("::")[2]
    return bool(op._schema.is_mutable and (name.startswith("__i") or name.endswith("_")))


@cache
def _signature(op: OpOverload) -> tuple[Any, ...]:
    inputs = [argument for argument in op._schema.arguments if not argument.is_out]
    return tuple(
        (str(a.type), a.kwarg_only) for a in inputs if not (a.kwarg_only and a.name in _TENSOR_OPTIONS)
    )


def _matching(op: OpOverload, packet_name: str) -> Iterator[OpOverload]:
    packet = getattr(torch.ops.aten, packet_name, None) if op.namespace == "aten" else None
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        # A packet also holds TorchScript's builtins, which the dispatcher does not know.
        if (
            other is not op
            and _signature(other) == _signature(op)
            and torch._C._dispatch_has_kernel(other.name())
        ):
            yield other


@cache
def mutating_forms(op: OpOverload) -> tuple[OpOverload, ...]:
    """The in-place and `out=` forms of a functional overload."""
    if is_in_place(op) or out_names(op):
        return ()
    name = op._schema.name.partition("::")[2]
    in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
    outs = [form for form in _matching(op, name) if len(out_names(form)) == len(op._schema.returns) > 0]
    return *filter(is_in_place, _matching(op, in_place)), *outs


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    name = op._schema.name.partition("::")[2]
    if is_in_place(op):
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return next((other for other in _matching(op, name) if op in mutating_forms(other)), None)
