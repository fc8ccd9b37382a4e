"""Cambricon's Triton, as a launch sees it: the driver's report, the JIT's checks, then the interpreter."""

import os
import sys
from types import ModuleType

import torch
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from kernport import TensorInfo
from kernport.runtime.binding import Binding
from kernport.runtime.interpreter import load_in_interpreter
from torch_mlu.device import ISA, on_host

OPTIONS = {"num_warps", "num_stages", "bottleneck", "enable_soft_i64"}
MAX_TILE = int(os.environ.get("HOST_MLU_MAX_TILE", 2**30))
launches = []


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


class Compiled:
    def __getitem__(self, grid):
        return None


def run(function, *tensors, grid, warmup, **keywords):
    scalars = {name: keywords.pop(name) for name in function.arg_names[len(tensors) :]}
    assert torch.mlu.guards
    assert {tensor.device.type for tensor in tensors if tensor is not None} == {"mlu"}
    assert keywords.keys() <= OPTIONS
    assert keywords["num_warps"] in (1, 4)
    if (elements := scalars.get("BLOCK_ROWS", 1) * scalars.get("BLOCK_N", 1)) > MAX_TILE:
        raise OutOfResources(elements, MAX_TILE, "NRAM")
    if not warmup:
        launches.append({"function": function.__name__, "grid": grid, **scalars, **keywords})
        tensors = list(map(on_host, tensors))
        infos = [None if tensor is None else TensorInfo.of(tensor) for tensor in tensors]
        load_in_interpreter(
            Binding(function=function, grid=grid, tensors=infos, scalars=scalars, options={})
        )(*tensors)
    return Compiled()


JITFunction.run = run
sys.modules["triton.backends.mlu"] = ModuleType("triton.backends.mlu")
sys.modules["triton.backends.mlu.driver"] = sys.modules[__name__]
