"""The caches of whatever follows from the plugins' answers, which are cleared when the plugins change.

Reading needs no lock; planning, compiling and every change take `lock`.
"""

import os
import threading
from collections.abc import Hashable
from typing import Any

MAX_ENTRIES = 4096

lock = threading.RLock()
_caches: list[dict[Hashable, Any]] = []

# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def new_cache() -> dict[Hashable, Any]:
    _caches.append({})
    return _caches[-1]


answers = new_cache()
"""Small facts, such as a device's `Runtime`, or whether a call would get a kernel."""


def keep(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with lock:
        # FIFO: tracking recent use would cost every warm call a write.
        while len(cache) >= MAX_ENTRIES:
            del cache[next(iter(cache))]
        cache[key] = value


def clear() -> None:
    with lock:
        for cache in _caches:
            cache.clear()
