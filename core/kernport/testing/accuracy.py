"""Judges a result against float64, with PyTorch's own error as the yardstick."""

import math

import torch

from kernport.records import Tolerance
from kernport.records.bypass import bypassing

_CANCELLATION = 8
"""Terms cancel where the sum of their absolute values is so many times the result."""


@bypassing
def find_inaccuracy(
    actual: torch.Tensor,
    pytorch: torch.Tensor,
    exact: torch.Tensor,
    tolerance: Tolerance,
    coarsest: torch.dtype,
    bound: torch.Tensor | None = None,
) -> str | None:
    """What is wrong with `actual`, or None. `coarsest` is the least precise dtype that the call rounds to.

    `bound` is how far the rounding of each element's terms can move it. It counts only where they cancel:
    there PyTorch's error is a matter of luck, and no yardstick.
    """
    if (actual.shape, actual.dtype, actual.device) != (pytorch.shape, pytorch.dtype, pytorch.device):
        return f"is {_describe(actual)}, and PyTorch's is {_describe(pytorch)}"
    if not actual.is_floating_point():
        return None if torch.equal(actual, pytorch) else "differs from PyTorch's"
    rounded = exact.detach().to(pytorch.dtype)
    actual, pytorch, exact, rounded = (t.detach().cpu().double() for t in (actual, pytorch, exact, rounded))
    # Where only a step of PyTorch's overflows, as its float16 sums can, the true value is right too.
    pytorch = torch.where(actual.isfinite() & rounded.isfinite() & ~pytorch.isfinite(), rounded, pytorch)
    finite = actual.isfinite() & pytorch.isfinite()
    alike = finite | (actual == pytorch) | (actual.isnan() & pytorch.isnan())
    if not alike.all():
        index = tuple((~alike).nonzero()[0].tolist())
        return f"is {actual[index].item()} at {list(index)}, and PyTorch's is {pytorch[index].item()}"
    if not finite.any():
        return None
    if bound is not None:
        cancels = bound > _CANCELLATION * torch.finfo(coarsest).eps / 2 * exact.abs()
        actual = exact.where(cancels & bound.isfinite() & ((actual - exact).abs() <= bound), actual)
    actual, pytorch, exact = actual[finite], pytorch[finite], exact[finite]
    roundings = tolerance.half_roundings if coarsest.itemsize <= 2 else tolerance.float_roundings
    # The largest error finds one bad element, and the 2-norm a small error in all of them.
    for name, order in ("largest", math.inf), ("2-norm", 2):
        error, yardstick, scale = (
            float(torch.linalg.vector_norm(values, order))
            for values in (actual - exact, pytorch - exact, exact)
        )
        allowed = tolerance.factor * yardstick + roundings * torch.finfo(coarsest).eps / 2 * scale
        if not error <= allowed:
            return (
                f"has a {name} error of {error:.3g}; PyTorch's is {yardstick:.3g}, which allows {allowed:.3g}"
            )
    return None


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
