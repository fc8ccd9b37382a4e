"""Compiles kernels in other threads, before their plans ask for them.

A job only fills Triton's caches, and loads nothing. A plan compiles as ever, so it raises its own errors.
Jobs start under `caches.lock`, so whoever holds that and has called `finish` is alone with Triton.
"""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

_MAX_THREADS = 8
"""Beyond that, Triton's front end holds the GIL. Each rank of a job has as many."""

_jobs: dict[Hashable, Future[None]] = {}


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "kernport-compile")


def start(key: Hashable, job: Callable[[], None]) -> None:
    if key not in _jobs:
        _jobs[key] = _pool(os.getpid()).submit(job)


def wait_for(key: Hashable) -> None:
    """Until that is compiled, or else until all else is: on Python 3.11, overlapping parses can fail."""
    if (job := _jobs.get(key)) is None or job.exception():
        finish()


def finish() -> None:
    if _jobs:
        wait(list(_jobs.values()))
        _jobs.clear()


# A child would keep a compiler's pipes open, and its job would never end.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=finish)
