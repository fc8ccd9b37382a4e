"""Compiles a call's kernels for a known device that is not here. It uses Triton's private specializer."""

from collections.abc import Mapping
from typing import Any

import torch

from kernport.errors import KernelError
from kernport.explanation import Explanation, explain_on
from kernport.records import Runner
from kernport.runtime import plan_cache
from kernport.runtime.binding import Binding
from kernport.runtime.ownership import find_ownership
from kernport.runtime.scope import current_scope, simulate


def compile_for(device: str, op: str, *args: Any) -> tuple[Explanation, list[tuple[Any, Mapping[str, int]]]]:
    """The plans that meta tensors get on `device`, and every binary of theirs with its resources."""
    cpu = torch.device("cpu")
    binaries = []
    with simulate(device):
        ownership = find_ownership(cpu, current_scope())
        assert ownership
        runtime = ownership.runtime()
        if (target := runtime.compile_target()) is None:
            raise KernelError(f"{ownership.owner.name} cannot compile without its device")

        def load(binding: Binding) -> Runner:
            binary = _compile(binding, target)
            binaries.append((binary, runtime.resources(binary)))
            return _refuse_to_run

        return explain_on(cpu, op, *args, load=load), binaries


def _compile(binding: Binding, target: Any) -> Any:
    """With the hints that the JIT would derive from the arguments, so that it makes the same code."""
    import triton
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    function, backend = binding.function, make_backend(target)
    keywords = {**binding.scalars, **binding.options}
    specialize = create_function_from_signature(function.signature, function.params, backend)
    options, signature, constants, hints = function._pack_args(
        backend, keywords, *specialize(*binding.stand_ins(), **keywords)
    )
    with plan_cache.lock:
        return triton.compile(ASTSource(function, signature, constants, hints), target, vars(options))


def _refuse_to_run(*tensors: Any) -> None:
    raise KernelError("a kernel that was compiled for an absent device cannot run")
