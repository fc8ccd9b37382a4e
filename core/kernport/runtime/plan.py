"""A settled call, and the function that repeats it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernport.errors import KernelError, summarize
from kernport.records import Config, Grid, Launch, Problem, Runner, TensorInfo
from kernport.runtime.discovery import REFERENCE
from kernport.runtime.plumbing import Runtime
from kernport.runtime.unrolling import listed, numbered, unrolled
from kernport.tuning.autotuner import Tuning

DeviceAllocator = Callable[[TensorInfo, torch.device], Callable[[], torch.Tensor]]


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


def kernel_call(plan: Plan, device: torch.device, allocator: DeviceAllocator | None) -> Callable[..., Any]:
    """The warm path: allocate the outputs, with the vendor's allocator unless one is given, and launch."""
    launch, problem, runner, runtime = plan.launch, plan.problem, plan.runner, plan.runtime
    assert launch
    assert problem
    assert runner
    assert runtime
    names = dict(zip(problem.tensors, numbered("tensor", len(problem.tensors)), strict=True))
    first_output = len(names) - len(problem.outputs)
    inputs, outputs = list(names.values())[:first_output], list(names.values())[first_output:]
    steps = [f"{names[name]} = {names[name]}.contiguous()" for name in problem.copied]
    allocators: dict[str, Callable[..., torch.Tensor]] = {}
    allocator = allocator or runtime.allocator
    for name, layout in zip(list(names)[first_output:], problem.outputs, strict=True):
        if name in problem.reused:
            steps.append(f"{names[name]} = reuse({names[problem.reused[name]]})")
        elif problem.counted:
            steps.append(f"{names[name]} = allocate_counted")
            allocators["allocate_counted"] = counted_allocator(problem.counted, device, allocator)
        elif layout:
            steps.append(f"{names[name]} = allocate_{names[name]}()")
            allocators[f"allocate_{names[name]}"] = allocator(layout, device)
        else:
            steps.append(f"{names[name]} = None")
    return unrolled(
        f"""
        def unrolled({listed(inputs)}):
            {"; ".join(steps)}
            try:
                {f"{outputs[0]} = " if problem.counted else ""}runner({listed(names.values())})
            except memory_errors:
                raise
            except Exception as error:
                raise explained(error) from error
            if verify:
                verify(({listed(inputs)}), ({listed(outputs)}))
            return {", ".join(outputs)}
        """,
        runner=runner,
        reuse=_reuse,
        verify=problem.verify,
        memory_errors=(torch.OutOfMemoryError, MemoryError),
        explained=partial(kernel_error, plan.backend, launch, plan.config),
        **allocators,
    )


def counted_allocator(
    layout_for: Callable[[int], TensorInfo], device: torch.device, allocator: DeviceAllocator
) -> Callable[[int], torch.Tensor]:
    return lambda count: allocator(layout_for(count), device)()


def _reuse(tensor: torch.Tensor) -> torch.Tensor:
    # Whatever else saved this tensor for its backward then raises, rather than use the new values.
    torch.autograd.graph.increment_version(tensor)
    return tensor.detach()


def poisoning_allocator(layout: TensorInfo, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes an unwritten element show as NaN, or as an integer that is seldom right."""
    poison = torch.nan if layout.dtype.is_floating_point or layout.dtype.is_complex else 113
    return lambda: layout.empty(device).fill_(poison)
