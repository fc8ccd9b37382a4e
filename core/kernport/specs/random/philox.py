"""Philox4x32-10 (Salmon et al., 2011) and its transforms, in plain PyTorch. A word is held in an int64.

Element i of a call gets word i % 4 of counter i // 4. The counter's upper 64 bits name the call's stream.
"""

import math

import torch
from torch import Tensor

WORD = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(key: Tensor, counter: Tensor, stream: Tensor) -> Tensor:
    """Four words for each counter, along a new last dim. Each argument has 64 bits."""
    (k0, k1), (c0, c1), (c2, c3) = map(_halves, (key, counter, stream))
    for _ in range(10):
        (low0, high0), (low2, high2) = _halves(c0 * _MULTIPLIERS[0]), _halves(c2 * _MULTIPLIERS[1])
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + _KEY_STEPS[0]) & WORD, (k1 + _KEY_STEPS[1]) & WORD
    return torch.stack([c0, c1, c2, c3], -1)


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & WORD, (value >> 32) & WORD


def random_words(seed: Tensor, count: int, plane: int = 0) -> Tensor:
    """An element that needs more than one word takes each from another `plane`."""
    counters = torch.arange((count + 3) // 4, device=seed.device) + (plane << 60)
    return philox(seed[0], counters, seed[1]).flatten()[:count]


def exponentials(words: Tensor) -> Tensor:
    """In float64. A word stands for the middle of its interval, so none gives 0 or infinity."""
    return -torch.log((words.double() + 0.5) * 2.0**-32)


def normals(seed: Tensor, count: int) -> Tensor:
    """Box-Muller, in float64. A pair's second word holds an angle within one quadrant, and that quadrant."""
    first, second = random_words(seed, count + count % 2).view(-1, 2).unbind(1)
    radius = (2 * exponentials(first)).sqrt() * (1 - (second & 2))
    angle = (((second >> 8).double() + 0.5) * 2.0**-24 - 0.5) * (math.pi / 2)
    pairs = torch.stack([angle.cos(), angle.sin()], 1) * radius[:, None]
    return torch.where(second[:, None] & 1 == 1, pairs.flip(1), pairs).flatten()[:count]


def scaled_down(offsets: Tensor | int, words: Tensor, high: Tensor | int, low: Tensor | int) -> Tensor:
    """`(offsets + words * size) >> 32` without overflow, where `size` is `high * 2**32 + low`.

    Repeated over n words, it multiplies `size` by a fraction of 32n bits and rounds down.
    """
    return words * high + ((offsets >> 32) & WORD) + _halves(words * low + (offsets & WORD))[1]
