"""Settled calls. Reading needs no lock; planning and every change take `lock`."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch._C._dynamo.guards import TensorGuards

MAX_PLANS = 4096
_MAX_SHORTCUTS = 4

lock = threading.RLock()
plans: dict[Hashable, Callable[..., Any]] = {}
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., Any]], ...]] = {}
"""For a stage and its options, a few plans, each behind a check that tensors are like those it was made for.

PyTorch's C++ does that check in a fifth of the time that Python takes to build a plan's key.
"""

# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def keep(key: Hashable, run: Callable[..., Any]) -> None:
    _put(plans, key, run)


def add_shortcut(key: Hashable, tensors: Sequence[Any], run: Callable[..., Any], *, is_new: bool) -> None:
    """Only a new plan displaces another, so that calls with many shapes do not keep rebuilding checks."""
    others = shortcuts.get(key, ())
    if is_new or len(others) < _MAX_SHORTCUTS:
        check = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if check(*tensors):  # it refuses a tensor that is given twice
            _put(shortcuts, key, ((check, run), *others[: _MAX_SHORTCUTS - 1]))


def _put(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with lock:
        # Oldest out: tracking recent use would cost every warm call a write.
        while len(cache) >= MAX_PLANS:
            del cache[next(iter(cache))]
        cache[key] = value


def clear() -> None:
    with lock:
        plans.clear()
        shortcuts.clear()
