"""The fp32 arithmetic that all kernels of softmax and log_softmax share.

A row's statistics are `row_max`, its maximum, and `sum_exp`, the sum of exp(x - row_max).
"""

import triton
import triton.language as tl

from kernport.records import Config, Footprint, Launch

__all__ = ["PADDING", "as_logits"]

LOWEST = tl.constexpr(-3.4028234663852886e38)
"""The initial running max. With -inf, a fully masked block would give exp(-inf - -inf), which is NaN."""
PADDING = tl.constexpr(float("-inf"))
"""-inf, as the `other` of a masked load of logits: such a lane adds nothing to the max or the sum of exp."""


def is_log(launch: Launch) -> bool:
    """The `LOG` argument."""
    return launch.kernel.op == "log_softmax"


def input_bytes(launch: Launch) -> int:
    """The bytes per element that a stage reads."""
    return sum(dtype.itemsize for dtype in launch.dtypes[:-1])


def whole_tile_footprint(launch: Launch, config: Config, *, packed: bool = True) -> Footprint:
    """For a kernel that keeps all it loads. Only vector loads leave 16-bit values `packed` in pairs."""
    elements, inputs = launch.tile_elements(config), len(launch.dtypes) - 1
    held = max(4, input_bytes(launch)) if packed else 4 * inputs
    return launch.memory_model.footprint(
        held=held * elements,
        staged=(4 * inputs - held) * elements,  # upcast to fp32
        live=4 * inputs * elements,
        intermediates=8 * elements,
        loaded=input_bytes(launch) * elements,
    )


def gradient_sum_bytes(launch: Launch) -> int:
    """The bytes per element that a backward reads for its row sum. log_softmax needs no `y` for it."""
    return sum(dtype.itemsize for dtype in launch.dtypes[: 1 if is_log(launch) else 2])


@triton.jit
def as_logits(x: tl.tensor, y_ptr: tl.tensor) -> tl.tensor:
    """The loaded tile `x` in fp32, after rounding it to the element type of the output pointer `y_ptr`.

    PyTorch casts the input to `dtype` before it computes a softmax, so a kernel must too. Nothing is read or
    written through `y_ptr`.
    """
    if x.dtype != y_ptr.dtype.element_ty:
        x = x.to(tl.float32).to(y_ptr.dtype.element_ty)
    return x.to(tl.float32)


@triton.jit
def exp_for_sum(x: tl.tensor) -> tl.tensor:
    """A faster `tl.exp`. It may flush results below 1e-38, which cannot change a sum of 1 or more."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def exp_terms(x: tl.tensor, row_max: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """exp(x - row_max) of a tile that stays on chip. softmax shares it with `normalize`, by CSE."""
    if LOG:
        return exp_for_sum(x - row_max)
    else:
        return tl.exp(x - row_max)


@triton.jit
def online_softmax_row_step(
    x: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Online softmax with one accumulator per row, for a core that reduces a whole tile with no barrier."""
    new_max = tl.maximum(row_max, tl.max(x, AXIS, keep_dims=True))
    return new_max, sum_exp * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max), AXIS, keep_dims=True)


@triton.jit
def merge_statistics(
    maxes: tl.tensor, sum_exps: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's max and sum of exp, from its partials along `AXIS`."""
    row_max = tl.max(maxes, AXIS, keep_dims=True)
    return row_max, tl.sum(sum_exps * exp_for_sum(maxes - row_max), AXIS, keep_dims=True)


@triton.jit
def normalize(x: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """The softmax or log_softmax of `x`, given its row's statistics."""
    if LOG:
        # In this order: adding the logarithm to a large max first would round it away.
        return (x - row_max) - tl.log(sum_exp)
    else:
        return tl.exp(x - row_max) * (1.0 / sum_exp)


@triton.jit
def gradient_terms(dy: tl.tensor, y: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """What the backward sums along the row: dy * y, or for log_softmax dy."""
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
