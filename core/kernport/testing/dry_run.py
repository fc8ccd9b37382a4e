"""Plans for calls on a known device, at any size: nothing is allocated, compiled or run."""

from collections.abc import Sequence
from typing import Any

import torch

from kernport.backends.scope import simulate
from kernport.explanation import Explanation, explain_on
from kernport.launch.binding import load_nothing
from kernport.registry import get_op


def meta(shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(
    device: str,
    shape: Sequence[int],
    dim: int = -1,
    dtype: torch.dtype = torch.bfloat16,
    op: str = "log_softmax",
    **limits: Any,
) -> Explanation:
    """Explains `op(x, dim)` for a contiguous `x`. `limits` replace those of the device's profile."""
    with simulate(device, **limits):
        return explain_on(torch.device("cpu"), op, meta(shape, dtype), dim, load=load_nothing)


def planned_example(
    device: str, op: str, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16, **keywords: Any
) -> Explanation:
    """Explains the op's example call around a tensor of this shape. `keywords` replace its arguments."""
    spec = get_op(op).spec
    named = spec.by_name(spec.example(meta(shape, dtype).requires_grad_(dtype.is_floating_point), -1))
    with simulate(device):
        return explain_on(torch.device("cpu"), op, named | keywords, load=load_nothing)
