"""The caches of whatever follows from the plugins' answers, which are cleared when the plugins change.

Reading needs no lock; planning, compiling and every change take `lock`.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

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


def answer(find: Callable[..., T], *arguments: Hashable) -> T:
    """`find(*arguments)`, which is not None, from `answers`."""
    found: T | None = answers.get(question := (find, *arguments))
    if found is None:
        keep(answers, question, found := find(*arguments))
    return found


def clear() -> None:
    with lock:
        for cache in _caches:
            cache.clear()
