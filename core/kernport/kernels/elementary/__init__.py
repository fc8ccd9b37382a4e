"""Elementary functions of float32 tiles, in Triton's language alone.

| kind | functions |
| --- | --- |
| exponential | `exp(x)`, `exp2(x)`, `expm1(x)`, `sinh(x)`, `cosh(x)`, `tanh(x)` |
| logarithmic | `log1p(x)`, `log10(x)`, `asinh(x)`, `acosh(x)`, `atanh(x)` |
| trigonometric | `sin(x)`, `cos(x)`, `tan(x)`, `asin(x)`, `acos(x)`, `atan(x)`, `atan2(y, x)` |
| error function | `erf(x)`, `erfc(x)`, `erfinv(x)` |
| powers | `power(x, y)`, `rsqrt(x)`, `hypot(x, y)` |
| exact | `rint(x)`, with ties to even, `trunc(x)`, `fmod(x, y)`, `copysign(x, y)`, `signbit(x)` |

Each is within 4 ulp over the whole range, `power` within 5 and `erfc` within 6, and has C99's signed zeros,
infinities, NaNs and subnormals. None needs libdevice or a fused multiply-add. Triton's own fall short on
GPUs: the error of `tl.exp` grows with |x|, `%` is inexact for large quotients, and most flush subnormals.
"""

# The polynomials minimise the largest relative error of the function's result. They were fitted in float64 by
# Lawson's reweighted least squares on 2,000 Chebyshev nodes. Each coefficient, lowest first, was rounded to
# float32 before the others were fitted again. A comment beside each gives its interval and its error.

from kernport.kernels.elementary.error_functions import erf, erfc, erfinv
from kernport.kernels.elementary.exact import copysign, rint, signbit, trunc
from kernport.kernels.elementary.exponentials import cosh, exp, exp2, expm1, sinh, tanh
from kernport.kernels.elementary.logarithms import acosh, asinh, atanh, log1p, log10
from kernport.kernels.elementary.modulo import fmod
from kernport.kernels.elementary.periodic import cos, sin, tan
from kernport.kernels.elementary.powers import hypot, power, rsqrt
from kernport.kernels.elementary.trigonometric import acos, asin, atan, atan2

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf", "erfc",
    "erfinv", "exp", "exp2", "expm1", "fmod", "hypot", "log1p", "log10", "power", "rint", "rsqrt", "signbit",
    "sin", "sinh", "tan", "tanh", "trunc",
]  # fmt: skip
