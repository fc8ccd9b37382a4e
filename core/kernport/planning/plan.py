"""A settled call, and the error for one that fails."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kernport.backends.discovery import REFERENCE
from kernport.backends.runtime import Runtime
from kernport.errors import KernelError, summarize
from kernport.records import Config, Grid, Kernel, Launch, Problem, Runner
from kernport.tuning.autotuner import Tuning


@dataclass(frozen=True, kw_only=True)
class Refusal:
    backend: str
    kernel: str
    reason: str
    config: Config | None = None
    """The one that did not fit, where the kernel accepted the call."""

    def __str__(self) -> str:
        return f"{self.backend}/{self.kernel}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Who runs one stage of one call, and how. Without a `launch` it is the reference, for `reason`."""

    op: str
    backward: bool
    backend: str = REFERENCE
    launch: Launch | None = None
    config: Config | None = None
    grids: tuple[Grid, ...] = ()
    """One for each Triton function that the kernel launches."""
    simulated: bool = False
    reason: str = ""
    refusals: tuple[Refusal, ...] = ()
    """The kernels and configs that were passed over."""
    # The fields from here on are not public.
    problem: Problem | None = None
    runner: Runner | None = None
    runtime: Runtime | None = None
    tuning: Tuning | None = None
    """The timings that chose the config, under `autotune()`."""
    provisional: bool = False
    """It stands in for a tuned plan during graph capture, and is not kept."""

    @property
    def kernel(self) -> str | None:
        return self.launch.kernel.name if self.launch else None


MEMORY_ERRORS = torch.OutOfMemoryError, MemoryError
"""No fault of a kernel's, so they reach the caller as they are."""


def kernel_error(
    backend: str,
    kernel: Kernel,
    config: Config | None,
    error: Exception,
    kind: type[KernelError] = KernelError,
) -> KernelError:
    settings = f" with {config}" if config else ""
    source = f" (from {config.source})" if config and config.source else ""
    cause = str(error) if isinstance(error, KernelError) else summarize(error)
    return kind(f"{kernel.op}: kernel {kernel.name} of backend {backend} failed{settings}: {cause}{source}")
