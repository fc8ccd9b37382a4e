"""Operators on two values of one plain dtype, and a pointer plus an offset, straight in NumPy.

Triton's interpreter checks, casts and broadcasts every operand again, which costs more than the arithmetic.
Here it gets only the first use of an operator on each pair of types, which settles the result's type.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_DTYPES: dict[str, Any] = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}
_INTEGERS, _NUMBERS = ("int32", "int64"), ("int32", "int64", "fp32")
_OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], tuple[str, ...]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "truediv": (np.divide, ("fp32",)),
    # As in C, they round towards zero.
    "floordiv": (lambda left, right: (left - np.fmod(left, right)) // right, _INTEGERS),
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, ("int1", *_INTEGERS)),
    "lt": (np.less, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
}

_result_types: dict[tuple[str, str, object], Any] = {}


def use_plain_operators() -> None:
    """Patches `tl.tensor`, after the interpreter has. The caller restores it."""
    for name, (compute, dtypes) in _OPERATORS.items():
        for method, reflected in (f"__{name}__", False), (f"__r{name}__", True):
            if method in vars(tl.tensor):
                setattr(tl.tensor, method, _operator(method, compute, dtypes, reflected))


def _operator(
    method: str, compute: Callable[[Any, Any], Any], dtypes: tuple[str, ...], reflected: bool
) -> Callable[..., Any]:
    general = getattr(tl.tensor, method)

    def operator(self: Any, other: Any, **semantic: Any) -> Any:
        dtype, operand, apply = self.dtype.name, None, compute
        if dtype in dtypes:
            operand = _operand(other, dtype)
        elif method == "__add__" and self.dtype.is_ptr() and not self.dtype.element_ty.is_block():
            operand, apply = _byte_offsets(other, self.dtype.element_ty), np.add
        if operand is None:
            return general(self, other, **semantic)
        key = method, self.type.name, other.type.name if type(other) is tl.tensor else None
        kind = _result_types.get(key)
        if kind is None:
            result = general(self, other, **semantic)
            _result_types[key] = result.type
            return result
        values = apply(operand, self.handle.data) if reflected else apply(self.handle.data, operand)
        return tl.tensor(interpreter.TensorHandle(values, kind.scalar), kind)

    return operator


def _operand(value: Any, dtype: str) -> Any:
    """As NumPy's, or None where Triton might promote."""
    if type(value) is tl.tensor:
        return value.handle.data if value.dtype.name == dtype else None
    number = value.value if type(value) is tl.constexpr else value
    if type(number) is int and dtype != "int1" and abs(number) < 2**24:
        return _DTYPES[dtype](number)
    if type(number) is float and dtype == "fp32" and (1e-30 < abs(number) < 1e30):
        return np.float32(number)
    return None


def _byte_offsets(value: Any, element: Any) -> Any:
    if type(value) is tl.tensor and value.dtype.name in _INTEGERS:
        return max(1, element.primitive_bitwidth // 8) * value.handle.data.astype(np.uint64)
    return None
