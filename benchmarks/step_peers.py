"""Each way to compute a workload's loss, at its best settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

import kernport
from kernport.bench.peers import restart_liger_expert_search
from workloads import IGNORED, Workload

Prepared = tuple[Any, Callable[[dict[str, Tensor]], Tensor]]
"""The model, and the function from a batch to its loss."""


def _eager(workload: Workload, device: str, **keywords: Any) -> Prepared:
    model = workload.model(device)
    return model, lambda inputs: model(**inputs, **keywords).loss


def _patched(workload: Workload, device: str) -> Prepared:
    model, loss_of = _eager(workload, device)
    kernport.patch(model)
    return model, loss_of


def _enabled(workload: Workload, device: str) -> Prepared:
    kernport.enable()
    return _eager(workload, device)


def without_library() -> AbstractContextManager[None]:
    """From now on, the GPU is served as a new chip is: every op runs on Kernport's kernels."""
    from kernport_cuda.runtime import CudaRuntime

    CudaRuntime.has_operator_library = False
    return kernport.enable()


def _bare(workload: Workload, device: str) -> Prepared:
    kernport.disable()  # the same weights as the others'
    prepared = _eager(workload, device)
    without_library()
    return prepared


def _flag_gems(workload: Workload, device: str) -> Prepared:
    prepared = _eager(workload, device)
    _enable_flag_gems()
    return prepared


@cache
def _enable_flag_gems() -> None:
    """Its matmul searches some 200 configs a layout. A step's are all large, so it skips small tiles."""
    flag_gems = fixed_flag_gems()
    if kernel := flag_gems.mm.__globals__.get("mm_kernel_general_host_tma"):
        kernel.fn.configs = [
            each for each in kernel.fn.configs if min(each.kwargs["BLOCK_M"], each.kwargs["BLOCK_N"]) >= 128
        ]
    flag_gems.enable()


@cache
def fixed_flag_gems() -> Any:
    """On Hopper, 5.0.2's `mul` takes any two tensors of one rank as flat arrays of one length, and so reads
    out of bounds in RoPE. Tensors that differ get its general kernel."""
    import flag_gems

    names = flag_gems.mul.__globals__
    flat, general = names.get("mul_all_real_func"), names["mul_func"]

    def multiply(x: Tensor, y: Tensor) -> Any:
        are_alike = (x.shape, x.dtype) == (y.shape, y.dtype) and x.is_contiguous() and y.is_contiguous()
        return (flat if are_alike else general)(x, y)

    names["mul_all_real_func"] = multiply
    return flag_gems


def _liger(workload: Workload, device: str, **keywords: Any) -> Prepared:
    """It changes transformers for the whole process."""
    import liger_kernel.transformers

    getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{workload.model_type}")()
    restart_liger_expert_search()
    return _eager(workload, device, **keywords)


def _head_and_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, ignore_index=IGNORED)


def _compile_blocks(model: Any, workload: Workload) -> None:
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=workload.varying)


def _patched_and_compiled(workload: Workload, device: str) -> Prepared:
    model, loss_of = _patched(workload, device)
    _compile_blocks(model, workload)
    return model, loss_of


def _compiled(workload: Workload, device: str) -> Prepared:
    """By blocks. Compiled whole, a model hands its attention a mask in place of the causal flag."""
    model = workload.model(device, **{"attn_implementation": "flex_attention"} if workload.packed else {})
    causal = model.get_base_model() if workload.lora else model
    _compile_blocks(model, workload)
    head_and_loss = torch.compile(_head_and_loss, dynamic=workload.varying)

    def loss_of(inputs: dict[str, Tensor]) -> Tensor:
        targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED).flatten()
        # Found ahead of the forward, so that the wait for the device costs nothing.
        counted = (targets != IGNORED).nonzero().flatten() if workload.packed else slice(None)
        named = {name: tensor for name, tensor in inputs.items() if name != "labels"}
        hidden = causal.model(**named).last_hidden_state.flatten(0, 1)
        return head_and_loss(hidden[counted], causal.lm_head.weight, targets[counted])

    return model, loss_of


OURS, PLAIN, BARE = "kernport", "eager", "bare"
PEERS: dict[str, Callable[[Workload, str], Prepared]] = {
    PLAIN: _eager,
    "liger": _liger,
    "liger-tuned": partial(_liger, chunk_mem_const=16),
    "compiled": _compiled,
    OURS: _patched,
    "kernport-compiled": _patched_and_compiled,
    "enable": _enabled,
    BARE: _bare,
    "flaggems": _flag_gems,
}
RIVALS = PLAIN, "liger", "liger-tuned", "compiled"
