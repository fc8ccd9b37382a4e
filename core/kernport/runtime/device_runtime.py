"""The `Runtime` that answers for a device's torch, for questions that come before a plan."""

import torch

from kernport.runtime import plan_cache
from kernport.runtime.ownership import find_ownership
from kernport.runtime.plumbing import Runtime
from kernport.runtime.scope import Scope


def runtime_of(device: torch.device, simulated: str | None = None) -> Runtime | None:
    """None where no backend owns the device. A preferred backend changes the kernels, not the torch."""
    question = runtime_of, device, simulated
    if (answer := plan_cache.answers.get(question)) is None:
        with plan_cache.lock:
            ownership = find_ownership(device, Scope(simulate=simulated))
            answer = (ownership.runtime() if ownership else None,)
            if ownership and ownership.owner.fault:  # set aside just now, so another may own the device
                return runtime_of(device, simulated)
            plan_cache.keep(plan_cache.answers, question, answer)
    runtime: Runtime | None = answer[0]
    return runtime
