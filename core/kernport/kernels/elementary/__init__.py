"""The elementary functions that Triton's language lacks, or has only through libdevice, for float32 tiles.

Each is within a few ulp over the whole range and has C99's special values. None counts on a fused
multiply-add, and a product that must be exact is exact with or without one. They also work around these:

- On GPUs, `tl.exp` rounds x log2(e) first, so its error grows with |x|. `%` is inexact for large quotients.
- On NVIDIA GPUs, Triton's math functions flush subnormals to zero, although its arithmetic does not.
- `-x` is `0 - x`, which loses the sign of a zero.

The polynomials minimise the largest relative error of the function's result. They were fitted in float64 by
Lawson's reweighted least squares on 2,000 Chebyshev nodes. Each coefficient, lowest first, was rounded to
float32 before the others were fitted again. A comment gives the interval and the error of the fit.
"""

from kernport.kernels.elementary.error_functions import erfc, erfinv
from kernport.kernels.elementary.exact import copysign, fmod, rint, signbit, trunc
from kernport.kernels.elementary.exponentials import cosh, exp, expm1, sinh, tanh
from kernport.kernels.elementary.logarithms import acosh, asinh, atanh, log1p, log10
from kernport.kernels.elementary.powers import hypot, power
from kernport.kernels.elementary.trigonometric import acos, asin, atan, atan2, tan

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cosh", "erfc", "erfinv", "exp",
    "expm1", "fmod", "hypot", "log1p", "log10", "power", "rint", "signbit", "sinh", "tan", "tanh", "trunc",
]  # fmt: skip
