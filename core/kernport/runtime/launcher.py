"""Compiles a binding for a real device. Its direct launches use Triton's private path."""

from __future__ import annotations

from typing import Any

import torch

from kernport.records import Runner
from kernport.runtime import plan_cache
from kernport.runtime.binding import Binding
from kernport.runtime.plumbing import Runtime
from kernport.runtime.unrolling import listed, numbered, unrolled

# The releases whose `CompiledKernel.run` is known to take the arguments of `Runtime.launcher`.
DIRECT_LAUNCH_TRITONS = {(3, minor) for minor in range(3, 10)}


def load_on_device(runtime: Runtime, index: int, binding: Binding) -> Runner:
    """Compile and load now, so that a config which does not fit is known before anything runs."""
    direct = runtime.direct_launch and triton_release() in DIRECT_LAUNCH_TRITONS
    with plan_cache.lock, runtime.device_guard(index):
        # A vendor's JIT may ask more of a tensor than a stand-in knows, such as its device.
        tensors = binding.stand_ins() if direct else _tiny_tensors(binding, runtime, index)
        binary = binding.function.warmup(*tensors, grid=binding.grid, **binding.scalars, **binding.options)
        if binary is not None:  # None under TRITON_INTERPRET
            binary[binding.grid]  # loads it
    if direct and binary is not None:
        return _direct(runtime, index, binding, binary)
    return _public(runtime, index, binding)


def triton_release() -> tuple[int, ...]:
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])


def _tiny_tensors(binding: Binding, runtime: Runtime, index: int) -> list[Any]:
    device = torch.device(runtime.profile.device_type, index)
    return [
        info and torch.empty(2, dtype=info.dtype, device=device)[0 if info.aligned else 1 :]
        for info in binding.tensors
    ]


def _direct(runtime: Runtime, index: int, binding: Binding, binary: Any) -> Runner:
    run, handles = runtime.launcher(binary)
    names = numbered("tensor", len(binding.tensors))
    addresses = [
        f"{name}.data_ptr()" if info else "None" for name, info in zip(names, binding.tensors, strict=True)
    ]
    sizes, before, after = (
        dict(zip(numbered(prefix, len(values)), values, strict=True))
        for prefix, values in (
            ("size", binding.grid),
            ("handle", handles),
            ("scalar", binding.scalars.values()),
        )
    )
    return unrolled(
        f"""
        def unrolled({listed(names)}):
            if current_device() == index:
                run({listed([*sizes, "current_stream(index)", *before, *addresses, *after])})
            else:
                with device_guard(index):
                    unrolled({listed(names)})
        """,
        run=run,
        index=index,
        current_device=runtime.current_device,
        current_stream=runtime.current_stream,
        device_guard=runtime.device_guard,
        **sizes,
        **before,
        **after,
    )


def _public(runtime: Runtime, index: int, binding: Binding) -> Runner:
    run = binding.function[binding.grid]

    def launch(*tensors: Any) -> None:
        with runtime.device_guard(index):
            run(*tensors, **binding.scalars, **binding.options)

    return launch
