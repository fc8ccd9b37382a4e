"""Comparisons, logical and bitwise ops, and `where`."""

from functools import partial

import torch
from torch import Tensor

from kernport.specs.common import another_like
from kernport.specs.pointwise.declaring import INTEGER_DTYPES, Operand, binary, pointwise, unary
from kernport.specs.sampling import error, sample

_HERE = "pointwise.logic"
_comparison = partial(binary, formula=_HERE, promotion="bool", rounds_scalars=True)
_bitwise = partial(binary, formula=_HERE, dtypes=INTEGER_DTYPES)


@pointwise(
    _HERE,
    conditions=["condition"],
    samples=[
        sample("broadcast", lambda make: (make(5, 1) > 0, make(5, 67), make(67))),
        sample("a number", lambda make: (make(5, 67) > 0, make(67), -torch.inf)),
    ],
    error_samples=[error("a float condition", lambda make: (make(3), make(3), make(3)))],
    example=lambda tensor, dim: (tensor.detach() > 0, tensor, another_like(tensor)),
)
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """As `torch.where` with three arguments."""
    return torch.where(condition, input, other)


eq = _comparison("eq")
ne = _comparison("ne")
lt = _comparison("lt")
le = _comparison("le")
gt = _comparison("gt")
ge = _comparison("ge")
isnan = unary("isnan", _HERE, promotion="bool")
isinf = unary("isinf", _HERE, promotion="bool")
signbit = unary("signbit", f"{_HERE}:has_sign_bit", promotion="bool")
logical_and = _comparison("logical_and", takes_numbers=False)
logical_or = _comparison("logical_or", takes_numbers=False)
logical_xor = _comparison("logical_xor", takes_numbers=False)
logical_not = unary("logical_not", _HERE, promotion="bool")
bitwise_and = _bitwise("bitwise_and")
bitwise_or = _bitwise("bitwise_or")
bitwise_xor = _bitwise("bitwise_xor")
bitwise_not = unary(
    "bitwise_not", _HERE, dtypes=INTEGER_DTYPES, extras=lambda common, _: (common == torch.bool,)
)
bitwise_left_shift = _bitwise("bitwise_left_shift", aten=["bitwise_left_shift", "__lshift__"])
bitwise_right_shift = _bitwise("bitwise_right_shift", aten=["bitwise_right_shift", "__rshift__"])
