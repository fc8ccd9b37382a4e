"""Arithmetic, rounding and clamping."""

from typing import Any

import torch
from torch import Tensor

from kernport.records import FLOAT_DTYPES
from kernport.specs.pointwise import samples
from kernport.specs.pointwise.declaring import Operand, binary, pointwise, unary
from kernport.specs.sampling import sample

_HERE = "pointwise.arithmetic"
_SHORTCUTS = {1: "x", 2: "x^2", 3: "x^3", 0.5: "x^1/2", -0.5: "x^-1/2", -1: "x^-1", -2: "x^-2"}


@pointwise(
    _HERE, parameters=["alpha"], variants=[{}, {"alpha": 3}], more_samples=samples.LAYOUTS,
    error_samples=samples.ERRORS,
)  # fmt: skip
def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input + alpha * other`, as `torch.add`."""
    return torch.add(input, other, alpha=alpha)  # type: ignore[arg-type]


@pointwise(_HERE, parameters=["alpha"], variants=[{"alpha": 3}])
def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input - alpha * other`, as `torch.sub`."""
    return torch.sub(input, other, alpha=alpha)  # type: ignore[arg-type]


@pointwise(
    _HERE,
    choices=["rounding_mode"],
    promotion=lambda input, other, rounding_mode: "common" if rounding_mode else "float",
    variants=[{}, {"rounding_mode": "trunc"}, {"rounding_mode": "floor"}],
)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """As `torch.div`."""
    return torch.div(input, other, rounding_mode=rounding_mode)


def _power_shortcut(common: torch.dtype, input: Any, exponent: Any) -> tuple[str | None]:
    """As in PyTorch, the usual exponents get formulas that are exact and memory-bound."""
    general = "half precision" if common in (torch.float16, torch.bfloat16) else None
    if isinstance(exponent, Tensor):
        return (general,)
    return (next((name for value, name in _SHORTCUTS.items() if exponent == value), general),)


@pointwise(
    _HERE,
    extras=_power_shortcut,
    upcasts=True,
    frozen=["input", "exponent"],  # a negative base has no derivative
    more_samples=[
        sample("positive base", lambda make: (make(5, 67).abs(), make(67))),
        *samples.samples_for(["input"], FLOAT_DTYPES, [{"exponent": 0.5}, {"exponent": 3}], ()),
    ],
)
def pow(input: Operand, exponent: Operand) -> Tensor:
    """As `torch.pow`."""
    if isinstance(input, Tensor) and isinstance(exponent, float) and exponent in (0.5, -0.5):
        # As ATen, but for float16 on the CPU, where -inf would give another result than elsewhere.
        return input.sqrt() if exponent > 0 else input.rsqrt()
    result: Tensor = torch.pow(input, exponent)  # type: ignore[arg-type]
    return result


@pointwise(_HERE, parameters=["value"], variants=[{"value": 2}])
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`, as `torch.addcmul`."""
    return torch.addcmul(input, tensor1, tensor2, value=value)  # type: ignore[arg-type]


@pointwise(_HERE, parameters=["value"], dtypes=FLOAT_DTYPES, variants=[{"value": -0.5}])
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`, as `torch.addcdiv`."""
    return torch.addcdiv(input, tensor1, tensor2, value=value)  # type: ignore[arg-type]


@pointwise(_HERE, dtypes=FLOAT_DTYPES)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, as `torch.lerp`."""
    return torch.lerp(input, end, weight)


@pointwise(_HERE, variants=[{"min": -1, "max": 2}, {"max": 0.5}])
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """As `torch.clamp`."""
    result: Tensor = torch.clamp(input, min, max)  # type: ignore[arg-type]
    return result


@pointwise(_HERE)
def abs(input: Tensor) -> Tensor:
    """As `torch.abs`."""
    return input.clone() if input.dtype == torch.bool else input.abs()  # only GPUs have it for bools


mul = binary("mul", _HERE)
floor_divide = binary("floor_divide", _HERE, differentiable=False)
fmod = binary("fmod", f"{_HERE}:c_remainder", rounds_scalars=True)
remainder = binary("remainder", _HERE, rounds_scalars=True)
maximum = binary("maximum", _HERE, takes_numbers=False, aten=["maximum", "clamp_min"])
minimum = binary("minimum", _HERE, takes_numbers=False, aten=["minimum", "clamp_max"])
fmax = binary("fmax", _HERE, takes_numbers=False)
fmin = binary("fmin", _HERE, takes_numbers=False)
copysign = binary("copysign", "elementary", promotion="float")
neg = unary("neg", _HERE)
sign = unary("sign", _HERE, aten=["sign", "sgn"])
reciprocal = unary("reciprocal", _HERE, promotion="float", upcasts=True)
ceil = unary("ceil", _HERE)
floor = unary("floor", _HERE)
round = unary("round", _HERE)
trunc = unary("trunc", f"{_HERE}:toward_zero")
