"""Settled calls, as the functions that run them."""

from collections.abc import Callable, Hashable
from typing import Any

from kernport.backends.caches import new_cache

plans: dict[Hashable, Callable[..., Any]] = new_cache()
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., Any]], ...]] = new_cache()
"""For a call's options, a few of those plans, each behind a check of the tensors."""
