"""cross_entropy's arithmetic, in float32, on tiles whose rows lie along either axis.

`row_max` is a row's largest soft-capped logit, `sum_exp` the sum of exp(logit - row_max), and `log_sum` its
log, so the LSE is `row_max + log_sum`. A row is `counted` if its target is in range and not ignored.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.elementary import tanh
from kernport.kernels.partial_sums import INVALID_LABEL
from kernport.kernels.softmaxes.formulas import PADDING


@triton.jit
def _softcap(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return softcap * tanh(x * (1.0 / softcap))


@triton.jit
def load_logits(
    pointers: tl.tensor, mask: tl.tensor, softcap: tl.tensor, HAS_SOFTCAP: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """Soft-capped, with `PADDING` where the mask is off. `POLICY` is the load's eviction policy."""
    x = tl.load(pointers, mask, PADDING, eviction_policy=POLICY).to(tl.float32)
    if HAS_SOFTCAP:
        x = tl.where(mask, _softcap(x, softcap), PADDING)
    return x


@triton.jit
def gather_target_logits(
    x_ptr: tl.tensor, offsets: tl.tensor, counted: tl.tensor, softcap: tl.tensor, HAS_SOFTCAP: tl.constexpr
) -> tl.tensor:
    """Rows that are not counted get a safe address, because not every device can mask a gather."""
    x = tl.load(x_ptr + tl.where(counted, offsets, 0)).to(tl.float32)
    if HAS_SOFTCAP:
        x = _softcap(x, softcap)
    return tl.where(counted, x, PADDING)


@triton.jit
def load_targets(
    target_ptr: tl.tensor, index: tl.tensor, row_mask: tl.tensor, ignore_index: tl.tensor,
    n_classes: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The targets, whether each is counted, and its count: 1, 0, or `INVALID_LABEL`.

    A target that is not counted becomes 0, so that it is safe as an index.
    """
    target = tl.load(target_ptr + index, row_mask, 0)
    not_ignored = row_mask & (target != ignore_index)
    counted = not_ignored & (target >= 0) & (target < n_classes)
    return (
        tl.where(counted, target, 0).to(index.dtype),
        counted,
        tl.where(counted, 1.0, tl.where(not_ignored, INVALID_LABEL, 0.0)),
    )


@triton.jit
def class_weights(weight_ptr: tl.tensor, classes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The weights of these classes, or ones; 0 where the mask is off."""
    if weight_ptr is not None:
        return load_wide(weight_ptr + tl.broadcast_to(classes, mask.shape), mask)
    else:
        return tl.where(mask, 1.0, 0.0)


@triton.jit
def target_weights(weight_ptr: tl.tensor, target: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """The targets' weights, or ones; 0 in a row that is not counted.

    The load needs no mask, because `load_targets` gives such a row class 0.
    """
    if weight_ptr is not None:
        return tl.where(counted, tl.load(weight_ptr + target).to(tl.float32), 0.0)
    else:
        return tl.where(counted, 1.0, 0.0)


@triton.jit
def smoothing_shift(target_logit: tl.tensor) -> tl.tensor:
    """Label smoothing sums the logits relative to the target's, so that large logits lose no precision."""
    return tl.where(target_logit == PADDING, 0.0, target_logit)


@triton.jit
def loss_epilogue(
    losses_ptr: tl.tensor, stats_ptr: tl.tensor, index: tl.tensor, row_mask: tl.tensor, counted: tl.tensor,
    target_logit: tl.tensor, target_weight: tl.tensor, row_max: tl.tensor, sum_exp: tl.tensor,
    shifted_sum: tl.tensor, weight_sum: tl.tensor, width: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor,
    HAS_SMOOTHING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Stores `stats` and any unreduced losses, and returns each row's loss and z-loss.

    `shifted_sum` is the weighted sum of `smoothing_shift` - logit, and `weight_sum` that of the weights.
    """
    log_sum = tl.log(sum_exp)
    loss, target_mass = target_weight * ((row_max - target_logit) + log_sum), target_weight
    if HAS_SMOOTHING:
        smoothing_loss = shifted_sum + weight_sum * ((row_max - smoothing_shift(target_logit)) + log_sum)
        loss = (1.0 - smoothing) * loss + smoothing / width * smoothing_loss
        target_mass = (1.0 - smoothing) * target_mass + smoothing / width * weight_sum
    loss = tl.where(counted, loss, 0.0)
    z = tl.where(counted & (z_loss != 0), z_loss * (row_max + log_sum) * (row_max + log_sum), 0.0)
    if losses_ptr is not None:
        tl.store(losses_ptr + index, loss + z, row_mask)
    if stats_ptr is not None:
        tl.store(stats_ptr + 4 * index, row_max, row_mask)
        tl.store(stats_ptr + 4 * index + 1, log_sum, row_mask)
        tl.store(stats_ptr + 4 * index + 2, target_mass, row_mask)
        tl.store(stats_ptr + 4 * index + 3, target_logit, row_mask)
    return loss, z


@triton.jit
def store_partials(
    partials_ptr: tl.tensor, losses: tl.tensor, z_losses: tl.tensor, weights: tl.tensor, counts: tl.tensor
) -> None:
    """This program's `N_SUMS` partial sums, which a second launch reduces."""
    out_ptr = partials_ptr + 4 * tl.program_id(0)
    tl.store(out_ptr, tl.sum(losses))
    tl.store(out_ptr + 1, tl.sum(z_losses))
    tl.store(out_ptr + 2, tl.sum(weights))
    tl.store(out_ptr + 3, tl.sum(counts))


@triton.jit
def load_stats_and_scales(
    upstream_ptr: tl.tensor, stats_ptr: tl.tensor, totals_ptr: tl.tensor, index: tl.tensor,
    row_mask: tl.tensor, z_loss: tl.tensor, MEAN: tl.constexpr, PER_ROW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A row's max, `log_sum` and target logit, and the gradient's scales for its target and probabilities.

    Without an upstream gradient, the scales are those of the summed loss.
    """
    scale, z_scale = 1.0, 1.0
    if upstream_ptr is not None:
        scale = load_wide(upstream_ptr + index, row_mask) if PER_ROW else tl.load(upstream_ptr).to(tl.float32)
        z_scale = scale
        if MEAN:
            scale, z_scale = scale / tl.load(totals_ptr), scale / tl.load(totals_ptr + 1)
    row_max = load_wide(stats_ptr + 4 * index, row_mask)
    log_sum = load_wide(stats_ptr + 4 * index + 1, row_mask)
    prob_scale = scale * load_wide(stats_ptr + 4 * index + 2, row_mask)
    prob_scale += z_scale * 2 * z_loss * (row_max + log_sum)
    return row_max, log_sum, load_wide(stats_ptr + 4 * index + 3, row_mask), scale, prob_scale


@triton.jit
def is_dominant(x: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    """Whether `x` is the logit of a class with over 2/3 of the probability, even if recomputed inexactly.

    No other logit exceeds `row_max + log(others)`, so the threshold lies halfway to that.
    """
    others = tl.maximum(tl.exp(log_sum) - 1.0, 1e-6)
    return x - row_max > tl.where(others < 0.5, 0.5 * tl.log(others), float("inf"))


@triton.jit
def logit_gradient(
    x: tl.tensor, classes: tl.tensor, mask: tl.tensor, weight_ptr: tl.tensor, target: tl.tensor,
    counted: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, target_logit: tl.tensor, scale: tl.tensor,
    prob_scale: tl.tensor, n_classes: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SMOOTHING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For the soft-capped logits `x` of these `classes`, from `load_targets` and `load_stats_and_scales`."""
    target_scale = scale * (1.0 - smoothing) * target_weights(weight_ptr, target, counted)
    # Use the forward's own logit: a recomputed one may round differently, which p - 1 would magnify.
    at_target = tl.exp((target_logit - row_max) - log_sum) * prob_scale - target_scale
    dx = tl.where(classes == target, at_target, tl.exp((x - row_max) - log_sum) * prob_scale)
    if HAS_SMOOTHING:
        dx -= scale * smoothing / n_classes * class_weights(weight_ptr, classes, mask)
    if HAS_SOFTCAP:
        dx *= 1.0 - (x * (1.0 / softcap)) * (x * (1.0 / softcap))
    return tl.where(counted, dx, 0.0)
