"""The activations, and ATen's ops for their backwards, which autograd calls on a device with no library."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import FLOAT_DTYPES
from kernport.specs.common import another_like
from kernport.specs.pointwise.declaring import Operand, pointwise, unary
from kernport.specs.sampling import sample

aten = torch.ops.aten
_HERE = "pointwise.activations"
_SCALES = ["alpha", "scale", "input_scale"]
_floats = partial(pointwise, _HERE, dtypes=FLOAT_DTYPES)
# PyTorch differentiates only some of them, and only for a second derivative.
_backward = partial(_floats, frozen=["grad_output", "input", "output"])

relu = unary("relu", _HERE)
sigmoid = unary("sigmoid", _HERE, promotion="float")
silu = unary("silu", _HERE, F, dtypes=FLOAT_DTYPES)
hardsigmoid = unary("hardsigmoid", _HERE, F, dtypes=FLOAT_DTYPES)
hardswish = unary("hardswish", _HERE, F, dtypes=FLOAT_DTYPES)


@_floats(choices=["approximate"], variants=[{"approximate": "tanh"}, {}])
def gelu(input: Tensor, *, approximate: str = "none") -> Any:
    """As `torch.nn.functional.gelu`."""
    return F.gelu(input, approximate=approximate)


@pointwise(_HERE, parameters=["threshold", "value"], variants=[{"threshold": 1, "value": -7}])
def threshold(input: Tensor, threshold: Operand, value: Operand) -> Any:
    """As `torch.nn.functional.threshold`."""
    return aten.threshold(input, threshold, value)


@_floats(parameters=["negative_slope"])
def leaky_relu(input: Tensor, negative_slope: Operand = 0.01) -> Any:
    """As `torch.nn.functional.leaky_relu`."""
    return aten.leaky_relu(input, negative_slope)


@pointwise("pointwise.arithmetic:clamp", parameters=["min_val", "max_val"])
def hardtanh(input: Tensor, min_val: Operand = -1, max_val: Operand = 1) -> Any:
    """As `torch.nn.functional.hardtanh`."""
    return aten.hardtanh(input, min_val, max_val)


@_floats(parameters=_SCALES, variants=[{"alpha": 1.5, "scale": 2, "input_scale": 0.5}])
def elu(input: Tensor, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Any:
    """As `torch.nn.functional.elu`, with the scales that make it SELU or CELU."""
    return aten.elu(input, alpha, scale, input_scale)


@_floats(parameters=["beta", "threshold"], variants=[{"beta": 2, "threshold": 8}], upcasts=True)
def softplus(input: Tensor, beta: Operand = 1, threshold: Operand = 20) -> Any:
    """As `torch.nn.functional.softplus`."""
    return aten.softplus(input, beta, threshold)


@_backward(parameters=["threshold"], variants=[{"threshold": 0}])
def threshold_backward(grad_output: Tensor, input: Tensor, threshold: Operand) -> Any:
    """The gradient of `relu` and `threshold`."""
    return aten.threshold_backward(grad_output, input, threshold)


@_backward(
    parameters=["negative_slope"],
    choices=["is_result"],
    variants=[{"negative_slope": 0.2, "is_result": False}],
)
def leaky_relu_backward(grad_output: Tensor, input: Tensor, negative_slope: Operand, is_result: bool) -> Any:
    """The gradient of `leaky_relu`, from its input or its result."""
    return aten.leaky_relu_backward(grad_output, input, negative_slope, is_result)


@_backward(parameters=["min_val", "max_val"], variants=[{"min_val": -1, "max_val": 3}])
def hardtanh_backward(grad_output: Tensor, input: Tensor, min_val: Operand, max_val: Operand) -> Any:
    """The gradient of `hardtanh`."""
    # ATen's result at NaN depends on the CPU's vector width.
    return torch.where(
        input.isnan(), grad_output, aten.hardtanh_backward(grad_output, input, min_val, max_val)
    )


@_backward(
    parameters=_SCALES,
    choices=["is_result"],
    samples=[
        sample("of the input", lambda make: (make(5, 67), 1.5, 2, 0.5, False, make(67))),
        sample("of the result", lambda make: (make(5, 67), 1.5, 2, 0.5, True, make(67))),
    ],
    example=lambda tensor, dim: (tensor, 1, 1, 1, False, another_like(tensor)),
)
def elu_backward(
    grad_output: Tensor, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, input: Tensor
) -> Any:
    """The gradient of `elu`, from its input or its result."""
    return aten.elu_backward(grad_output, alpha, scale, input_scale, is_result, input)


@_backward()
def sigmoid_backward(grad_output: Tensor, output: Tensor) -> Any:
    """The gradient of `sigmoid`, from its result."""
    return aten.sigmoid_backward(grad_output, output)


@_backward()
def tanh_backward(grad_output: Tensor, output: Tensor) -> Any:
    """The gradient of `tanh`, from its result."""
    return aten.tanh_backward(grad_output, output)


@_backward(choices=["approximate"], variants=[{}, {"approximate": "tanh"}])
def gelu_backward(grad_output: Tensor, input: Tensor, *, approximate: str = "none") -> Any:
    """The gradient of `gelu`."""
    return aten.gelu_backward(*torch.broadcast_tensors(grad_output, input), approximate=approximate)


@_backward()
def silu_backward(grad_output: Tensor, input: Tensor) -> Any:
    """The gradient of `silu`."""
    return aten.silu_backward(grad_output, input)


@_backward(parameters=["beta", "threshold"], variants=[{"beta": 2, "threshold": 8}])
def softplus_backward(grad_output: Tensor, input: Tensor, beta: Operand, threshold: Operand) -> Any:
    """The gradient of `softplus`."""
    return aten.softplus_backward(grad_output, input, beta, threshold)


@_backward()
def hardsigmoid_backward(grad_output: Tensor, input: Tensor) -> Any:
    """The gradient of `hardsigmoid`."""
    return aten.hardsigmoid_backward(grad_output, input)


@_backward()
def hardswish_backward(grad_output: Tensor, input: Tensor) -> Any:
    """The gradient of `hardswish`."""
    # ATen's result at the two kinks depends on the release, and at NaN on the CPU's vector width.
    gradient = torch.where(input < 3, aten.hardswish_backward(grad_output, input), grad_output)
    return gradient.masked_fill(input == -3, 0)
