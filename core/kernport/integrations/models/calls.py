"""What a replacement asks of each call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernport.backends.scope import Scope, current_token
from kernport.planning import tally

_LAUNCH_BOUND_ELEMENTS = 2**18
LAUNCH_BOUND = "PyTorch's one launch is quicker for a small call without gradients"
_rounds_as_in_training = ContextVar("rounds_as_in_training", default=False)


def is_launch_bound(x: Any) -> bool:
    """As in decoding. PyTorch's fused ops then cost the host less, and so does not fusing across modules."""
    return (
        not (is_dynamo_compiling() or torch.is_grad_enabled())
        and isinstance(x, Tensor)
        and x.numel() < _LAUNCH_BOUND_ELEMENTS
        and not (_rounds_as_in_training.get() or asks_for_kernels(current_token()))
    )


@contextmanager
def rounding_as_in_training() -> Iterator[None]:
    """For a reference model, whose results are subtracted from the policy's."""
    token = _rounds_as_in_training.set(True)
    try:
        yield
    finally:
        _rounds_as_in_training.reset(token)


@lru_cache
def asks_for_kernels(token: str) -> bool:
    scope = Scope.decode(token)
    return bool(scope.strict or scope.simulate or scope.backend or scope.op_backends)


def is_row_major(x: Tensor) -> bool:
    """Whether PyTorch's elementwise ops would give a contiguous result, as the kernels do."""
    if x.is_contiguous():
        return True
    inner = 0
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if size != 1 and stride != 0:
            if stride < inner:
                return False
            inner = stride
    return True


def left_to(function: Callable[..., Any], what: str, reason: str) -> Callable[..., Any]:
    """The function, once `kernport run` has counted that it runs in a kernel's place."""
    if not is_dynamo_compiling():
        tally.count_fallback(what, reason)
    return function
