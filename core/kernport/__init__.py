"""Fast Triton kernels under PyTorch ops, with each hardware vendor in a plugin of its own."""

from kernport import ops
from kernport.errors import (
    BrokenBackendError,
    KernelError,
    KernportError,
    LaunchLimitError,
    NoKernelError,
    PluginWarning,
    UnknownNameError,
)
from kernport.explanation import Explanation, explain
from kernport.hookspecs import hookimpl
from kernport.records import (
    API_VERSION,
    Backend,
    Backward,
    Benchmark,
    Bind,
    Config,
    DeviceProfile,
    ErrorSample,
    Footprint,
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
)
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
from kernport.runtime.plan import Plan
from kernport.runtime.plumbing import Runtime
from kernport.runtime.scope import configure, simulate, strict
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

__version__ = "0.1.0"

__all__ = [
    "API_VERSION",
    "Backend",
    "BackendInfo",
    "Backward",
    "Benchmark",
    "Bind",
    "BrokenBackendError",
    "Config",
    "DeviceProfile",
    "ErrorSample",
    "Explanation",
    "Footprint",
    "Kernel",
    "KernelError",
    "KernelInfo",
    "KernportError",
    "Launch",
    "LaunchLimitError",
    "NoKernelError",
    "OpInfo",
    "OpSpec",
    "Plan",
    "PluginWarning",
    "Problem",
    "Runner",
    "Runtime",
    "Sample",
    "Schedule",
    "Stage",
    "TensorInfo",
    "Tolerance",
    "UnknownNameError",
    "ceil_div",
    "clamp_to_power_of_two",
    "configure",
    "explain",
    "get_op",
    "hookimpl",
    "list_backends",
    "list_ops",
    "next_power_of_two",
    "ops",
    "portable_kernels",
    "simulate",
    "strict",
    "use_backend",
]
