"""A stand-in for Ascend's stack: `torch.npu`, the driver's report, and its compiler's errors."""

import sys
from types import ModuleType, SimpleNamespace

import triton
from host_memory import register

PROPERTIES = {"name": "Ascend910B3", "vector_core_num": 4, "L2_cache_size": 2**20}
FAULT = None


class MLIRCompilationError(triton.TritonError):
    pass


def compile(scalars, options):
    assert options.keys() == {"multibuffer"}
    if FAULT:
        raise MLIRCompilationError(FAULT)
    if scalars["BLOCK_ROWS"] * scalars["BLOCK_N"] > 2048:
        raise MLIRCompilationError("error: ub overflow, requires 2097152 bits while 1572864 bits available!")


register("npu", lambda index: SimpleNamespace(**PROPERTIES), compile)
for name in "triton.backends.ascend", "triton.backends.ascend.driver":
    sys.modules[name] = ModuleType(name)
utils = SimpleNamespace(get_device_properties=lambda index: {"num_vectorcore": 56})
triton.runtime.driver.set_active(SimpleNamespace(utils=utils))
