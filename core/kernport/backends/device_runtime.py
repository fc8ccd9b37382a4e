"""The `Runtime` that answers for a device's torch, for questions that come before a plan."""

import torch

from kernport.backends import caches
from kernport.backends.ownership import find_ownership
from kernport.backends.runtime import Runtime
from kernport.backends.scope import Scope


def runtime_of(device: torch.device, simulated: str | None = None) -> Runtime | None:
    """None where no backend owns the device. A preferred backend changes the kernels, not the torch."""
    question = runtime_of, device, simulated
    if (answer := caches.answers.get(question)) is None:
        with caches.lock:
            ownership = find_ownership(device, Scope(simulate=simulated))
            answer = (ownership.runtime() if ownership else None,)
            if ownership and ownership.owner.fault:  # set aside just now, so another may own the device
                return runtime_of(device, simulated)
            caches.keep(caches.answers, question, answer)
    runtime: Runtime | None = answer[0]
    return runtime


def has_operator_library(device: torch.device) -> bool:
    """False only where the device's backend says so."""
    runtime = None if device.type in ("cpu", "meta") else runtime_of(device)
    return runtime is None or runtime.has_operator_library
