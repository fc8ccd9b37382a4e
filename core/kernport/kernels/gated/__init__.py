"""The gated activations, swiglu and geglu. Each activation is x * share(x)."""

import triton
import triton.language as tl

__all__ = ["share_and_slope"]

_SQRT_8_OVER_PI = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _sigmoid_and_slope(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By symmetry, so that the slope needs no 1 - sigmoid, which cancels."""
    decay = tl.exp2(tl.abs(z) * -1.4426950408889634)
    larger = 1.0 / (1.0 + decay)
    return tl.where(z < 0, decay * larger, larger), decay * larger * larger


@triton.jit
def share_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The share of x that passes, and that share's derivative."""
    if ACTIVATION == "silu":
        share, slope = _sigmoid_and_slope(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 is the sigmoid of 2 z
        share, slope = _sigmoid_and_slope(x * (_SQRT_8_OVER_PI + _SQRT_8_OVER_PI * _CUBIC * x * x))
        slope *= _SQRT_8_OVER_PI + 3 * _SQRT_8_OVER_PI * _CUBIC * x * x
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope
