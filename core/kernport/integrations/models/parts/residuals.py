"""An RMS norm together with the residual add before it, and with the add of its gradients."""

from typing import Any

import torch
from torch import Tensor

from kernport.backends.scope import current_token
from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models import rules
from kernport.integrations.models.calls import is_launch_bound
from kernport.integrations.models.parts.projections import may_fuse
from kernport.integrations.models.swapping import may_be_skipped, ours
from kernport.nn.inspection import can_fuse
from kernport.ops import add_rms_norm, rms_norm
from kernport.specs.catalog import built_in
from kernport.specs.common import is_autocast

_RMS_NORM, _ADD_RMS_NORM = built_in["rms_norm"], built_in["add_rms_norm"]


def residual_norm(norm: Any, reader: Any, x: Any, addend: Any = None) -> tuple[Any, Any]:
    """`norm(residual)` and `residual`, which is `x` plus any addend.

    `reader` is the module that alone gets the norm's result and the keyword for that, or None.
    """
    if is_launch_bound(x):
        return _unfused(norm, x, addend)
    tensors, found = (x,) if addend is None else (x, addend), None
    if all(can_fuse(each, "add_rms_norm", ("rms_norm",)) and each.is_contiguous() for each in tensors):
        widest = x if x.dtype == torch.promote_types(x.dtype, tensors[-1].dtype) else addend
        if x.shape == tensors[-1].shape and widest.dtype == torch.promote_types(x.dtype, widest.dtype):
            found = rules.rms_norm_of(norm, widest)
    if (
        found
        and found.dtype == torch.float32
        and is_autocast(x)
        and reader
        and _only_multiplies(widest, *reader)
    ):
        found = found._replace(dtype=torch.get_autocast_dtype(x.device.type))
    if (found := as_in_forward(norm, found)) is None:
        return _unfused(norm, x, addend)
    name, eps, offset, dtype = found
    weight = getattr(norm, name) if name else None
    if addend is not None:
        return add_rms_norm(x, addend, weight, eps, weight_offset=offset, dtype=dtype)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return rms_norm(x, x.shape[-1:], weight, eps, weight_offset=offset, dtype=dtype), x
    # Under `dynamic=True`, Dynamo cannot reuse a float that it first read inside an autograd function.
    return _fork(x, weight, float(eps), float(offset), dtype)  # type: ignore[no-any-return]


def _unfused(norm: Any, x: Any, addend: Any) -> tuple[Any, Any]:
    residual = x if addend is None else x + addend
    return norm(residual), residual


def _only_multiplies(x: Tensor, module: Any, keyword: str) -> bool:
    """Whether it hands that argument to linear layers alone, which would cast it to autocast's dtype."""
    if not (isinstance(module, torch.nn.Module) and may_be_skipped(module)):
        return False
    verdict = rules.verdict_of(module, x)
    readers = verdict.readers if verdict else getattr(ours(module), "readers", lambda: None)()
    return (
        readers is not None
        and keyword in ("", readers.keyword)
        and may_fuse([getattr(module, name, None) for name in readers.children])
    )


class _Fork(torch.autograd.Function):
    """The norm and its input, so that the residual stream's gradient is added in the norm's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, eps: float, offset: float, dtype: torch.dtype) -> Any:
        ctx.token, ctx.options = current_token(), ((x.shape[-1],), eps, offset)
        y, _, stats = _RMS_NORM.run_stage(
            _RMS_NORM.spec.forward, ctx.token, (x, None, weight, None), (*ctx.options, dtype, True)
        )
        ctx.save_for_backward(x, weight, stats)
        return y, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dresidual: Tensor) -> Any:
        stage: Any = _ADD_RMS_NORM.spec.backward
        options = *ctx.options, True, ctx.needs_input_grad[1], None
        dx, dweight, _ = _ADD_RMS_NORM.run_stage(
            stage, ctx.token, (dy, dresidual, *ctx.saved_tensors), options
        )
        return dx, dweight, None, None, None


def _fork(*arguments: Any) -> Any:
    return _Fork.apply(*arguments)  # type: ignore[no-untyped-call]
