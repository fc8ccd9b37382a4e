"""Runs jobs in processes of their own, which compile together and are timed alone."""

import fcntl
import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Turns:
    lock_file: str

    def together(self) -> AbstractContextManager[None]:
        return self._locked(fcntl.LOCK_SH)

    def alone(self) -> AbstractContextManager[None]:
        return self._locked(fcntl.LOCK_EX)

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        with open(self.lock_file) as file:
            fcntl.flock(file, kind)
            try:
                yield
            finally:  # whoever is next needs the memory
                gc.collect()
                torch.cuda.empty_cache()


def run_all(
    work: Callable[[Job, Turns], Result], jobs: Sequence[Job], at_once: int
) -> list[Result | Exception]:
    """A job that fails gives its error, and stops no other."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])

    def in_own_process(job: Job) -> Result | Exception:
        try:
            with ProcessPoolExecutor(1, context) as process:
                return process.submit(work, job, Turns(lock.name)).result()
        except Exception as error:
            return error

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(in_own_process, jobs))


def seconds(work: Callable[[], Any], times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start
