"""The function that repeats a settled call: it allocates the outputs, and launches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernport.launch.allocation import DeviceAllocator, counted_allocator
from kernport.launch.codegen import listed, numbered, unrolled
from kernport.planning.plan import MEMORY_ERRORS, Plan, kernel_error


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
    given = [names[name] for name in launch.tensors]
    return unrolled(
        f"""
        def unrolled({listed(inputs)}):
            {"; ".join(steps)}
            try:
                {f"{outputs[0]} = " if problem.counted else ""}runner({listed(given)})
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
        memory_errors=MEMORY_ERRORS,
        explained=partial(kernel_error, plan.backend, launch.kernel, plan.config),
        **allocators,
    )


def _reuse(tensor: torch.Tensor) -> torch.Tensor:
    # Whatever else saved this tensor for its backward then raises, rather than use the new values.
    torch.autograd.graph.increment_version(tensor)
    return tensor.detach()
