"""Settled calls. Reading needs no lock; planning and every change take `lock`."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

MAX_PLANS = 4096

lock = threading.RLock()
plans: dict[Hashable, Callable[..., Any]] = {}
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., Any]], ...]] = {}
"""For a call's options, a few of those plans, each behind a check of the tensors."""
answers: dict[Hashable, Any] = {}
"""What else follows from selection, such as whether a call would get a kernel."""

# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def keep(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with lock:
        # Oldest out: tracking recent use would cost every warm call a write.
        while len(cache) >= MAX_PLANS:
            del cache[next(iter(cache))]
        cache[key] = value


def clear() -> None:
    with lock:
        plans.clear()
        shortcuts.clear()
        answers.clear()
