"""The fp32 arithmetic that all kernels of the norms share. Tiles are [rows, columns].

`CENTERS` subtracts the mean: it is true for layer_norm, and false for rms_norm. The pointer of an absent
tensor is None. The names follow Triton's layer norm tutorial:

    rstd = 1 / sqrt(var + eps)    x_hat = (x - mean) * rstd    wdy = (offset + weight) * dy
    c1 = mean(x_hat * wdy)        c2 = mean(wdy)               dx = (wdy - c2 - x_hat * c1) * rstd
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide


@triton.jit
def load_input(
    x_ptr: tl.tensor, x_offsets: tl.tensor, residual_ptr: tl.tensor, residual_offsets: tl.tensor,
    sum_ptr: tl.tensor, sum_offsets: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`x`, or with a fused residual add the sum: stored, and returned as rounded, as the backward sees it."""
    x = load_wide(x_ptr + x_offsets, mask)
    if residual_ptr is not None:
        added = (x + load_wide(residual_ptr + residual_offsets, mask)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + sum_offsets, added, mask)
        x = added.to(tl.float32)
    return x


@triton.jit
def load_scale(weight_ptr: tl.tensor, cols: tl.tensor, width: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """`offset + weight` at these columns, or 1 without a weight."""
    if weight_ptr is not None:
        return load_wide(weight_ptr + cols, cols < width) + offset
    else:
        return 1.0


@triton.jit
def add_bias(y: tl.tensor, bias_ptr: tl.tensor, cols: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`y` plus the bias at these columns, if there is one."""
    if bias_ptr is not None:
        y += load_wide(bias_ptr + cols, cols < width)
    return y


@triton.jit
def _exact_mean(total: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Refines the quotient with an FMA: a GPU's division is off by up to 2 ulp, which a large mean shows."""
    count = tl.cast(width, tl.float32)
    estimate = total / count
    return estimate + tl.fma(-estimate, count, total) / count


@triton.jit
def correct_mean(centered_sum: tl.tensor, sum_sq: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The corrected two-pass algorithm.

    From a row's sum and sum of squares around a rough mean, it gives that mean's error, and the sum of
    squares around the true mean.
    """
    correction = _exact_mean(centered_sum, width)
    return correction, tl.where(correction * centered_sum >= sum_sq, 0.0, sum_sq - correction * centered_sum)


@triton.jit
def compute_rstd(sum_sq: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The reciprocal standard deviation, or reciprocal RMS, from the row's sum of squares."""
    return 1.0 / tl.sqrt(sum_sq / width + eps)


@triton.jit
def standardize(
    x: tl.tensor, mask: tl.tensor, width: tl.tensor, eps: tl.tensor, CENTERS: tl.constexpr,
    CORRECT_MEAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`x_hat`, `mean` and `rstd` of a tile of whole rows."""
    mean = 0.0
    if CENTERS:
        mean = _exact_mean(tl.sum(x, 1, keep_dims=True), width)
        x = tl.where(mask, x - mean, 0.0)
    sum_sq = tl.sum(x * x, 1, keep_dims=True)
    if CORRECT_MEAN:
        correction, sum_sq = correct_mean(tl.sum(x, 1, keep_dims=True), sum_sq, width)
        x, mean = x - correction, mean + correction
    rstd = compute_rstd(sum_sq, width, eps)
    return x * rstd, mean, rstd


@triton.jit
def store_statistics(
    stats_ptr: tl.tensor, index: tl.tensor, row_mask: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    CENTERS: tl.constexpr,
) -> None:  # fmt: skip
    """Saves `mean` and `rstd` of the rows `index`, if the call keeps them for a backward."""
    if stats_ptr is not None:
        if CENTERS:
            tl.store(stats_ptr + 2 * index, mean, row_mask)
        tl.store(stats_ptr + (1 + CENTERS) * index + CENTERS, rstd, row_mask)


@triton.jit
def load_statistics(
    stats_ptr: tl.tensor, index: tl.tensor, row_mask: tl.tensor, CENTERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' `mean`, which is 0 without `CENTERS`, and `rstd`."""
    if CENTERS:
        return load_wide(stats_ptr + 2 * index, row_mask), load_wide(stats_ptr + 2 * index + 1, row_mask)
    else:
        return 0.0, load_wide(stats_ptr + index, row_mask)


@triton.jit
def gradient_means(
    wdy: tl.tensor, x_hat: tl.tensor, width: tl.tensor, CENTERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`c1` and `c2` of a tile of whole rows. `c2` is 0 without `CENTERS`."""
    c1 = tl.sum(wdy * x_hat, 1, keep_dims=True) / width
    if CENTERS:
        return c1, tl.sum(wdy, 1, keep_dims=True) / width
    else:
        return c1, 0.0


@triton.jit
def input_gradient(
    wdy: tl.tensor, x_hat: tl.tensor, c1: tl.tensor, c2: tl.tensor, rstd: tl.tensor,
    dsum_ptr: tl.tensor, dsum_offsets: tl.tensor, mask: tl.tensor, width: tl.tensor, CENTERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`dx`, plus the upstream gradient of the residual sum if there is one."""
    if CENTERS:  # at a width of 1 dx is exactly 0, but an FMA would leave the rounding error of `wdy`
        rstd *= tl.minimum(width - 1, 1)
    dx = (wdy - c2 - x_hat * c1) * rstd
    if dsum_ptr is not None:
        dx += load_wide(dsum_ptr + dsum_offsets, mask)
    return dx


@triton.jit
def store_partials(
    partials_ptr: tl.tensor, partial: tl.tensor, cols: tl.tensor, width: tl.tensor,
    dweight: tl.tensor, dbias: tl.tensor, NEEDS_DWEIGHT: tl.constexpr, NEEDS_DBIAS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores one program's partial `dweight` and `dbias`, for `reduce_columns`."""
    offsets = partial.to(cols.dtype) * (NEEDS_DWEIGHT + NEEDS_DBIAS) * width + cols
    if NEEDS_DWEIGHT:
        tl.store(partials_ptr + offsets, tl.sum(dweight, 0, keep_dims=True), cols < width)
    if NEEDS_DBIAS:
        tl.store(
            partials_ptr + offsets + NEEDS_DWEIGHT * width, tl.sum(dbias, 0, keep_dims=True), cols < width
        )
