"""The error for a call that nothing serves."""

import textwrap
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from kernport.errors import MissingOpError
from kernport.integrations.bare.overloads import functional_form, name_of, out_names
from kernport.integrations.overrides import tensors_among
from kernport.records import dtype_name
from kernport.specs.walks import REAL_DTYPES

_MAX_SHOWN = 4


class Unserved(NamedTuple):
    """A call that got no kernel."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    refusal: str | None
    """Why Kernport's op did not take it, if there is one."""


def usual_name(op: OpOverload) -> str:
    """ATen sends many a functional call on to the `out=` form."""
    return str(((out_names(op) and functional_form(op)) or op).name())


def missing_error(unserved: Unserved, why_not_decomposed: str) -> MissingOpError:
    op, args, kwargs, refusal = unserved
    tensors, name = tensors_among((*args, *kwargs.values())), usual_name(op)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), kwargs.get("device"))
    shown = [f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors_among(args)[:_MAX_SHOWN]]
    dtypes = {*(tensor.dtype for tensor in tensors), kwargs.get("dtype") or torch.float32}
    unusual = " or ".join(sorted(dtype_name(dtype) for dtype in dtypes if dtype not in REAL_DTYPES))
    reasons = [
        refusal.replace(" under strict()", "") if refusal else "Kernport has no op for it",
        why_not_decomposed,
    ]
    lines = [
        f"{name}({', '.join(shown)}) cannot run on {device}, which has no operator library:",
        *(textwrap.indent(reason, "  ") for reason in reasons),
        *([f"Use another dtype than {unusual}."] if refusal and unusual else []),
        f"To add the op, {_how_to_add(functional_form(op) or op)}.",
    ]
    error = MissingOpError("\n".join(lines))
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
    error.caller = None if usual_name(op) == error.op else usual_name(op)
