"""Fast Triton kernels under PyTorch ops, with each hardware vendor in a plugin of its own."""

import importlib
from typing import TYPE_CHECKING

import torch

if torch.__version__ < "2.7.0.dev0":  # vendors often ship a pre-release
    raise ImportError(f"Kernport needs torch 2.7 or newer, and this is {torch.__version__}")

from kernport import ops, tuning
from kernport.errors import (
    BrokenBackendError,
    KernelError,
    KernportError,
    LaunchLimitError,
    NameClashError,
    NoKernelError,
    PluginWarning,
    TableError,
    UnknownNameError,
)
from kernport.hookspecs import hookimpl
from kernport.integrations.aten import disable, enable
from kernport.records import (
    API_VERSION,
    AtenOp,
    Axis,
    Backend,
    Backward,
    Benchmark,
    Bind,
    Config,
    Descriptor,
    DeviceProfile,
    ErrorSample,
    Footprint,
    Formula,
    Grid,
    Kernel,
    Launch,
    OpSpec,
    Problem,
    Runner,
    Sample,
    Schedule,
    Stage,
    TensorInfo,
    Tolerance,
    Walk,
    kernel_family,
)
from kernport.runtime.plan import Plan, Refusal
from kernport.runtime.plumbing import Runtime
from kernport.runtime.scope import autotune, configure, simulate, strict
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

if TYPE_CHECKING:
    from kernport import nn
    from kernport.decorator import PortableKernel, portable
    from kernport.explanation import Explanation, explain
    from kernport.integrations.transformers import PatchEntry, PatchReport, patch, unpatch
    from kernport.registry import (
        BackendInfo,
        KernelInfo,
        OpInfo,
        get_op,
        list_backends,
        list_ops,
        portable_kernels,
        use_backend,
    )
else:
    _LOADED_ON_USE = {
        "kernport.decorator": ("PortableKernel", "portable"),
        "kernport.explanation": ("Explanation", "explain"),
        "kernport.integrations.transformers": ("PatchEntry", "PatchReport", "patch", "unpatch"),
        "kernport.registry": (
            "BackendInfo", "KernelInfo", "OpInfo", "get_op", "list_backends",
            "list_ops", "portable_kernels", "use_backend",
        ),
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        """What a call to an op does not need is loaded on first use, to keep the import quick."""
        if name == "nn":
            return importlib.import_module("kernport.nn")
        for module, names in _LOADED_ON_USE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "API_VERSION",
    "AtenOp",
    "Axis",
    "Backend",
    "BackendInfo",
    "Backward",
    "Benchmark",
    "Bind",
    "BrokenBackendError",
    "Config",
    "Descriptor",
    "DeviceProfile",
    "ErrorSample",
    "Explanation",
    "Footprint",
    "Formula",
    "Grid",
    "Kernel",
    "KernelError",
    "KernelInfo",
    "KernportError",
    "Launch",
    "LaunchLimitError",
    "NameClashError",
    "NoKernelError",
    "OpInfo",
    "OpSpec",
    "PatchEntry",
    "PatchReport",
    "Plan",
    "PluginWarning",
    "PortableKernel",
    "Problem",
    "Refusal",
    "Runner",
    "Runtime",
    "Sample",
    "Schedule",
    "Stage",
    "TableError",
    "TensorInfo",
    "Tolerance",
    "UnknownNameError",
    "Walk",
    "autotune",
    "ceil_div",
    "clamp_to_power_of_two",
    "configure",
    "disable",
    "enable",
    "explain",
    "get_op",
    "hookimpl",
    "kernel_family",
    "list_backends",
    "list_ops",
    "next_power_of_two",
    "nn",
    "ops",
    "patch",
    "portable",
    "portable_kernels",
    "simulate",
    "strict",
    "tuning",
    "unpatch",
    "use_backend",
]
