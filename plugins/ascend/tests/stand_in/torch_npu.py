"""A stand-in for Ascend's stack: `torch.npu`, its formats, the driver's report, and its compiler's errors."""

import sys
from types import ModuleType, SimpleNamespace

import triton

from kernport.testing.host_device import register, scramble

PROPERTIES = {"name": "Ascend910B3", "vector_core_num": 4, "L2_cache_size": 2**20}
FAULT = None
_formats = {}


class MLIRCompilationError(triton.TritonError):
    pass


def get_npu_format(tensor):
    assert tensor.device.type == "npu"
    return _formats.get(tensor.untyped_storage().data_ptr(), {4: 0, 5: 30}.get(tensor.dim(), 2))


def npu_format_cast(tensor, acl_format):
    cast = tensor.detach().clone()
    scramble(cast)
    _formats[cast.untyped_storage().data_ptr()] = acl_format
    return cast


def jit(function, grid, arguments, options):
    assert options.keys() == {"multibuffer"}
    if FAULT:
        raise MLIRCompilationError(FAULT)
    if arguments.get("BLOCK_ROWS", 1) * arguments.get("BLOCK_N", 1) > 2048:
        raise MLIRCompilationError("error: ub overflow, requires 2097152 bits while 1572864 bits available!")


register("npu", lambda index: SimpleNamespace(**PROPERTIES), jit)
for name in "triton.backends.ascend", "triton.backends.ascend.driver":
    sys.modules[name] = ModuleType(name)
utils = SimpleNamespace(get_device_properties=lambda index: {"num_vectorcore": 56})
triton.runtime.driver.set_active(SimpleNamespace(utils=utils))
