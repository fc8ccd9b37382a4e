"""Runs simulated cases in several processes, because the interpreter keeps only one core busy."""

import multiprocessing
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from kernport.errors import PluginWarning
from kernport.integrations.aten import enable
from kernport.testing.bare import bare_device
from kernport.testing.conformance import Case, Outcome, cases, run_case
from kernport.testing.targets import Target
from kernport.testing.transfers import HOST, served

# A process takes some seconds and half a gigabyte to import torch.
_CASES_WORTH_A_PROCESS = 100
_MOST_PROCESSES = 8


def run_cases(listed: Sequence[Case], jobs: int | None = None) -> Iterator[Outcome]:
    """The outcomes of one target's cases, in order, up to the first that is fatal."""
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jobs = min(cores, _MOST_PROCESSES, len(listed) // _CASES_WORTH_A_PROCESS)
    in_parallel = jobs > 1 and all(case.target.simulated for case in listed)
    # `enable()` takes longer than most cases, so they share one.
    with served(listed[0].target.device if listed else HOST):
        for outcome in _in_processes(listed, jobs) if in_parallel else map(run_case, listed):
            yield outcome
            if outcome.is_fatal:
                return


def _in_processes(listed: Sequence[Case], jobs: int) -> Iterator[Outcome]:
    place = str(listed[0].target.simulated), listed[0].target.device.type
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, place)
    try:
        # A sample holds lambdas, which cannot be sent, so the worker finds the case again by its name.
        pending = [pool.submit(_run_named, c.target, c.op, c.dtype, c.sample.name) for c in listed]
        for case, future in zip(listed, pending, strict=True):
            yield Outcome(case=case, **future.result())
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(simulated: str, device_type: str) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", PluginWarning)  # the parent has given it, or gets it as an outcome
    if device_type != HOST.type:
        bare_device(simulated, device_type=device_type)
        enable()


def _run_named(target: Target, op: str, dtype: torch.dtype, name: str) -> dict[str, Any]:
    outcome = run_case(cases(target, op, dtype, name)[0])
    return {field: value for field, value in vars(outcome).items() if field != "case"}
