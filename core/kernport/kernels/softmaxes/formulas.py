"""The arithmetic that every schedule shares, in float32.

A row's statistics are its `peak`, the maximum, and its `total`, the sum of exp(x - peak).
"""

import triton
import triton.language as tl

from kernport.records import Config, Footprint, Launch

__all__ = [
    "LOWEST", "PADDING", "as_logits", "exp_for_sum", "fold_block", "gradient_sum_bytes", "gradient_terms",
    "input_gradient", "is_log", "merge_statistics", "normalize", "total_terms", "whole_tile_footprint",
]  # fmt: skip

LOWEST = tl.constexpr(-3.4028234663852886e38)
"""A running peak starts here and not at -inf, where exp(-inf - -inf) would turn a masked stretch into NaN."""
PADDING = tl.constexpr(float("-inf"))
"""The logit of a lane past the row's end."""


def is_log(launch: Launch) -> bool:
    """The `LOG` argument."""
    return launch.kernel.op == "log_softmax"


def input_bytes(launch: Launch) -> int:
    """The bytes an element that a stage reads."""
    return sum(dtype.itemsize for dtype in launch.dtypes[:-1])


def whole_tile_footprint(launch: Launch, config: Config, *, packed: bool = True) -> Footprint:
    """For a kernel that keeps all that it loads. Only vector loads leave two halves `packed` in 4 bytes."""
    elements, inputs = launch.tile_elements(config), len(launch.dtypes) - 1
    held = max(4, input_bytes(launch)) if packed else 4 * inputs
    return launch.memory_model.footprint(
        held=held * elements,
        staged=(4 * inputs - held) * elements,  # widened to float32
        live=4 * inputs * elements,
        intermediates=8 * elements,
        loaded=input_bytes(launch) * elements,
    )


def gradient_sum_bytes(launch: Launch) -> int:
    """The bytes an element that a backward reads for its row sum: log_softmax needs no `y` for it."""
    return sum(dtype.itemsize for dtype in launch.dtypes[: 1 if is_log(launch) else 2])


@triton.jit
def as_logits(x: tl.tensor, y_ptr: tl.tensor) -> tl.tensor:
    """In float32, after a cast to the output's dtype, which PyTorch makes before it computes."""
    if x.dtype != y_ptr.dtype.element_ty:
        x = x.to(tl.float32).to(y_ptr.dtype.element_ty)
    return x.to(tl.float32)


@triton.jit
def exp_for_sum(x: tl.tensor) -> tl.tensor:
    """Cheaper than `tl.exp`, because it may flush results below 1e-38, which no total of 1 or more sees."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def total_terms(x: tl.tensor, peak: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """exp(x - peak), for a tile that stays on chip. softmax's are those of `normalize`, and computed once."""
    if LOG:
        return exp_for_sum(x - peak)
    else:
        return tl.exp(x - peak)


@triton.jit
def online_softmax_row_step(
    x: tl.tensor, peak: tl.tensor, total: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's statistics after one more block, for a core that reduces a whole tile with no barrier."""
    raised = tl.maximum(peak, tl.max(x, AXIS, keep_dims=True))
    return raised, total * tl.exp(peak - raised) + tl.sum(tl.exp(x - raised), AXIS, keep_dims=True)


@triton.jit
def merge_statistics(peaks: tl.tensor, totals: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's statistics, from those of its parts, which lie along `AXIS`."""
    peak = tl.max(peaks, AXIS, keep_dims=True)
    return peak, tl.sum(totals * exp_for_sum(peaks - peak), AXIS, keep_dims=True)


@triton.jit
def normalize(x: tl.tensor, peak: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """The result, from the row's statistics."""
    if LOG:
        # In this order: adding the logarithm to a large peak first would round it away.
        return (x - peak) - tl.log(total)
    else:
        return tl.exp(x - peak) * (1.0 / total)


@triton.jit
def gradient_terms(dy: tl.tensor, y: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """What a backward sums along the row."""
    if LOG:
        return dy.to(tl.float32)
    else:
        return dy.to(tl.float32) * y.to(tl.float32)


@triton.jit
def input_gradient(dy: tl.tensor, y: tl.tensor, row_sum: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """`row_sum` is the sum of the row's `gradient_terms`."""
    if LOG:
        return dy.to(tl.float32) - tl.exp(y.to(tl.float32)) * row_sum
    else:
        return y.to(tl.float32) * (dy.to(tl.float32) - row_sum)
