"""A stand-in for Cambricon's stack: `torch.mlu`, the driver's report, and its JIT's checks."""

import os
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from triton.runtime.errors import OutOfResources

from kernport.testing.host_device import register

ISA = int(os.environ.get("HOST_MLU_ISA", 592))
OPTIONS = {"num_warps", "num_stages", "bottleneck", "enable_soft_i64", "enable_fp_fusion"}
OPTIONS |= {"restrict_ptr", "is_linear", "force_use_shared_memory"}
MAX_TILE = int(os.environ.get("HOST_MLU_MAX_TILE", 2**30))
paged = set()
"""The addresses of the memory that is not linear."""
binaries = {}
"""What each was compiled to assume."""


class BangUtils:
    constructions = 0

    def __init__(self):
        BangUtils.constructions += 1

    @staticmethod
    def is_linear_pointer(address, index):
        assert index == 0
        return address not in paged

    def get_device_properties(self, index):
        assert torch.mlu.guards
        grid = {f"max_block_task_dim_{axis}": 65535 for axis in "xyz"}
        return {
            "cluster_num": 2,
            "core_num_per_cluster": 4,
            "max_nram_size": 131072,
            "isa_version": ISA,
            **grid,
        }


def jit(function, grid, arguments, options):
    """As Cambricon's, it keys a binary on the options, but compiles it for facts of the first call."""
    assert options.keys() <= OPTIONS
    assert options["num_warps"] in (1, 4)
    if (elements := arguments.get("BLOCK_ROWS", 1) * arguments.get("BLOCK_N", 1)) > MAX_TILE:
        raise OutOfResources(elements, MAX_TILE, "NRAM")
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    facts = {
        "restrict": len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors),
        "linear": paged.isdisjoint(tensor.data_ptr() for tensor in tensors),
        "whole clusters": grid[0] % 4 == 0,
    }
    assumed = {
        "restrict": options.get("restrict_ptr", facts["restrict"]),
        "linear": facts["linear"],  # whatever the option says
        "whole clusters": facts["whole clusters"] and options.get("force_use_shared_memory"),
    }
    types = tuple(getattr(value, "dtype", value is None) for value in arguments.values())
    binary = binaries.setdefault((function, types, str(options)), {fact for fact in assumed if assumed[fact]})
    broken = [fact for fact in binary if not facts[fact]]
    assert not broken, f"{function.__name__} was compiled to assume {broken}"


@contextmanager
def cnnl_flags(allow_tf32=True):
    before, torch.backends.cnnl.allow_tf32 = torch.backends.cnnl.allow_tf32, allow_tf32
    yield
    torch.backends.cnnl.allow_tf32 = before


torch.backends.cnnl = SimpleNamespace(allow_tf32=True, flags=cnnl_flags)
torch.backends.mlu = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
register("mlu", lambda index: SimpleNamespace(name=f"Host MLU{ISA}", major=ISA // 100), jit)
sys.modules["triton.backends.mlu"] = ModuleType("triton.backends.mlu")
sys.modules["triton.backends.mlu.driver"] = sys.modules[__name__]
