"""The formulas of the activations and their backwards."""

import triton
import triton.language as tl

from kernport.kernels import elementary
from kernport.kernels.elementary.exact import LARGEST
from kernport.kernels.elementary.logarithms import log1p_of_finite
from kernport.kernels.gated import share_and_slope
from kernport.kernels.pointwise.arithmetic import clamp


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def threshold(x: tl.tensor, limit: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(x <= limit, value, x)


@triton.jit
def threshold_backward(dy: tl.tensor, x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x <= limit, 0, dy)


@triton.jit
def leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@triton.jit
def leaky_relu_backward(dy: tl.tensor, x: tl.tensor, slope: tl.tensor, IS_RESULT: tl.constexpr) -> tl.tensor:
    return tl.where(x > 0, dy, dy * slope)


@triton.jit
def hardtanh_backward(dy: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x <= low) | (x >= high), 0, dy)


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x * scale, elementary.expm1(x * input_scale) * (alpha * scale))


@triton.jit
def elu_backward(
    dy: tl.tensor,
    alpha: tl.tensor,
    scale: tl.tensor,
    input_scale: tl.tensor,
    IS_RESULT: tl.constexpr,
    x: tl.tensor,
) -> tl.tensor:
    slope = x + alpha * scale if IS_RESULT else alpha * scale * elementary.exp(x * input_scale)
    return tl.where(x <= 0, dy * input_scale * slope, dy * scale)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + elementary.exp(-x))


@triton.jit
def sigmoid_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * (1 - y) * y


@triton.jit
def tanh_backward(dy: tl.tensor, y: tl.tensor) -> tl.tensor:
    return dy * (1 - y * y)


@triton.jit
def gelu(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    return x * share_and_slope(x, "gelu_tanh" if APPROXIMATE == "tanh" else "gelu")[0]


@triton.jit
def gelu_backward(dy: tl.tensor, x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    share, slope = share_and_slope(x, "gelu_tanh" if APPROXIMATE == "tanh" else "gelu")
    return dy * (share + x * slope)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * share_and_slope(x, "silu")[0]


@triton.jit
def silu_backward(dy: tl.tensor, x: tl.tensor) -> tl.tensor:
    share, slope = share_and_slope(x, "silu")
    return dy * (share + x * slope)


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor, limit: tl.tensor) -> tl.tensor:
    power = elementary.exp(x * beta)
    return tl.where(x * beta > limit, x, tl.where(power <= LARGEST, log1p_of_finite(power), power) / beta)


@triton.jit
def softplus_backward(dy: tl.tensor, x: tl.tensor, beta: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x * beta > limit, dy, dy * sigmoid(x * beta))


@triton.jit
def hardsigmoid(x: tl.tensor) -> tl.tensor:
    return tl.where(x >= 3, 1, clamp(x + 3, 0.0, None) * (1 / 6))


@triton.jit
def hardsigmoid_backward(dy: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where((x > -3) & (x < 3), dy * (1 / 6), 0)


@triton.jit
def hardswish(x: tl.tensor) -> tl.tensor:
    return x * hardsigmoid(x)


@triton.jit
def hardswish_backward(dy: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0, tl.where(x < 3, dy * (x * (1 / 3) + 0.5), dy))
