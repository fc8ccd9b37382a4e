"""The error function, its complement and its inverse, and the normal CDF."""

import triton
import triton.language as tl

from kernport.kernels.elementary.exact import at_most, copysign, high_half
from kernport.kernels.elementary.exponentials import exp_near_zero, quick_inverse, split_exponent
from kernport.kernels.elementary.logarithms import log_of_normal


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    size, z = tl.abs(x), x * x
    # size <= 0.9, 1.4e-8
    series = 0.11281961 + z * (-0.026772128 + z * (0.0050016334 - z * 0.0006035856))
    near = size + size * (0.12837915 + z * (-0.37612507 + z * series))
    # log2(erfc), for 0.9 <= size <= 4, 2.7e-8. It goes on falling beyond.
    log = -0.93840635 + size * (-0.13175091 + size * (0.022581827 - size * 0.0018197778))
    return copysign(
        tl.where(size < 0.9, near, 1.0 - tl.exp2(-0.0026289232 + size * (-1.6163925 + size * log))), x
    )


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """To the absolute error of (1 + erf(x / sqrt(2))) / 2 in float32, from one polynomial."""
    size = tl.abs(x)
    # log2 of the tail, for size <= 6, to an absolute 1.5e-10 of the tail. It goes on falling beyond.
    log = -3.2476746e-4 + size * (
        9.466183e-5 + size * (-1.5184318e-5 + size * (1.3776748e-6 - size * 5.503457e-8))
    )
    log = -0.05242049 + size * (0.0068952055 + size * (6.471146e-5 + size * log))
    log = -1.1511041 + size * (-0.45922416 + size * log)
    tail = 0.5 * tl.exp2(size * log)
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    """exp(-x^2) / (1 + 2 x) times a factor that stays between 1 and 1.3, for positive x."""
    size = at_most(tl.abs(x), 10.25)
    t = size * quick_inverse(size + 2.0)
    # size <= 10.1, beyond which the result is under two ulp of zero; 1.4e-8
    series = -0.44473532 + t * (-0.08466141 + t * (-0.42020652 + t * (0.60914713 - t * 0.20535249)))
    series = 1.7432424 + t * (-3.2837906 + t * (1.6706365 + t * (0.5440089 + t * series)))
    # The square is in two parts, since exp would turn its rounding into up to 64 ulp.
    high = high_half(size)
    rest, scale = split_exponent(-high * high)
    decay = exp_near_zero(rest - (size - high) * (size + high))
    tail = (decay + decay * (t * series)) * quick_inverse(1.0 + 2.0 * size) * scale * scale
    return tl.where(x < 0.0, 2.0 - tail, tail)


@triton.jit
def erfinv(x: tl.tensor) -> tl.tensor:
    """erfinv(x) / x is nearly linear in w = -log(1 - x^2) at first, and in sqrt(w) in the tails (Giles)."""
    gap = (1.0 - x) * (1.0 + x)
    w = -log_of_normal(gap)
    t = w - 2.0  # w <= 4, 4.1e-8
    middle = 2.1635361e-4 + t * (7.768111e-6 + t * (-5.0208496e-6 + t * (2.31022e-7 + t * 8.4159225e-8)))
    middle = 1.3772153 + t * (0.24976808 + t * (-0.0019685237 + t * (-0.0016922699 + t * middle)))
    t = tl.sqrt(w) - 3.0  # 4 <= w <= 16, 2.0e-8
    tail = -0.0036009913 + t * (0.001499862 + t * (-5.7218593e-5 + t * (-3.2341384e-4 + t * 1.21747755e-4)))
    tail = 2.8329768 + t * (1.0016749 + t * (0.009445475 + t * (-0.007636105 + t * (0.005682658 + t * tail))))
    return x * tl.where(gap > 0.0, tl.where(w < 4.0, middle, tail), tl.rsqrt(gap))
