"""Each distribution twice: its flat values in plain PyTorch, and the scalars that its kernel takes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernport.specs.random import philox
from kernport.specs.random.layouts import memory_order
from kernport.symbolic.numbers import as_int, lifted

BAD_PROBABILITY = "bernoulli expects every probability to be in [0, 1]"


@lifted
def _representable(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The dtype's least and greatest values in [low, high). If it has none there, they are crossed."""
    info = torch.finfo(dtype)

    def rounded(value: float, to_integer: Callable[[float], int]) -> float:
        spacing = max(math.ldexp(0.5, math.frexp(value)[1]), info.tiny) * info.eps
        return to_integer(value / spacing) * spacing

    return rounded(low, math.ceil), rounded(math.nextafter(high, -math.inf), math.floor)


def _uniform_bounds(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    least, most = _representable(dtype, low, high)
    return (least, most) if least <= most else (low, low)


def _integer_bounds(dtype: torch.dtype, low: int, last: int) -> tuple[float, float]:
    least, most = _representable(dtype, low, last + 1)
    if least > most:
        raise RuntimeError(
            f"random expects a range that holds a value of {dtype}, but got [{low}, {last + 1})"
        )
    return least, most


def _least_exponential(dtype: torch.dtype, lambd: float) -> float:
    """A draw that rounded to 0 would spoil a division or a logarithm."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps if lambd < math.inf else 0.0


def last_success(p: float) -> int:
    """A trial succeeds if the upper 31 bits of its word are at most this. It is -1 for a `p` of 0."""
    return as_int(p * 2**31) - 1


def uniform_values(input: Tensor, seed: Tensor, low: float, high: float) -> Tensor:
    fractions = (philox.random_words(seed, input.numel()) >> 8).float() * 2.0**-24
    return (low + fractions * (high - low)).clamp(*_uniform_bounds(input.dtype, low, high))


def normal_values(input: Tensor, seed: Tensor, mean: float, std: float) -> Tensor:
    return (mean + std * philox.normals(seed, input.numel())).float()


def exponential_values(input: Tensor, seed: Tensor, lambd: float) -> Tensor:
    values = philox.exponentials(philox.random_words(seed, input.numel())) / lambd
    return values.float().clamp(min=_least_exponential(input.dtype, lambd))


def bernoulli_values(input: Tensor, chances: Tensor | None, seed: Tensor, p: float) -> Tensor:
    trials = philox.random_words(seed, input.numel()) >> 1
    if chances is None:
        return trials <= last_success(p)
    torch._assert_async(((chances >= 0) & (chances <= 1)).all(), BAD_PROBABILITY)
    return trials < (chances.permute(memory_order(input)).flatten().float() * 2.0**31).long()


def random_values(input: Tensor, seed: Tensor, low: int, last: int) -> Tensor:
    size, offsets = last - low + 1, seed.new_zeros(())
    for plane in range(4 if size > philox.WORD else 2):
        words = philox.random_words(seed, input.numel(), plane)
        offsets = philox.scaled_down(offsets, words, size >> 32, size & philox.WORD)
    if not input.is_floating_point():
        return low + offsets
    return (low + offsets).float().clamp(*_integer_bounds(input.dtype, low, last))


def uniform_scalars(dtype: torch.dtype, low: float, high: float) -> dict[str, Any]:
    least, most = _uniform_bounds(dtype, low, high)
    return {"shift": low, "scale": high - low, "least": least, "most": most}


def normal_scalars(dtype: torch.dtype, mean: float, std: float) -> dict[str, Any]:
    return {"shift": mean, "scale": std}


def exponential_scalars(dtype: torch.dtype, lambd: float) -> dict[str, Any]:
    return {"scale": 1 / lambd, "least": _least_exponential(dtype, lambd)}


def bernoulli_scalars(dtype: torch.dtype, p: float) -> dict[str, Any]:
    return {"last_success": last_success(p)}


def random_scalars(dtype: torch.dtype, low: int, last: int) -> dict[str, Any]:
    size = last - low + 1
    least, most = _integer_bounds(dtype, low, last) if dtype.is_floating_point else (None, None)
    halves = {"size_high": size >> 32 if size > philox.WORD else None, "size_low": size & philox.WORD}
    return {"shift": low, "least": least, "most": most, **halves}
