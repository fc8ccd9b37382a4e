"""Inputs over the whole float32 range, and errors in ulp against float64."""

import math

import torch

_LARGEST = torch.finfo(torch.float32).max
_EDGES = [
    0,
    2**-149,
    1e-40,
    2**-126,
    1e-20,
    0.5,
    1 - 2**-24,
    1,
    1 + 2**-23,
    1.5,
    2,
    2.5,
    3,
    10,
    88.7,
    89.4,
    103.5,
]
_EDGES += [2**23 - 0.5, 2**23 + 1, 2**24 - 1, 2**24, 2**31, 1e20, _LARGEST, math.inf]
SPECIAL = torch.tensor([*_EDGES, *(-float(edge) for edge in _EDGES), math.nan])


def sweep(count, seed=0):
    """A quarter each: any bits, within 1 of zero, up to where exp overflows, and close to 1 or -1."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, (count // 4,), generator=generator).int()
    a, b, c, d = torch.rand(4, count // 4, generator=generator, dtype=torch.float64) * 2 - 1
    parts = bits.view(torch.float32), a, 110 * b**3, c.sign() * (1 + d * 2 ** (-24 * c.abs()))
    return torch.cat([part.float() for part in parts])


def operands(arity, count):
    """Special values, in every combination, and then a sweep."""
    if arity == 1:
        return [torch.cat([SPECIAL, sweep(count)])]
    x, y = sweep(count), sweep(count, 1)
    shuffled = y[torch.randperm(count, generator=torch.Generator().manual_seed(2))]
    # Exponents that take x to anywhere in the range, where pow is the most sensitive.
    exponents = torch.linspace(-150, 128, count // 4).repeat(4) / x.abs().log2()
    first, second = torch.cartesian_prod(SPECIAL, SPECIAL).unbind(1)
    return [
        torch.cat([first, x, x, x.abs(), x]),
        torch.cat([second, y, shuffled, exponents, exponents.round()]),
    ]


def ulp_errors(actual, exact):
    """Infinite where NaN or the sign is wrong. An infinity counts as 2^128."""
    actual = actual.double().cpu()
    ulp = torch.exp2((exact.abs().log2().floor() - 23).clamp(-149, 104))
    errors = (actual.clamp(-(2.0**128), 2.0**128) - exact.clamp(-(2.0**128), 2.0**128)).abs() / ulp
    wrong = actual.isnan() | (actual.signbit() != exact.signbit())
    wrong |= ((exact == 0) | exact.isinf()) & (actual != exact)
    return torch.where(
        exact.isnan(), torch.where(actual.isnan(), 0, math.inf), errors.masked_fill(wrong, math.inf)
    )
