"""What tells one reduction from another: a term for each element, a fold of the terms, and a last step.

A fold's state is up to three tiles. `first_max` and `first_min` keep a value and its position, and `moments`
a mean, the sum of squared deviations and a count. `factors` keeps the product of the finite nonzero terms and
the others' signs, and counts the zeros and the infinities. A NaN counts as both, whose product it is. The
compiler drops the tiles that a fold leaves alone.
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

_TRITON_DTYPES = {torch.float32: tl.float32, torch.int32: tl.int32, torch.int64: tl.int64}


@dataclass(frozen=True)
class Combiner:
    fold: str
    term: str = "value"
    last: str = "value"

    @property
    def states(self) -> int:
        return {"first_max": 2, "first_min": 2, "moments": 3, "factors": 3}.get(self.fold, 1)

    def by_words(self) -> Combiner:
        """The same fold of nonzero bytes, four at a time."""
        last = {"max": "any_of_four", "min": "all_of_four"}.get(self.fold, self.last)
        return Combiner(self.fold, "nonzero_bytes", last)

    def accumulator(self, launch: Launch) -> torch.dtype:
        if self.term in ("nonzero", "nonzero_bytes", "tie", "tie_or_nan", "magnitude_tie"):
            return torch.int64 if launch.needs_int64 and self.fold == "add" else torch.int32
        dtype = launch.scalars["dtype"]
        if dtype.is_floating_point:
            return torch.float32
        return torch.int64 if dtype == torch.int64 else torch.int32

    def arguments(self, launch: Launch) -> dict[str, Any]:
        dtype = self.accumulator(launch)
        least, most = -math.inf, math.inf
        if not dtype.is_floating_point:
            least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        extremes = {"max": least, "first_max": least, "min": most, "first_min": most}
        neutral = {"multiply": 1, "factors": 1, **extremes}
        return {
            "FOLD": self.fold,
            "TERM": self.term,
            "LAST": self.last,
            "NEUTRAL": neutral.get(self.fold, 0),
            "ACCUMULATOR": _TRITON_DTYPES[dtype],
        }


_COMBINERS = {
    "sum": Combiner("add"),
    "moe_sum": Combiner("add"),
    "mean": Combiner("add", last="divide"),
    "prod": Combiner("multiply"),
    "amax": Combiner("max"),
    "max": Combiner("max"),
    "min": Combiner("min"),
    "argmax": Combiner("first_max", last="position"),
    "argmin": Combiner("first_min", last="position"),
    "all": Combiner("min", "nonzero"),
    "any": Combiner("max", "nonzero"),
    "count_nonzero": Combiner("add", "nonzero"),
    "var_mean": Combiner("moments", last="variance"),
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
        return _NORMS.get(launch.scalars["order"], Combiner("add", "power", "root"))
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
    """The logarithm's whole part goes apart, or its rounding would cost a large result several bits."""
    octaves = tl.floor(tl.log2(base))
    whole = tl.floor(exponent * octaves)
    rest = tl.fma(exponent, octaves, -whole) + exponent * tl.log2(base * tl.exp2(-octaves))
    return tl.where(tl.abs(octaves) < 120, tl.exp2(rest) * tl.exp2(whole), power(base, exponent))


@triton.jit
def term_of(x: tl.tensor, given: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    """`given` is the order of a norm, or the result that an element may tie with."""
    if TERM == "nonzero":
        term = x != 0
    elif TERM == "nonzero_bytes":  # how many of a word's four
        term = ((((x & 0x7F7F7F7F) + 0x7F7F7F7F) | x) >> 7 & 0x01010101) * 0x01010101 >> 24
    elif TERM == "magnitude":
        term = tl.abs(x)
    elif TERM == "square":
        term = x * x
    elif TERM == "power":
        term = power(tl.abs(x), given)
    elif TERM == "tie":
        term = x == given
    elif TERM == "tie_or_nan":
        term = (x == given) | (x != x)
    elif TERM == "magnitude_tie":
        term = (tl.abs(x) == given) | (x != x)
    else:
        term = x
    return term


@triton.jit
def split_factor(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `factors` multiplies by, and adds to its two counts."""
    is_nonzero, is_finite = tl.abs(x) > 0, tl.abs(x) < float("inf")
    ordinary = tl.where(is_nonzero & is_finite, x, tl.where(x < 0, -1.0, 1.0))
    return ordinary, tl.where(is_nonzero, 0.0, 1.0), tl.where(is_finite, 0.0, 1.0)


@triton.jit
def unpack_counts(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The zeros and the infinities of a collapsed `factors`, each up to 2."""
    return tl.floor(counts), 4.0 * (counts - tl.floor(counts))


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _pooled(
    means: tl.tensor, squares: tl.tensor, counts: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The mean is refined once, so that equal terms keep a variance of exactly 0."""
    count = tl.sum(counts, AXIS, keep_dims=True)
    divisor = tl.maximum(count, 1.0)
    rough = tl.sum(means * (counts * (1.0 / divisor)), AXIS, keep_dims=True)
    gaps = tl.where(counts > 0, means - rough, 0.0)
    rest = tl.div_rn(tl.sum(gaps * counts, AXIS, keep_dims=True), divisor)
    gaps -= rest
    squares = tl.sum(squares + gaps * (counts * gaps), AXIS, keep_dims=True)
    return tl.where(rest == rest, rough + rest, rough), squares, count


@triton.jit
def absorb(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, term: tl.tensor, mask: tl.tensor,
    start: tl.tensor, loop_args: tl.tensor, FOLD: tl.constexpr, NEUTRAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each lane takes one more term, its `loop_args`-th. A position is kept as that of the tile's `start`."""
    if FOLD != "moments":
        term = tl.where(mask, term, tl.full([1, 1], NEUTRAL, first.dtype))
    if FOLD == "add":
        first += term
    elif FOLD == "multiply":
        first *= term
    elif FOLD == "factors":
        ordinary, zeros, infinities = split_factor(term)
        first, second, third = first * ordinary, second + zeros, third + infinities
    elif FOLD == "max":
        first = larger(first, term)
    elif FOLD == "min":
        first = smaller(first, term)
    elif FOLD == "moments":  # Welford's update
        deviation = tl.where(mask, term - finite_part(first), 0.0)
        first += deviation * (1.0 / tl.cast(loop_args, tl.float32))
        second += deviation * (term - first)
        # Always true, but it gives the counts the terms' layout, which saves moving them between threads.
        third += (mask & ((term == term) | (term != term))).to(tl.float32)
    else:  # the first NaN wins, and else the first of the best
        stays = ((term <= first) if FOLD == "first_max" else (term >= first)) | (first != first)
        first, second = tl.where(stays, first, term), tl.where(stays, second, start)
    return first, second, third


@triton.jit
def collapse(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, AXIS: tl.constexpr, FOLD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The lanes' states as one, which keeps the axis."""
    if FOLD == "add":
        folded = tl.sum(first, AXIS, keep_dims=True)
    elif FOLD == "multiply" and first.dtype.is_floating():
        folded = tl.reduce(first, AXIS, _product, keep_dims=True)
    elif FOLD == "multiply":  # not every compiler has a product of integers as a reduction
        last = tl.expand_dims(tl.arange(0, first.shape[AXIS]) == first.shape[AXIS] - 1, 1 - AXIS)
        folded = tl.sum(tl.where(last, tl.cumprod(first, AXIS), 0), AXIS, keep_dims=True)
    elif FOLD == "factors":  # a fold has two results, so the infinities become the zeros' fraction
        folded = tl.reduce(first, AXIS, _product, keep_dims=True)
        third = tl.minimum(tl.sum(third, AXIS, keep_dims=True), 2.0)
        second = tl.minimum(tl.sum(tl.floor(second), AXIS, keep_dims=True), 2.0) + 0.25 * third
    elif FOLD == "max" or FOLD == "first_max":
        folded = tl.reduce(first, AXIS, larger, keep_dims=True)
    elif FOLD == "min" or FOLD == "first_min":
        folded = tl.reduce(first, AXIS, smaller, keep_dims=True)
    else:
        folded, second, third = _pooled(first, second, third, AXIS)
    if FOLD == "first_max" or FOLD == "first_min":
        never = tl.full([1, 1], 0x7FFFFFFF if second.dtype == tl.int32 else 0x7FFFFFFFFFFFFFFF, second.dtype)
        second = tl.min(tl.where((first == folded) | (first != first), second, never), AXIS, keep_dims=True)
    return folded, second, third


@triton.jit
def write_results(
    y_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor, kept: tl.tensor, mask: tl.tensor,
    first: tl.tensor, second: tl.tensor, third: tl.tensor, scale: tl.tensor, LAST: tl.constexpr,
) -> None:  # fmt: skip
    """`scale` is a divisor, or the exponent of a root."""
    if LAST == "divide":
        first = tl.div_rn(first, tl.full(first.shape, scale, tl.float32))
    elif LAST == "square_root":
        first = tl.sqrt_rn(first)
    elif LAST == "root":
        first = _exact_power(first, tl.full(first.shape, scale, tl.float32))
    elif LAST == "variance":
        first, second, third = tl.div_rn(second, tl.full(first.shape, scale, tl.float32)), first, first
    elif LAST == "any_of_four":
        first = (first > 0).to(tl.int32)
    elif LAST == "all_of_four":
        first = (first == 4).to(tl.int32)
    elif LAST == "position":
        first = second
    if first.dtype.is_floating():
        tl.store(y_ptr + kept, first, mask)
    elif kept.numel == 1:  # a scratchpad's compiler would pad every tile, to narrow this one
        tl.store(y_ptr + kept, as_scalar(first).to(y_ptr.dtype.element_ty), mask)
    else:
        tl.store(y_ptr + kept, first, mask)
    if second_ptr is not None:
        tl.store(second_ptr + kept, second, mask)
    if third_ptr is not None:
        tl.store(third_ptr + kept, third, mask)
