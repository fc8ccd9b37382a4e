"""A settled call, and the function that repeats it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernport.errors import KernelError, summarize
from kernport.records import Config, Grid, Launch, Problem, Runner
from kernport.runtime.discovery import REFERENCE


@dataclass(frozen=True, kw_only=True)
class Refusal:
    backend: str
    kernel: str
    reason: str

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
    problem: Problem | None = None
    runner: Runner | None = None

    @property
    def kernel(self) -> str | None:
        return self.launch.kernel.name if self.launch else None


def kernel_error(
    backend: str,
    launch: Launch,
    config: Config | None,
    error: Exception,
    kind: type[KernelError] = KernelError,
) -> KernelError:
    kernel = launch.kernel
    settings = f" with {config}" if config else ""
    cause = str(error) if isinstance(error, KernelError) else summarize(error)
    return kind(f"{kernel.op}: kernel {kernel.name} of backend {backend} failed{settings}: {cause}")


def kernel_call(plan: Plan, device: torch.device, *, poison: bool) -> Callable[..., Any]:
    """The warm path: allocate the outputs and launch. `poison` makes an unwritten element show as NaN."""
    launch, problem, runner = plan.launch, plan.problem, plan.runner
    assert launch is not None
    assert problem is not None
    assert runner is not None
    allocate = _poisoned if poison else torch.empty_strided
    layouts = [(output.shape, output.strides, output.dtype) for output in problem.outputs]
    copies_inputs, single = problem.copies_inputs, len(layouts) == 1

    def call(*tensors: Any) -> Any:
        if copies_inputs:
            tensors = tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)
        outputs = []
        for shape, strides, dtype in layouts:
            outputs.append(allocate(shape, strides, dtype=dtype, device=device))
        try:
            runner(*tensors, *outputs)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise kernel_error(plan.backend, launch, plan.config, error) from error
        return outputs[0] if single else tuple(outputs)

    return call


def _poisoned(*layout: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_strided(*layout, dtype=dtype, device=device)
    return tensor.fill_(torch.nan) if dtype.is_floating_point else tensor
