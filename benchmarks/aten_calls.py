"""Plain torch calls that a device with no operator library needs, by table."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BF16, FP32 = torch.bfloat16, torch.float32
_SQUARE = 8192, 8192
_UNARY = "relu exp tanh sigmoid rsqrt log sin cos tan asin asinh erfc erfinv"
aten = torch.ops.aten


class Case(NamedTuple):
    label: str
    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    has_floor: bool = True
    """Whether its time is that of reading its arguments and writing its results."""
    check: Callable[[Any, Any], None] = partial(torch.testing.assert_close, equal_nan=True)
    """Of its results against eager's."""
    suits_flag_gems: bool = True


def _normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _dense(label: str, function: Callable[..., Any], count: int = 1, dtype: torch.dtype = BF16) -> Case:
    return Case(label, function, lambda: tuple(_normal(*_SQUARE, dtype=dtype) for _ in range(count)))


def _parameters(count: int) -> tuple[list[Tensor], ...]:
    shapes = [(2048, 2048), (512, 2048), (2048,), (8192, 2048), (2048,)] * 8
    return tuple([_normal(*shape, dtype=FP32) for shape in shapes] for _ in range(count))


def _lerp_each(starts: list[Tensor], ends: list[Tensor]) -> list[Tensor]:
    torch._foreach_lerp_(starts, ends, 0.1)
    return starts


POINTWISE = [
    _dense("x + y", torch.add, 2),
    _dense("x + y, fp32", torch.add, 2, FP32),
    _dense("x.mul_(y)", Tensor.mul_, 2),
    _dense("x * 2", lambda x: x * 2),
    _dense("x / y", torch.div, 2),
    _dense("x < y", torch.lt, 2),
    _dense("x ** 2, fp32", lambda x: x**2, 1, FP32),
    _dense("x ** y", torch.pow, 2),
    _dense("x ** y, fp32", torch.pow, 2, FP32),
    _dense("x % y", torch.remainder, 2),
    _dense("x // y", torch.floor_divide, 2),
    _dense("addcdiv, fp32", torch.addcdiv, 3, FP32),
    Case("where", torch.where, lambda: (_normal(*_SQUARE) > 0, _normal(*_SQUARE), _normal(*_SQUARE))),
    *(_dense(name, getattr(torch, name)) for name in _UNARY.split()),
    _dense("softplus", F.softplus),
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
        _lerp_each,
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


def _cat(*tensors: Tensor, dim: int) -> Tensor:
    return torch.cat(tensors, dim)


def _halves() -> tuple[Tensor, Tensor]:
    heads = _normal(16, 2048, 32, 128).transpose(1, 2)
    return -heads[..., 64:], heads[..., :64]


JOINS = [
    Case(
        "cat of two 4096x8192, dim 0",
        partial(_cat, dim=0),
        lambda: (_normal(4096, 8192), _normal(4096, 8192)),
    ),
    Case(
        "cat of three 8192x2048, dim 1, fp32",
        partial(_cat, dim=1),
        lambda: tuple(_normal(8192, 2048, dtype=FP32) for _ in range(3)),
    ),
    Case(
        "cat of 100 of 2048x320, dim 1",
        partial(_cat, dim=1),
        lambda: tuple(_normal(2048, 320) for _ in range(100)),
    ),
    Case("cat of RoPE's halves", partial(_cat, dim=-1), _halves),
    Case(
        "cat to a KV cache", partial(_cat, dim=2), lambda: (_normal(32, 8, 4095, 128), _normal(32, 8, 1, 128))
    ),
    Case(
        "stack of two 4096x8192, dim -1",
        lambda *x: torch.stack(x, -1),
        lambda: (_normal(4096, 8192), _normal(4096, 8192)),
    ),
    Case(
        "stack of three 8388608, dim -1, fp32",
        lambda *x: torch.stack(x, -1),
        lambda: _one("3x8388608", FP32)[0].unbind(),
    ),
    Case("pad 128x64x112x112 by 1", lambda x: F.pad(x, (1, 1, 1, 1)), lambda: (_normal(128, 64, 112, 112),)),
    Case("pad 8192x8192 by 64", lambda x: F.pad(x, (0, 64)), lambda: (_normal(*_SQUARE),)),
    Case("flip 8192x8192", lambda x: x.flip(1), lambda: (_normal(*_SQUARE),)),
]


def _sums_agree(ours: Tensor, eager: Tensor) -> None:
    """Each is rounded in another order, so single elements may cancel differently."""
    assert (ours.double() - eager).norm() <= max(torch.finfo(ours.dtype).eps, 1e-5) * eager.double().norm()


def _values_agree(ours: Any, eager: Any) -> None:
    """Ties may come in any order."""
    assert torch.equal(ours.values, eager.values)


def _moments_agree(ours: Tensor, eager: Tensor) -> None:
    (spread, mean), (their_spread, their_mean) = (torch.std_mean(x.double()) for x in (ours, eager))
    assert (
        max(abs(mean - their_mean), abs(spread - their_spread))
        <= 6 * their_spread / eager.numel() ** 0.5 + 0.004 * their_mean.abs()
    )


def _sized(
    name: str, function: Callable[..., Any], shapes: str, dtype: torch.dtype, check: Any, **fields: Any
) -> list[Case]:
    return [
        Case(
            f"{name} {shape}{', fp32' * (dtype == FP32)}",
            function,
            partial(_one, shape, dtype),
            check=check,
            **fields,
        )
        for shape in shapes.split()
    ]


def _one(shape: str, dtype: torch.dtype) -> tuple[Tensor]:
    return (_normal(*map(int, shape.split("x")), dtype=dtype),)


def _tokens(count: int, classes: int) -> Tensor:
    """Zipf's law."""
    return (classes ** torch.rand(count, device="cuda")).long() - 1


ORDER = [
    *_sized("cumsum", lambda x: x.cumsum(-1), "8192x8192 64x151936 67108864", FP32, _sums_agree),
    *_sized("cumsum dim 0", lambda x: x.cumsum(0), "8192x8192", FP32, _sums_agree),
    *_sized(
        "sort",
        torch.sort,
        "32768x128 4096x1024 64x128256 1048576 16777216",
        FP32,
        _values_agree,
        has_floor=False,
    ),
    *_sized("sort", torch.sort, "1024x4096", BF16, _values_agree, has_floor=False),
    *_sized("topk 8", lambda x: x.topk(8), "32768x128", FP32, _values_agree, has_floor=False),
    *_sized("topk 50", lambda x: x.topk(50), "1x128256 1024x32000", FP32, _values_agree, has_floor=False),
    # FlagGems would sort each of these rows as one tile.
    *_sized(
        "topk of an eighth",
        lambda x: x.topk(x.shape[-1] // 8),
        "64x128256 16777216",
        FP32,
        _values_agree,
        has_floor=False,
        suits_flag_gems=False,
    ),
]


def _scattered(places: int) -> tuple[Tensor, ...]:
    x, source = _normal(2, 8192, 4096, dtype=FP32)
    return x, torch.randint(places, x.shape, device="cuda"), source


SCATTERS = [
    *(
        Case(
            f"scatter_add 8192x4096{label}, fp32",
            lambda x, index, src: x.scatter_add(1, index, src),
            partial(_scattered, places),
            check=_sums_agree,
        )
        for label, places in (("", 4096), (", all to one column", 1))
    ),
    *(
        Case(
            f"embedding's backward, {count} tokens into {classes}x{width}",
            partial(
                aten.embedding_dense_backward, num_weights=classes, padding_idx=-1, scale_grad_by_freq=False
            ),
            partial(lambda *sizes: (_normal(sizes[0], sizes[2]), _tokens(*sizes[:2])), count, classes, width),
            check=_sums_agree,
        )
        for count, classes, width in ((8192, 128256, 2048), (65536, 30522, 768))
    ),
    *_sized("histc, 4096 bins", lambda x: x.histc(4096, -4, 4), "16777216", FP32, _sums_agree),
    *_sized("histc, 100 bins", lambda x: x.histc(100, -4, 4), "16777216", FP32, _sums_agree),
]


def _probabilities(rows: int, classes: int) -> tuple[Tensor]:
    return (_normal(rows, classes, dtype=FP32).softmax(-1),)


RANDOM = [
    Case("rand 8192x8192, fp32", lambda: torch.rand(_SQUARE, device="cuda"), tuple, check=_moments_agree),
    Case("randn 8192x8192", lambda: _normal(*_SQUARE), tuple, check=_moments_agree),
    *_sized("bernoulli_", lambda x: x.bernoulli_(0.3), "8192x8192", BF16, _moments_agree, has_floor=False),
    *_sized("dropout", lambda x: F.dropout(x, 0.1), "8192x8192", BF16, _moments_agree, has_floor=False),
    *(
        Case(
            f"multinomial {rows}x{classes}, fp32",
            lambda p: p.multinomial(1),
            partial(_probabilities, rows, classes),
            has_floor=False,
            check=_moments_agree,
        )
        for rows, classes in ((8, 128256), (1024, 32000))
    ),
]


def _pooled(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def forward_and_backward(x: Tensor) -> tuple[Tensor, ...]:
        y = function(x)
        return y, *torch.autograd.grad(y, x, y)

    return forward_and_backward


def _images(*shape: int, channels_last: bool) -> tuple[Tensor]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return (_normal(*shape).contiguous(memory_format=layout).requires_grad_(),)


POOLING = [
    Case(
        f"{name} of 128x64x112x112{', channels-last' * channels_last}, with backward",
        _pooled(function),
        partial(_images, 128, 64, 112, 112, channels_last=channels_last),
        has_floor=False,
        check=lambda ours, eager: _sums_agree(ours[1], eager[1]),
    )
    for name, function in (
        ("max_pool2d 3/2", lambda x: F.max_pool2d(x, 3, 2, 1)),
        ("avg_pool2d 2/2", lambda x: F.avg_pool2d(x, 2)),
    )
    for channels_last in (False, True)
]

TABLES = {
    "pointwise": POINTWISE,
    "strided": STRIDED,
    "joins": JOINS,
    "others": ORDER + SCATTERS + RANDOM + POOLING,
}
