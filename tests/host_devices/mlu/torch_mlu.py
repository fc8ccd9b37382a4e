"""A stand-in for Cambricon's stack: `torch.mlu`, the driver's report, and its JIT's checks."""

import os
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from host_memory import register
from triton.runtime.errors import OutOfResources

ISA = int(os.environ.get("HOST_MLU_ISA", 592))
OPTIONS = {"num_warps", "num_stages", "bottleneck", "enable_soft_i64", "enable_fp_fusion"}
MAX_TILE = int(os.environ.get("HOST_MLU_MAX_TILE", 2**30))


class BangUtils:
    constructions = 0

    def __init__(self):
        BangUtils.constructions += 1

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


def compile(scalars, options):
    assert options.keys() <= OPTIONS
    assert options["num_warps"] in (1, 4)
    if (elements := scalars.get("BLOCK_ROWS", 1) * scalars.get("BLOCK_N", 1)) > MAX_TILE:
        raise OutOfResources(elements, MAX_TILE, "NRAM")


@contextmanager
def cnnl_flags(allow_tf32=True):
    before, torch.backends.cnnl.allow_tf32 = torch.backends.cnnl.allow_tf32, allow_tf32
    yield
    torch.backends.cnnl.allow_tf32 = before


torch.backends.cnnl = SimpleNamespace(allow_tf32=True, flags=cnnl_flags)
torch.backends.mlu = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
register("mlu", lambda index: SimpleNamespace(name=f"Host MLU{ISA}", major=ISA // 100), compile)
sys.modules["triton.backends.mlu"] = ModuleType("triton.backends.mlu")
sys.modules["triton.backends.mlu.driver"] = sys.modules[__name__]
