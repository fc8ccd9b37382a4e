"""The norms of q and k, put off until the rotation can take them in its pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models import rules
from kernport.integrations.models.calls import is_launch_bound
from kernport.integrations.models.variants import RMSNorm
from kernport.nn.inspection import can_fuse
from kernport.ops import rms_norm, rms_norm_rope
from kernport.specs.common import is_autocast, is_floating


class Deferred(NamedTuple):
    """A norm's result. The rewritten code only transposes it, and hands it to the rotation."""

    x: Tensor
    weight: Tensor
    norm: RMSNorm
    is_transposed: bool = False

    def transpose(self, *dims: int) -> "Deferred":
        return Deferred(self.x, self.weight, self.norm, True)

    @property
    def heads(self) -> Tensor:
        """The norm's input, as the rotation would see its result."""
        return self.x.transpose(1, 2) if self.is_transposed else self.x


def deferred(norm: Any, x: Any) -> Any:
    fits = not is_launch_bound(x) and can_fuse(x, "rms_norm_rope", ("rms_norm", "rope")) and x.dim() == 4
    found = as_in_forward(norm, rules.rms_norm_of(norm, x) if fits else None)
    return Deferred(x, getattr(norm, found.weight), found) if found and found.weight else norm(x)


def computed(value: Any) -> Any:
    if not isinstance(value, Deferred):
        return value
    x, weight, (_, eps, offset, dtype), is_transposed = value
    is_token_major = x.stride(1) < x.stride(2)  # which the result stays
    x = x.transpose(1, 2) if is_token_major else x
    y = rms_norm(x, x.shape[-1:], weight, eps, weight_offset=offset, dtype=dtype)
    return y.transpose(1, 2) if is_token_major != is_transposed else y


def rotated(both: Sequence[Deferred], cos: Any, sin: Any) -> tuple[Tensor, ...] | None:
    """For `rope`'s form. The results keep the projections' dtype, to which autocast would return them."""
    if not (is_floating(cos, sin) and cos.dim() == 3 and cos.shape == sin.shape):
        return None
    for each in both:
        x = each.heads
        is_cast_back = is_autocast(x) and x.dtype == torch.get_autocast_dtype(x.device.type)
        if not (is_cast_back or x.dtype == each.norm.dtype == cos.dtype == sin.dtype):
            return None
        if (
            cos.shape[1:] != x.shape[2:]
            or x.shape[3] % 2
            or not (cos.shape[0] == 1 or cos.shape[0] == x.shape[0])
        ):
            return None
    return tuple(
        [
            rms_norm_rope(each.heads, each.weight, cos, sin, each.norm.eps, weight_offset=each.norm.offset)
            for each in both
        ]
    )
