"""The ops that need no kernel of their own and that PyTorch does not decompose, such as views and reads."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.overloads import find_overload
from kernport.integrations.bare.recurrent import CELLS

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA_OPS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
)

DEVICE_OPS = frozenset({
    *_METADATA_OPS, "empty.memory_format", "empty_strided", "empty_like", "empty_permuted", "new_empty",
    "new_empty_strided", "resize_", "_unsafe_view", "_copy_from", "_local_scalar_dense", "record_stream",
})  # fmt: skip
"""Allocation, views and reads."""


def _on_metadata(name: str, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel, which touches no data."""
    op = find_overload(name)
    assert op
    return op.redispatch(_CPU, *args, **kwargs)


def _set_storage(self: Tensor, source: torch.UntypedStorage) -> Tensor:
    return self.set_(source, 0, (source.nbytes() // self.itemsize,), (1,))


def _set_tensor(self: Tensor, source: Tensor) -> Tensor:
    return self.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _equal(self: Tensor, other: Tensor) -> bool:
    return self.shape == other.shape and bool((self == other).all())


def _assert(self: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if not self:
        raise RuntimeError(message)


def _unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inv_scale.reshape(()))


def _update_scale(
    scale: Tensor, steps: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, grown = found_inf.reshape(()) != 0, scale * growth
    is_due = steps + 1 == interval
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    steps.copy_((steps + 1).masked_fill(is_due | overflowed, 0))
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))


def _searchsorted(
    boundaries: Tensor, values: Any, *, side: Any = None, sorter: Any = None, **flags: bool
) -> Any:
    if boundaries.dim() != 1 or side not in (None, "left", "right"):
        return NotImplemented
    flags["right"] = side == "right" or flags.get("right", False)
    return torch.bucketize(values, boundaries if sorter is None else boundaries[sorter], **flags)


def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64) or (repeats < 0).any():
        raise RuntimeError("repeat_interleave expects a vector of int32 or int64 repeats, none negative")
    ends = repeats.cumsum(0)
    if output_size not in (None, total := int(ends[-1])):
        raise RuntimeError(f"repeat_interleave expects an output_size of {total}, but got {output_size}")
    positions = torch.arange(total, device=repeats.device)
    return torch.bucketize(positions, ends, right=True, out_int32=repeats.dtype == torch.int32)


def _unique_consecutive(
    self: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None and (self.dim() != 1 or dim not in (0, -1)):
        return NotImplemented
    values, nothing = self.flatten(), self.new_empty(0, dtype=torch.int64)
    is_first = torch.cat([values.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    starts = is_first.nonzero().flatten()
    return (
        values[starts],
        (is_first.cumsum(0) - 1).view(self.shape) if inverse else nothing,
        starts.diff(append=starts.new_full((1,), len(values))) if counts else nothing,
    )


def _unique(self: Tensor, _sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    ordered, order = self.flatten().sort()
    values, ranks, totals = _unique_consecutive(ordered, inverse, counts)
    return values, ranks.scatter(0, order, ranks).view(self.shape) if inverse else ranks, totals


BASICS: dict[str, Call] = {
    **{name: partial(_on_metadata, name) for name in _METADATA_OPS},
    **CELLS,
    "set_.source_Storage": _set_storage,
    "set_.source_Tensor": _set_tensor,
    "set_": lambda self: _set_tensor(self, self.new_empty(0)),
    "_local_scalar_dense": lambda self: self.cpu().item(),
    "_fused_sdp_choice": lambda *args, **kwargs: torch._C._SDPBackend.MATH.value,
    "_efficientzerotensor": torch.zeros,
    "searchsorted.Tensor": _searchsorted,
    "searchsorted.Scalar": _searchsorted,
    "repeat_interleave.Tensor": _repeat_interleave,
    "unique_consecutive": _unique_consecutive,
    "_unique2": _unique,
    "_unique": lambda *args: _unique(*args)[:2],
    "equal": _equal,
    "_assert_async": _assert,
    "_assert_async.msg": _assert,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
}
