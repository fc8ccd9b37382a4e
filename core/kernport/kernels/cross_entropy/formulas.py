"""cross_entropy's arithmetic, in float32, on tiles whose rows lie along either axis.

A row's `peak` is its largest capped logit, and its `total` the sum of exp(logit - peak).
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.partial_sums import INVALID_LABEL
from kernport.kernels.softmaxes.formulas import PADDING

__all__ = [
    "class_weights", "finish_rows", "load_logits", "load_targets", "logit_gradient", "row_factors",
    "smoothing_origin", "store_part", "target_weights",
]  # fmt: skip


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where 1 - exp(-2 x) cancels, it is five terms of Lambert's continued fraction."""
    square, decay = x * x, tl.exp2(tl.abs(x) * -2.8853900817779268)
    near = square < 0.36
    above = tl.where(near, x * (945.0 + square * (105.0 + square)), tl.where(x < 0, decay - 1.0, 1.0 - decay))
    return above / tl.where(near, 945.0 + square * (420.0 + square * 15.0), 1.0 + decay)


@triton.jit
def _capped(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return softcap * _tanh(x * (1.0 / softcap))


@triton.jit
def load_logits(
    pointers: tl.tensor, mask: tl.tensor, softcap: tl.tensor, CAPS: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """Capped, with `PADDING` where the mask is off. `POLICY` is the load's eviction policy."""
    x = tl.load(pointers, mask, PADDING, eviction_policy=POLICY).to(tl.float32)
    if CAPS:
        x = tl.where(mask, _capped(x, softcap), PADDING)
    return x


@triton.jit
def pick_logits(
    x_ptr: tl.tensor, offsets: tl.tensor, counted: tl.tensor, softcap: tl.tensor, CAPS: tl.constexpr
) -> tl.tensor:
    """The targets' logits. Rows that do not count get a safe address, as not every device masks a gather."""
    x = tl.load(x_ptr + tl.where(counted, offsets, 0)).to(tl.float32)
    if CAPS:
        x = _capped(x, softcap)
    return tl.where(counted, x, PADDING)


@triton.jit
def load_targets(
    target_ptr: tl.tensor, index: tl.tensor, in_use: tl.tensor, ignore_index: tl.tensor, n_classes: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The targets, whether each counts, and its count: 1, 0 or `INVALID_LABEL`. No other may reach memory."""
    target = tl.load(target_ptr + index, in_use, 0)
    meant = in_use & (target != ignore_index)
    counted = meant & (target >= 0) & (target < n_classes)
    return (
        tl.where(counted, target, 0).to(index.dtype),
        counted,
        tl.where(counted, 1.0, tl.where(meant, INVALID_LABEL, 0.0)),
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
    """The targets' weights, or ones; 0 in a row that does not count.

    The load needs no mask, because `load_targets` gives such a row class 0.
    """
    if weight_ptr is not None:
        return tl.where(counted, tl.load(weight_ptr + target).to(tl.float32), 0.0)
    else:
        return tl.where(counted, 1.0, 0.0)


@triton.jit
def smoothing_origin(picked: tl.tensor) -> tl.tensor:
    """Smoothing sums each logit's gap to this. From the target's logit, large logits lose no digits."""
    return tl.where(picked == PADDING, 0.0, picked)


@triton.jit
def finish_rows(
    losses_ptr: tl.tensor, stats_ptr: tl.tensor, index: tl.tensor, in_use: tl.tensor, counted: tl.tensor,
    picked: tl.tensor, target_weight: tl.tensor, peak: tl.tensor, total: tl.tensor,
    gaps: tl.tensor, all_weights: tl.tensor, width: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor,
    SMOOTHS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Stores the statistics and any unreduced losses, and gives each row's loss and z-loss."""
    log_total = tl.log(total)
    loss, mass = target_weight * ((peak - picked) + log_total), target_weight
    if SMOOTHS:
        spread = gaps + all_weights * ((peak - smoothing_origin(picked)) + log_total)
        loss = (1.0 - smoothing) * loss + smoothing / width * spread
        mass = (1.0 - smoothing) * mass + smoothing / width * all_weights
    loss = tl.where(counted, loss, 0.0)
    z = tl.where(counted & (z_loss != 0), z_loss * (peak + log_total) * (peak + log_total), 0.0)
    if losses_ptr is not None:
        tl.store(losses_ptr + index, loss + z, in_use)
    if stats_ptr is not None:
        tl.store(stats_ptr + 4 * index, peak, in_use)
        tl.store(stats_ptr + 4 * index + 1, log_total, in_use)
        tl.store(stats_ptr + 4 * index + 2, mass, in_use)
        tl.store(stats_ptr + 4 * index + 3, picked, in_use)
    return loss, z


@triton.jit
def store_part(
    parts_ptr: tl.tensor, losses: tl.tensor, z_losses: tl.tensor, weights: tl.tensor, counts: tl.tensor
) -> None:
    """This program's part of the loss, in the order of `PART_KINDS`."""
    part_ptr = parts_ptr + 4 * tl.program_id(0)
    tl.store(part_ptr, tl.sum(losses))
    tl.store(part_ptr + 1, tl.sum(z_losses))
    tl.store(part_ptr + 2, tl.sum(weights))
    tl.store(part_ptr + 3, tl.sum(counts))


@triton.jit
def row_factors(
    upstream_ptr: tl.tensor, stats_ptr: tl.tensor, totals_ptr: tl.tensor, index: tl.tensor, in_use: tl.tensor,
    z_loss: tl.tensor, MEAN: tl.constexpr, PER_ROW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A row's peak, log total and target logit, and the factors of its target and of its probabilities.

    Without an upstream gradient, those are for the sum of the losses.
    """
    scale, z_scale = 1.0, 1.0
    if upstream_ptr is not None:
        scale = load_wide(upstream_ptr + index, in_use) if PER_ROW else tl.load(upstream_ptr).to(tl.float32)
        z_scale = scale
        if MEAN:
            scale, z_scale = scale / tl.load(totals_ptr), scale / tl.load(totals_ptr + 1)
    peak, log_total = load_wide(stats_ptr + 4 * index, in_use), load_wide(stats_ptr + 4 * index + 1, in_use)
    factor = scale * load_wide(stats_ptr + 4 * index + 2, in_use) + z_scale * 2 * z_loss * (peak + log_total)
    return peak, log_total, load_wide(stats_ptr + 4 * index + 3, in_use), scale, factor


@triton.jit
def is_dominant(x: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    """Whether `x` is the logit of a class with over 2/3 of the probability, even if it has rounded otherwise.

    No other logit is above `peak + log(others)`, so halfway to there tells them apart.
    """
    others = tl.maximum(tl.exp(log_total) - 1.0, 1e-6)
    return x - peak > tl.where(others < 0.5, 0.5 * tl.log(others), float("inf"))


@triton.jit
def logit_gradient(
    x: tl.tensor, classes: tl.tensor, mask: tl.tensor, weight_ptr: tl.tensor, target: tl.tensor,
    counted: tl.tensor, peak: tl.tensor, log_total: tl.tensor, picked: tl.tensor, scale: tl.tensor,
    factor: tl.tensor, n_classes: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, CAPS: tl.constexpr,
    SMOOTHS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For the capped logits `x` of these `classes`, from `load_targets` and `row_factors`."""
    pull = scale * (1.0 - smoothing) * target_weights(weight_ptr, target, counted)
    # From the forward's own logit: one computed again may round otherwise, which p - 1 would magnify.
    at_target = tl.exp((picked - peak) - log_total) * factor - pull
    dx = tl.where(classes == target, at_target, tl.exp((x - peak) - log_total) * factor)
    if SMOOTHS:
        dx -= scale * smoothing / n_classes * class_weights(weight_ptr, classes, mask)
    if CAPS:
        dx *= 1.0 - (x * (1.0 / softcap)) * (x * (1.0 / softcap))
    return tl.where(counted, dx, 0.0)
