"""The reductions. They share their stages' form, and the kernels of one engine."""

from kernport.ops.reductions.counts import all, any, count_nonzero
from kernport.ops.reductions.extremes import amax, argmax, argmin, max, min
from kernport.ops.reductions.spreads import var_mean, vector_norm
from kernport.ops.reductions.totals import mean, moe_sum, prod, sum

__all__ = [
    "all", "amax", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "moe_sum", "prod", "sum",
    "var_mean", "vector_norm",
]  # fmt: skip
