"""randperm, as the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).

In each round a random pivot pairs every position p with (pivot - p) mod n, and a hash of the pair decides
whether the two swap. A round's key holds its pivot above the 31 bits that salt the hash.
"""

from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    AtenOp,
    Benchmark,
    Lowering,
    Needless,
    OpSpec,
    Problem,
    Stage,
    TensorInfo,
    Walk,
    axes_of,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.indexing import shape_samples as samples
from kernport.specs.random.seeds import NO_BACKEND, draw_integers, is_left_to_pytorch
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, Staged, as_integer, walk_problem

_FACTORS = 0x7FEB352D, -0x7B935975
_MAX_N = 2**30


def _randperm(
    n: int, *, generator: torch.Generator | None = None, dtype: torch.dtype | None = None, device: Any = None
) -> Tensor:
    """The numbers below `n` in a random order. A seed repeats it, though not as `torch.randperm`'s."""
    if generator is None:  # torch.compile does not trace the overload that takes one
        return torch.randperm(n, dtype=dtype or torch.int64, device=device)
    return torch.randperm(n, generator=generator, dtype=dtype or torch.int64, device=device)


def _arguments(n: Any, *, generator: Any = None, dtype: Any = None, device: Any = None) -> Staged:
    n, dtype = as_integer(n), dtype or torch.int64
    if n is None or n < 0 or dtype not in REAL_DTYPES or dtype == torch.bool:
        return IRREGULAR
    if n == 0:
        return Needless("an empty tensor needs no kernel")
    if dtype.is_floating_point:
        return "the kernel writes only integers"
    if n - 1 > torch.iinfo(dtype).max:
        return IRREGULAR
    if n > _MAX_N:
        return "the kernel counts in 32 bits"
    device = torch.empty(0, device=device).device
    if is_left_to_pytorch("randperm", device):
        return NO_BACKEND
    # Each round halves the chance that a position has not yet moved, or has moved with another.
    rounds = 2 * (n - 1).bit_length() + 40
    return (draw_integers(n << 31, rounds, device, generator),), (n, dtype)


def _shuffled(keys: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    cards = torch.arange(n, dtype=torch.int32, device=keys.device)
    for pivot, salt in () if keys.is_meta else zip((keys >> 31).int(), keys.int(), strict=True):
        partners = (pivot - cards) % n
        coins = (torch.maximum(cards, partners) ^ salt) * _FACTORS[0]
        cards = torch.where((coins ^ ((coins >> 16) & 0xFFFF)) * _FACTORS[1] < 0, partners, cards)
    return cards.to(dtype)


def _describe(keys: Tensor, n: int, dtype: torch.dtype) -> Problem | str:
    scalars = {"walk": Walk.over(axes_of([n], y=[1])), "factors": _FACTORS}
    return walk_problem({"keys": keys}, {"y": TensorInfo.dense([n], dtype)}, lambda _: scalars)


def _from_aten(n: int, *, layout: Any = None, pin_memory: Any = None, **others: Any) -> dict[str, Any] | None:
    return None if pin_memory or layout not in (None, torch.strided) else {"n": n, **others}


def _randperm_out(n: int, *, generator: torch.Generator | None, out: Tensor) -> Tensor:
    """ATen's other overloads end here, with the calls that the overrides decline: floats and an empty one."""
    if n < 0 or n - 1 > _largest_exact_integer(out.dtype):
        raise RuntimeError(f"randperm cannot put the numbers below {n} in a tensor of {out.dtype}")
    return out.resize_(n).copy_(randperm(n, generator=generator, device=out.device)) if n else out.resize_(0)


def _largest_exact_integer(dtype: torch.dtype) -> float:
    return 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max


randperm = define(
    OpSpec(
        name="randperm",
        reference=_randperm,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor keys, SymInt n, ScalarType dtype) -> Tensor",
            reference=_shuffled,
            describe=_describe,
        ),
        is_random=True,
        kernels=kernel_family(
            "randperm",
            stages="forward",
            dtypes=(torch.int64,),
            shuffle="kernport.kernels.indexing.shuffle:Shuffle",
        ),
        aten=[
            AtenOp(
                name=name,
                arguments=_from_aten,
                elements_per_core=100,
                work=lambda n, device=None, **_: (torch.empty(0, device=device).device, n),
            )
            for name in ("randperm", "randperm.generator")
        ],
        lowerings=[Lowering(name="randperm.generator_out", call=_randperm_out)],
        samples=samples.RANDPERM,
        error_samples=samples.RANDPERM_ERRORS,
        benchmarks=[Benchmark(shape=(2**20,), dtype=torch.int64)],
        traffic=lambda n: (8 * n, 0),
        example=lambda tensor, dim: (tensor.numel(), {"device": tensor.device}),
    )
)
