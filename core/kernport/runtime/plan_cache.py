"""Settled calls. Reading needs no lock; planning and every change take `lock`."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

MAX_PLANS = 4096

lock = threading.RLock()
plans: dict[Hashable, Callable[..., Any]] = {}

# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def keep(key: Hashable, run: Callable[..., Any]) -> None:
    with lock:
        # Oldest out: tracking recent use would cost every warm call a write.
        while len(plans) >= MAX_PLANS:
            del plans[next(iter(plans))]
        plans[key] = run


def clear() -> None:
    with lock:
        plans.clear()
