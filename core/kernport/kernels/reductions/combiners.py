"""What distinguishes the reductions: an elementwise map, a combine step, and an epilogue.

The accumulator is up to three tiles, `acc0` to `acc2`, and the compiler drops the unused ones. `first_max`
and `first_min` keep a value and its index. `moments` is Welford's algorithm, and keeps the mean, M2 (the sum
of squared deviations) and the count. `factors`, for prod's backward, keeps the product of the finite nonzero
elements and of the others' signs, and counts the zeros and the infinities. A NaN counts as both, being 0 *
inf. `whole_factors` must tell a zero from a NaN, so there a NaN stays in the product, and is no zero.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.finite import finite_part
from kernport.kernels.walks import as_scalar
from kernport.records import Launch
from kernport.symbolic.numbers import pinned

_TRITON_DTYPES = {torch.float32: tl.float32, torch.int32: tl.int32, torch.int64: tl.int64}


@dataclass(frozen=True)
class Combiner:
    combine: str
    map: str = "value"
    epilogue: str = "value"

    @property
    def n_accumulators(self) -> int:
        return {"first_max": 2, "first_min": 2, "moments": 3, "factors": 3, "whole_factors": 3}.get(
            self.combine, 1
        )

    def packed(self) -> Combiner:
        """The same reduction over nonzero bytes, packed four to an int32."""
        epilogue = {"max": "any_of_four", "min": "all_of_four"}.get(self.combine, self.epilogue)
        return Combiner(self.combine, "nonzero_bytes", epilogue)

    def acc_dtype(self, launch: Launch) -> torch.dtype:
        if self.map in ("nonzero", "nonzero_bytes", "tie", "tie_or_nan", "magnitude_tie"):
            return torch.int64 if launch.needs_int64 and self.combine == "add" else torch.int32
        dtype = launch.scalars["dtype"]
        if dtype.is_floating_point:
            return torch.float32
        return torch.int64 if dtype == torch.int64 else torch.int32

    def arguments(self, launch: Launch) -> dict[str, Any]:
        dtype = self.acc_dtype(launch)
        lowest, highest = -math.inf, math.inf
        if not dtype.is_floating_point:
            lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        extremes = {"max": lowest, "first_max": lowest, "min": highest, "first_min": highest}
        identity = {"multiply": 1, "factors": 1, "whole_factors": 1, **extremes}
        return {
            "COMBINE": self.combine,
            "MAP": self.map,
            "EPILOGUE": self.epilogue,
            "IDENTITY": identity.get(self.combine, 0),
            "ACC_DTYPE": _TRITON_DTYPES[dtype],
        }


_COMBINERS = {
    "sum": Combiner("add"),
    "moe_sum": Combiner("add"),
    "mean": Combiner("add", epilogue="divide"),
    "prod": Combiner("multiply"),
    "amax": Combiner("max"),
    "max": Combiner("max"),
    "min": Combiner("min"),
    "argmax": Combiner("first_max", epilogue="position"),
    "argmin": Combiner("first_min", epilogue="position"),
    "all": Combiner("min", "nonzero"),
    "any": Combiner("max", "nonzero"),
    "count_nonzero": Combiner("add", "nonzero"),
    "var_mean": Combiner("moments", epilogue="variance"),
}
_NORMS = {
    0: Combiner("add", "nonzero"),
    1: Combiner("add", "magnitude"),
    2: Combiner("add", "square", "square_root"),
    math.inf: Combiner("max", "magnitude"),
    -math.inf: Combiner("min", "magnitude"),
}


def find_combiner(launch: Launch) -> Combiner:
    op = launch.kernel.op
    if op == "vector_norm":
        return _NORMS.get(pinned(launch.scalars["order"]), Combiner("add", "power", "root"))
    if op in ("max", "min") and launch.tensors["second"]:
        return Combiner(f"first_{op}")
    if op in ("sum", "prod") and launch.scalars["dtype"] == torch.bool:
        return _COMBINERS["any" if op == "sum" else "all"]
    if op == "sum" and launch.tensor("x").dtype == torch.bool:
        return _COMBINERS["count_nonzero"]
    return _COMBINERS[op]


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent * tl.log2(base))


@triton.jit
def _exact_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Splits off the logarithm's integer part, whose rounding would cost a large result several bits."""
    binade = tl.floor(tl.log2(base))
    whole = tl.floor(exponent * binade)
    fraction = tl.fma(exponent, binade, -whole) + exponent * tl.log2(base * tl.exp2(-binade))
    return tl.where(tl.abs(binade) < 120, tl.exp2(fraction) * tl.exp2(whole), power(base, exponent))


@triton.jit
def apply_map(x: tl.tensor, given: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """`given` is the order of a norm, or the forward's result when counting ties."""
    if MAP == "nonzero":
        value = x != 0
    elif MAP == "nonzero_bytes":  # counts the nonzero bytes of an int32
        value = ((((x & 0x7F7F7F7F) + 0x7F7F7F7F) | x) >> 7 & 0x01010101) * 0x01010101 >> 24
    elif MAP == "magnitude":
        value = tl.abs(x)
    elif MAP == "square":
        value = x * x
    elif MAP == "power":
        value = power(tl.abs(x), given)
    elif MAP == "tie":
        value = x == given
    elif MAP == "tie_or_nan":
        value = (x == given) | (x != x)
    elif MAP == "magnitude_tie":
        value = (tl.abs(x) == given) | (x != x)
    else:
        value = x
    return value


@triton.jit
def split_factor(x: tl.tensor, KEEPS_NAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """What an element contributes to `factors`: its multiplier, and whether it is a zero or an infinity."""
    is_nonzero, is_finite = (x != 0) if KEEPS_NAN else (tl.abs(x) > 0), tl.abs(x) < float("inf")
    is_kept = is_nonzero & ((tl.abs(x) != float("inf")) if KEEPS_NAN else is_finite)
    factor = tl.where(is_kept, x, tl.where(x < 0, -1.0, 1.0))
    return factor, tl.where(is_nonzero, 0.0, 1.0), tl.where(is_finite, 0.0, 1.0)


@triton.jit
def unpack_counts(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The counts of zeros and of infinities from a reduced `factors`. Each saturates at 2."""
    return tl.floor(counts), 4.0 * (counts - tl.floor(counts))


@triton.jit
def nan_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _welford_merge(
    means: tl.tensor, m2: tl.tensor, counts: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merges the lanes' Welford states. The mean is refined once, so equal elements have a variance of 0."""
    count = tl.sum(counts, AXIS, keep_dims=True)
    divisor = tl.maximum(count, 1.0)
    estimate = tl.sum(means * (counts * (1.0 / divisor)), AXIS, keep_dims=True)
    deltas = tl.where(counts > 0, means - estimate, 0.0)
    correction = tl.div_rn(tl.sum(deltas * counts, AXIS, keep_dims=True), divisor)
    deltas -= correction
    m2 = tl.sum(m2 + deltas * (counts * deltas), AXIS, keep_dims=True)
    return tl.where(correction == correction, estimate + correction, estimate), m2, count


@triton.jit
def accumulate(
    acc0: tl.tensor, acc1: tl.tensor, acc2: tl.tensor, value: tl.tensor, mask: tl.tensor,
    start: tl.tensor, n_seen: tl.tensor, COMBINE: tl.constexpr, IDENTITY: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Adds each lane's `n_seen`-th element to its accumulator. An index is kept as the tile's `start`."""
    if COMBINE != "moments":
        value = tl.where(mask, value, tl.full([1, 1], IDENTITY, acc0.dtype))
    if COMBINE == "add":
        acc0 += value
    elif COMBINE == "multiply":
        acc0 *= value
    elif COMBINE == "factors" or COMBINE == "whole_factors":
        factor, zeros, infinities = split_factor(value, COMBINE == "whole_factors")
        acc0, acc1, acc2 = acc0 * factor, acc1 + zeros, acc2 + infinities
    elif COMBINE == "max":
        acc0 = nan_max(acc0, value)
    elif COMBINE == "min":
        acc0 = nan_min(acc0, value)
    elif COMBINE == "moments":  # Welford's update
        delta = tl.where(mask, value - finite_part(acc0), 0.0)
        acc0 += delta * (1.0 / tl.cast(n_seen, tl.float32))
        acc1 += delta * (value - acc0)
        # The test is always true. It gives the counts the elements' layout, which avoids a layout conversion.
        acc2 += (mask & ((value == value) | (value != value))).to(tl.float32)
    else:  # the first NaN wins, and otherwise the first of tied extremes
        keeps_old = ((value <= acc0) if COMBINE == "first_max" else (value >= acc0)) | (acc0 != acc0)
        acc0, acc1 = tl.where(keeps_old, acc0, value), tl.where(keeps_old, acc1, start)
    return acc0, acc1, acc2


@triton.jit
def reduce_lanes(
    acc0: tl.tensor, acc1: tl.tensor, acc2: tl.tensor, AXIS: tl.constexpr, COMBINE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Reduces the accumulators across the lanes, keeping the axis."""
    if COMBINE == "add":
        reduced = tl.sum(acc0, AXIS, keep_dims=True)
    elif COMBINE == "multiply" and acc0.dtype.is_floating():
        reduced = tl.reduce(acc0, AXIS, _product, keep_dims=True)
    elif COMBINE == "multiply":  # not every compiler has an integer product reduction
        last = tl.expand_dims(tl.arange(0, acc0.shape[AXIS]) == acc0.shape[AXIS] - 1, 1 - AXIS)
        reduced = tl.sum(tl.where(last, tl.cumprod(acc0, AXIS), 0), AXIS, keep_dims=True)
    elif COMBINE == "factors" or COMBINE == "whole_factors":
        # There are two outputs, so the infinities are packed into the fraction.
        reduced = tl.reduce(acc0, AXIS, _product, keep_dims=True)
        acc2 = tl.minimum(tl.sum(acc2, AXIS, keep_dims=True), 2.0)
        acc1 = tl.minimum(tl.sum(tl.floor(acc1), AXIS, keep_dims=True), 2.0) + 0.25 * acc2
    elif COMBINE == "max" or COMBINE == "first_max":
        reduced = tl.reduce(acc0, AXIS, nan_max, keep_dims=True)
    elif COMBINE == "min" or COMBINE == "first_min":
        reduced = tl.reduce(acc0, AXIS, nan_min, keep_dims=True)
    else:
        reduced, acc1, acc2 = _welford_merge(acc0, acc1, acc2, AXIS)
    if COMBINE == "first_max" or COMBINE == "first_min":
        no_index = tl.full([1, 1], 0x7FFFFFFF if acc1.dtype == tl.int32 else 0x7FFFFFFFFFFFFFFF, acc1.dtype)
        acc1 = tl.min(tl.where((acc0 == reduced) | (acc0 != acc0), acc1, no_index), AXIS, keep_dims=True)
    return reduced, acc1, acc2


@triton.jit
def store_outputs(
    y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor, kept: tl.tensor, mask: tl.tensor,
    acc0: tl.tensor, acc1: tl.tensor, acc2: tl.tensor, scale: tl.tensor, EPILOGUE: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the epilogue and stores the outputs. `scale` is a divisor, or the exponent of a root."""
    if EPILOGUE == "divide":
        acc0 = tl.div_rn(acc0, tl.full(acc0.shape, scale, tl.float32))
    elif EPILOGUE == "square_root":
        acc0 = tl.sqrt_rn(acc0)
    elif EPILOGUE == "root":
        acc0 = _exact_power(acc0, tl.full(acc0.shape, scale, tl.float32))
    elif EPILOGUE == "variance":
        acc0, acc1, acc2 = tl.div_rn(acc1, tl.full(acc0.shape, scale, tl.float32)), acc0, acc0
    elif EPILOGUE == "any_of_four":
        acc0 = (acc0 > 0).to(tl.int32)
    elif EPILOGUE == "all_of_four":
        acc0 = (acc0 == 4).to(tl.int32)
    elif EPILOGUE == "position":
        acc0 = acc1
    if acc0.dtype.is_floating():
        tl.store(y_ptr + kept, acc0, mask)
    elif kept.numel == 1:  # a scratchpad's compiler would pad every tile to downcast this one
        tl.store(y_ptr + kept, as_scalar(acc0).to(y_ptr.dtype.element_ty), mask)
    else:
        tl.store(y_ptr + kept, acc0, mask)
    if second_ptr is not None:
        tl.store(second_ptr + kept, acc1, mask)
    if third_ptr is not None:
        tl.store(third_ptr + kept, acc2, mask)
