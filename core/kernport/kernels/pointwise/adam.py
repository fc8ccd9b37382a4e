"""Adam's update. It reads four tensors and writes three, where the foreach ops move twenty."""

import triton
import triton.language as tl

from kernport.kernels import elementary
from kernport.kernels.pointwise.arithmetic import lerp, maximum


@triton.jit
def _bias_correction(rest: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - (1 - rest)^step, which would cancel. It is the same in every lane, so a thread computes it once."""
    return -elementary.expm1(step * elementary.log1p(-rest))


@triton.jit
def adam_step(
    param: tl.tensor, grad: tl.tensor, average: tl.tensor, square: tl.tensor, step: tl.tensor, lr: tl.tensor,
    beta1: tl.tensor, beta2: tl.tensor, eps: tl.tensor, decay: tl.tensor, max_square: tl.tensor,
    DECOUPLED: tl.constexpr, MAXIMIZE: tl.constexpr, rest1: tl.tensor, rest2: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    if MAXIMIZE:
        grad = -grad
    if DECOUPLED:
        param -= lr * decay * param
    else:
        grad += decay * param
    average = lerp(average, grad, rest1)
    square = beta2 * square + rest2 * grad * grad
    largest = square if max_square is None else maximum(square, max_square)
    denominator = tl.sqrt(largest) * tl.rsqrt(_bias_correction(rest2, step)) + eps
    return param - lr / _bias_correction(rest1, step) * average / denominator, average, square
