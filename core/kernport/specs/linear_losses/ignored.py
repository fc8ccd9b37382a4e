"""Drops the ignored tokens before the head, so that they cost no matmul.

A library's GEMM takes its sizes from the host, which therefore has to know how many tokens count. Where it
can neither wait for that nor is given a bound, as in a CUDA graph, all tokens go on and the kernels mask the
ignored.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
from torch.compiler import is_dynamo_compiling

from kernport.backends.device_runtime import runtime_of
from kernport.dispatch.interception import is_eager, is_watched, needs_reference
from kernport.specs.common import is_floating
from kernport.specs.validity import is_invalid
from kernport.tuning.sizes import ceil_div

KEPT_MULTIPLE = 64
"""The kept tokens are a multiple of this, which leaves the library fewer GEMM shapes to plan."""
_MIN_WORK_TO_WAIT = 2**38
"""Multiply-adds of one GEMM. The wait idles a device for some 0.2 ms, which would show in a smaller call."""
_TRACERS = _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.FUNCTIONAL
_TOO_MANY = "more targets are not ignored than max_targets allows"


class Kept(NamedTuple):
    positions: Tensor
    """The counted tokens in their order, and then a few ignored ones."""
    shape: torch.Size
    """Of all the targets."""

    def gather(self, per_token: Tensor) -> Tensor:
        return per_token.flatten(0, len(self.shape) - 1).index_select(0, self.positions)

    def scatter(self, values: Tensor) -> Tensor:
        """With 0 for the dropped tokens."""
        whole = values.new_zeros(self.shape)
        whole.view(-1).index_copy_(0, self.positions, values)
        return whole


def find_kept(input: Any, weight: Any, target: Any, ignore_index: Any, max_targets: Any) -> Kept | None:
    """None if all tokens go on. So do bad arguments, for the op to name the cause."""
    if isinstance(max_targets, Tensor):
        max_targets = operator.index(max_targets)
    if max_targets is not None and not (isinstance(max_targets, int) and max_targets >= 0):
        raise ValueError(f"max_targets must be None or an int of 0 or more, but got {max_targets!r}")
    if not (isinstance(target, Tensor) and target.numel() > KEPT_MULTIPLE and isinstance(ignore_index, int)):
        return None
    if not (is_floating(input, weight) and weight.dim() == 2 and target.dtype in (torch.int64, torch.int32)):
        return None
    if target.shape != input.shape[:-1] or target.device != input.device or target.is_meta:
        return None
    if max_targets is None:
        is_worth_it = target.is_cpu or target.numel() * weight.numel() >= _MIN_WORK_TO_WAIT
        if not (is_worth_it and can_count(target, input, weight)):
            return None
        max_targets = int((target != ignore_index).sum())
    elif needs_reference((target, input, weight)):
        return None
    rows = max(1, ceil_div(max_targets, KEPT_MULTIPLE)) * KEPT_MULTIPLE
    if rows >= target.numel():
        return None
    is_ignored, order = (target.flatten() == ignore_index).int().sort(stable=True)
    if is_dynamo_compiling():
        torch._assert_async(is_ignored[rows], _TOO_MANY)
    elif is_invalid(is_ignored[rows], _TOO_MANY):
        raise ValueError(f"{_TOO_MANY}, which is {max_targets}")
    return Kept(order[:rows], target.shape)


def can_count(target: Tensor, *others: Tensor) -> bool:
    """Whether the host may read a value of it: no tracer or graph would record that as a constant."""
    tensors = target, *others
    if not (is_eager(tensors) or (is_watched(tensors) and not any(map(_get_dispatch_mode, _TRACERS)))):
        return False
    if target.is_cpu or target.is_meta:
        return target.is_cpu
    runtime = runtime_of(target.device)
    return runtime is not None and not runtime.is_capturing()
