"""The steps that every schedule of the norms shares, in float32. A tile's rows lie along its first axis.

`CENTERS` is layer_norm. The pointer of a tensor that the call lacks is None.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide

__all__ = [
    "gradient_means", "input_gradient", "load_input", "load_scale", "load_statistics", "standardize",
    "store_parts", "store_statistics", "with_bias",
]  # fmt: skip


@triton.jit
def load_input(
    x_ptr: tl.tensor, x_at: tl.tensor, residual_ptr: tl.tensor, residual_at: tl.tensor,
    sum_ptr: tl.tensor, sum_at: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """With a residual it stores the sum, and gives it as rounded, which is what the backward sees."""
    x = load_wide(x_ptr + x_at, mask)
    if residual_ptr is not None:
        total = (x + load_wide(residual_ptr + residual_at, mask)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + sum_at, total, mask)
        x = total.to(tl.float32)
    return x


@triton.jit
def load_scale(weight_ptr: tl.tensor, cols: tl.tensor, width: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """`offset + weight` at these columns, or 1 without a weight."""
    if weight_ptr is not None:
        return load_wide(weight_ptr + cols, cols < width) + offset
    else:
        return 1.0


@triton.jit
def with_bias(y: tl.tensor, bias_ptr: tl.tensor, cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`y` plus the bias at these columns, if there is one."""
    if bias_ptr is not None:
        y += load_wide(bias_ptr + cols, cols < width)
    return y


@triton.jit
def _exact_mean(total: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A GPU's division is off by up to two units in the last place, which a mean far from zero would show."""
    count = tl.cast(width, tl.float32)
    rough = total / count
    return rough + tl.fma(-rough, count, total) / count


@triton.jit
def recentered(residue: tl.tensor, squares: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From a row's sum and sum of squares around a rough mean: that mean's error, and the true squares."""
    shift = _exact_mean(residue, width)
    return shift, tl.where(shift * residue >= squares, 0.0, squares - shift * residue)


@triton.jit
def inverse_deviation(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """From the row's sum of `squares`."""
    return 1.0 / tl.sqrt(squares / width + eps)


@triton.jit
def standardize(
    x: tl.tensor, mask: tl.tensor, width: tl.tensor, eps: tl.tensor, CENTERS: tl.constexpr,
    RECENTERS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For whole rows: their values with unit variance, their means, and their inverse deviations."""
    mean = 0.0
    if CENTERS:
        mean = _exact_mean(tl.sum(x, 1, keep_dims=True), width)
        x = tl.where(mask, x - mean, 0.0)
    squares = tl.sum(x * x, 1, keep_dims=True)
    if RECENTERS:
        shift, squares = recentered(tl.sum(x, 1, keep_dims=True), squares, width)
        x, mean = x - shift, mean + shift
    factor = inverse_deviation(squares, width, eps)
    return x * factor, mean, factor


@triton.jit
def store_statistics(
    stats_ptr: tl.tensor, index: tl.tensor, in_use: tl.tensor, mean: tl.tensor, factor: tl.tensor,
    CENTERS: tl.constexpr,
) -> None:  # fmt: skip
    """For the rows that `index` counts, if the call keeps them."""
    if stats_ptr is not None:
        if CENTERS:
            tl.store(stats_ptr + 2 * index, mean, in_use)
        tl.store(stats_ptr + (1 + CENTERS) * index + CENTERS, factor, in_use)


@triton.jit
def load_statistics(
    stats_ptr: tl.tensor, index: tl.tensor, in_use: tl.tensor, CENTERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' means, or 0 without `CENTERS`, and their inverse deviations."""
    if CENTERS:
        return load_wide(stats_ptr + 2 * index, in_use), load_wide(stats_ptr + 2 * index + 1, in_use)
    else:
        return 0.0, load_wide(stats_ptr + index, in_use)


@triton.jit
def gradient_means(
    scaled: tl.tensor, unit: tl.tensor, width: tl.tensor, CENTERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For whole rows: the mean of `scaled * unit`, and that of `scaled`, which is dy times the weight."""
    along = tl.sum(scaled * unit, 1, keep_dims=True) / width
    if CENTERS:
        return along, tl.sum(scaled, 1, keep_dims=True) / width
    else:
        return along, 0.0


@triton.jit
def input_gradient(
    scaled: tl.tensor, unit: tl.tensor, along: tl.tensor, level: tl.tensor, factor: tl.tensor,
    dsum_ptr: tl.tensor, dsum_at: tl.tensor, mask: tl.tensor, width: tl.tensor, CENTERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With the sum's upstream gradient, if there is one. `along` and `level` are the `gradient_means`."""
    if CENTERS:  # a lone element has none, but a fused multiply-add would leave it the rounding of `scaled`
        factor *= tl.minimum(width - 1, 1)
    dx = (scaled - level - unit * along) * factor
    if dsum_ptr is not None:
        dx += load_wide(dsum_ptr + dsum_at, mask)
    return dx


@triton.jit
def store_parts(
    parts_ptr: tl.tensor, part: tl.tensor, cols: tl.tensor, width: tl.tensor,
    dweight: tl.tensor, dbias: tl.tensor, SUMS_WEIGHT: tl.constexpr, SUMS_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """One program's share of the parameters' gradients, for `reduce_columns`."""
    at = part.to(cols.dtype) * (SUMS_WEIGHT + SUMS_BIAS) * width + cols
    if SUMS_WEIGHT:
        tl.store(parts_ptr + at, tl.sum(dweight, 0, keep_dims=True), cols < width)
    if SUMS_BIAS:
        tl.store(parts_ptr + at + SUMS_WEIGHT * width, tl.sum(dbias, 0, keep_dims=True), cols < width)
