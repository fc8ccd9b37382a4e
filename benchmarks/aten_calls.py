"""Plain torch calls that a device with no operator library needs, by table."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BF16, FP32 = torch.bfloat16, torch.float32
_SQUARE = 8192, 8192
aten = torch.ops.aten


class Case(NamedTuple):
    label: str
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    has_floor: bool = True
    """Whether its time is that of reading its arguments and writing its results."""
    check: Callable[[Any, Any], None] = partial(torch.testing.assert_close, equal_nan=True)
    """Of its results against eager's."""


def _normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _dense(label: str, function: Callable[..., Any], count: int = 1, dtype: torch.dtype = BF16) -> Case:
    return Case(label, function, lambda: tuple(_normal(*_SQUARE, dtype=dtype) for _ in range(count)))


def _parameters(count: int) -> tuple[list[Tensor], ...]:
    shapes = [(2048, 2048), (512, 2048), (2048,), (8192, 2048), (2048,)] * 8
    return tuple([_normal(*shape, dtype=FP32) for shape in shapes] for _ in range(count))


POINTWISE = [
    _dense("x + y", torch.add, 2),
    _dense("x + y, fp32", torch.add, 2, FP32),
    _dense("x.mul_(y)", Tensor.mul_, 2),
    _dense("x * 2", lambda x: x * 2),
    _dense("x / y", torch.div, 2),
    _dense("x < y", torch.lt, 2),
    _dense("x ** 2, fp32", lambda x: x**2, 1, FP32),
    _dense("addcdiv, fp32", torch.addcdiv, 3, FP32),
    Case("where", torch.where, lambda: (_normal(*_SQUARE) > 0, _normal(*_SQUARE), _normal(*_SQUARE))),
    *(
        _dense(name, getattr(torch, name))
        for name in ("relu", "exp", "tanh", "sigmoid", "rsqrt", "log", "sin")
    ),
    _dense("silu", F.silu),
    _dense("silu_backward", aten.silu_backward, 2),
    _dense("gelu", F.gelu),
    _dense("gelu_backward", aten.gelu_backward, 2),
    _dense("bf16 to fp32", Tensor.float),
    _dense("fp32 to bf16", Tensor.bfloat16, 1, FP32),
    Case("zeros", lambda: torch.zeros(2**27, dtype=BF16, device="cuda"), tuple),
    Case("arange", lambda: torch.arange(2**25, device="cuda"), tuple),
    Case("x + y, 50,000,017", torch.add, lambda: (_normal(50_000_017), _normal(50_000_017))),
    Case(
        "_foreach_lerp_, 40 fp32 tensors",
        lambda x, y: torch._foreach_lerp_(x, y, 0.1),
        lambda: _parameters(2),
    ),
]

STRIDED = [
    Case("8192x8192 + row", torch.add, lambda: (_normal(*_SQUARE), _normal(8192))),
    Case("8192x8192 * column", torch.mul, lambda: (_normal(*_SQUARE), _normal(8192, 1))),
    Case("2048x50257 + row", torch.add, lambda: (_normal(2048, 50257), _normal(50257))),
    Case("4194304x3 + row, fp32", torch.add, lambda: (_normal(2**22, 3, dtype=FP32), _normal(3, dtype=FP32))),
    Case("256x1024x14x14 + channel", torch.add, lambda: (_normal(256, 1024, 14, 14), _normal(1024, 1, 1))),
    Case(
        "heads * cos, as in RoPE",
        torch.mul,
        lambda: (_normal(16, 2048, 32, 64).transpose(1, 2), _normal(2048, 64)),
    ),
    Case("x + y.t()", torch.add, lambda: (_normal(*_SQUARE), _normal(*_SQUARE).t())),
    Case("x.t().contiguous(), 8191x8193", Tensor.contiguous, lambda: (_normal(8191, 8193).t(),)),
    Case(
        "channels-last to contiguous",
        Tensor.contiguous,
        lambda: (_normal(128, 56, 56, 128).permute(0, 3, 1, 2),),
    ),
    Case(
        "swapping heads and tokens", Tensor.contiguous, lambda: (_normal(16, 2048, 32, 64).transpose(1, 2),)
    ),
    Case("-x[..., 32:] of 64", torch.neg, lambda: (_normal(2**21, 64)[..., 32:],)),
]

TABLES = {"pointwise": POINTWISE, "strided": STRIDED}
