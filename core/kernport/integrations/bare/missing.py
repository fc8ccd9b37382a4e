"""The error for a call that nothing serves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernport.errors import MissingOpError
from kernport.integrations.bare.overloads import functional_form, name_of, out_names
from kernport.records import dtype_name


class Missing(NamedTuple):
    op: OpOverload
    refusal: str | None
    """Why Kernport's op did not take the call, if there is one."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _usual_name(op: OpOverload) -> str:
    """ATen sends many a functional call on to the `out=` form."""
    return str(((out_names(op) and functional_form(op)) or op).name())


def missing_error(missing: Missing, *, is_circular: bool) -> MissingOpError:
    op, refusal, args, kwargs = missing
    values = tree_leaves((args, [value for name, value in kwargs.items() if name not in out_names(op)]))
    tensors = [value for value in values if isinstance(value, Tensor)]
    device = next(
        (x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not x.is_cpu), None
    )
    shown = ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors[:4])
    kernels = refusal.replace(" under strict()", "") if refusal else "Kernport has no op for it"
    name = _usual_name(op)
    error = MissingOpError(
        f"{name} cannot run on {device or kwargs.get('device')}, which has no operator library"
        f"{f' (inputs: {shown})' if shown else ''}.\n"
        f"{kernels}\n"
        f"PyTorch {'decomposes it only into itself' if is_circular else 'has no decomposition of it'}.\n"
        f"To add it, {_how_to_add(functional_form(op) or op)}. Or move the tensors to the CPU for this call."
    )
    error.op = name
    return error


def _how_to_add(op: OpOverload) -> str:
    name, by_torch = name_of(op), "register a kernel for the device with torch.library"
    if op.namespace != "aten":
        return by_torch
    if torch.Tag.pointwise in op.tags:
        return f'write it as a function under @kernport.pointwise(aten="{name}"), or {by_torch}'
    return f'give a plugin\'s op a kernport.Lowering(name="{name}", ...), or {by_torch}'


def reached_from(op: OpOverload, error: MissingOpError) -> None:
    """Each caller replaces the last, so the message names the outermost op."""
    error.caller = None if _usual_name(op) == error.op else _usual_name(op)
