"""Settled calls, as the functions that run them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from kernport.backends import caches
from kernport.planning.templates import Family, Numbers

Key = tuple[Hashable, Numbers]
"""What the calls of a `Family` share, and one call's numbers."""


class Settled(NamedTuple):
    run: Callable[..., Any]
    has_kernel: bool
    takes_addresses: bool = False
    """In place of the tensors of the stage's list."""


families: dict[Hashable, Family] = caches.new_cache()
plans: dict[Hashable, Any] = caches.new_cache()
"""What selection made: an op's `Settled` by family and numbers, or a decorated kernel's launch function."""
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., Any]], ...]] = caches.new_cache()
"""For a call's options, a few plans, each behind a check of the tensors."""


def find(key: Key) -> Settled | None:
    """It raises `TypeError` for an option that cannot be hashed."""
    kind, numbers = key
    family = families.get(kind)
    found: Settled | None = plans.get((family, numbers))
    return family.instantiate(numbers) if found is None and family else found


def keep(key: Key, settled: Settled) -> Family:
    kind, numbers = key
    with caches.lock:
        if not (family := families.get(kind)):
            caches.keep(families, kind, family := Family(numbers))
        caches.keep(plans, (family, numbers), settled)
    return family
