"""The activations of the gated linear units swiglu and geglu, for a kernel that fuses one."""

import triton
import triton.language as tl

from kernport.kernels.elementary.error_functions import normal_cdf

__all__ = ["share_and_slope"]

_SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _sigmoid_and_derivative(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From sigmoid(|z|) by symmetry, so that the derivative needs no 1 - sigmoid, which cancels."""
    exp_neg_abs = tl.exp2(tl.abs(z) * -1.4426950408889634)
    sigmoid_abs = 1.0 / (1.0 + exp_neg_abs)
    return tl.where(z < 0, exp_neg_abs * sigmoid_abs, sigmoid_abs), exp_neg_abs * sigmoid_abs * sigmoid_abs


@triton.jit
def share_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor s(x) by which the activation scales the fp32 tile `x`, and its derivative s'(x).

    So the activation is `x * share`, and its derivative is `share + x * slope`. `ACTIVATION` is the stage's
    scalar of that name:

    - "silu": s is the sigmoid.
    - "quick_gelu": s is the sigmoid of 1.702 x.
    - "gelu": s is the normal CDF.
    - "gelu_tanh": s is the tanh approximation of that CDF.
    """
    if ACTIVATION == "silu":
        share, slope = _sigmoid_and_derivative(x)
    elif ACTIVATION == "quick_gelu":
        share, slope = _sigmoid_and_derivative(1.702 * x)
        slope *= 1.702
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is the sigmoid of 2 z
        share, slope = _sigmoid_and_derivative(x * (_SQRT_8_OVER_PI + _SQRT_8_OVER_PI * _CUBIC * x * x))
        slope *= _SQRT_8_OVER_PI + 3 * _SQRT_8_OVER_PI * _CUBIC * x * x
    else:
        share = normal_cdf(x)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope
