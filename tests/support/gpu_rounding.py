"""Makes the simulator round float32 as an NVIDIA GPU may, which a machine without one cannot show otherwise.

A product that feeds a sum is fused. The approximate instructions are off by up to PTX's bounds, at random.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kernport.simulator import interpreter

_SMALLEST_NORMAL = 2.0**-126


def _flushed(x):
    return np.where(abs(x) < _SMALLEST_NORMAL, np.copysign(0, x), x)


def _wide(handle):
    return handle.data.astype(np.float64)


def _rounded(values):
    return TensorHandle(values.astype(np.float32), tl.float32)


def _approximate(exact, error):
    """`error` is relative, with the rounding. It depends on the value alone, and spares powers of 2."""
    bits = exact.astype(np.float32).view(np.uint32)
    noise = (bits * np.uint32(0x9E3779B1)).view(np.int32) / 2**31 * (bits & 0x7FFFFF != 0)
    return exact * (1 + noise * (error - 2**-24))


def _product(a, b):
    result = _rounded(exact := _wide(a) * _wide(b))
    result.exact = exact
    return result


def _sum(a, b, sign):
    if hasattr(a, "exact"):
        return _rounded(a.exact + sign * _wide(b))
    return _rounded(_wide(a) + sign * getattr(b, "exact", _wide(b)))


def _special(function, error):
    return lambda x: _rounded(_flushed(_approximate(function(_flushed(_wide(x))), error)))


_INSTRUCTIONS = {
    "create_fmul": _product,
    "create_fadd": lambda a, b: _sum(a, b, 1),
    "create_fsub": lambda a, b: _sum(a, b, -1),
    "create_fdiv": lambda a, b: _rounded(_wide(a) * _approximate(1 / _wide(b), 2**-23)),
    "create_rsqrt": _special(lambda x: 1 / np.sqrt(x), 2**-22.9),
    "create_sqrt": _special(np.sqrt, 2**-23),
    "create_exp2": _special(np.exp2, 2**-22.5),
    "create_floor": lambda x: _rounded(np.floor(_flushed(_wide(x)))),
}


def round_as_a_gpu(monkeypatch):
    fix = interpreter._fix_arithmetic

    def fix_and_replace(builder):
        fix(builder)
        vars(builder).update(_INSTRUCTIONS)

    monkeypatch.setattr(interpreter, "_fix_arithmetic", fix_and_replace)
    monkeypatch.setattr(interpreter, "use_plain_operators", lambda: None)  # they bypass the builder
