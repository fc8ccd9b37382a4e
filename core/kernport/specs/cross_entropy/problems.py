"""The options and outputs that cross_entropy and linear_cross_entropy both show their kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    Options,
    TensorInfo,
    Tensors,
)
from kernport.specs.common import (
    as_constant,
    is_floating,
    wants_gradient,
)
from kernport.specs.validity import VALID, is_invalid

SETTINGS_SCHEMA = "str reduction, int ignore_index, float smoothing, float softcap, float z_loss"
"""The options that every stage begins with. A `softcap` of 0 is none."""


def settings_of(
    target: Any,
    weight: Any,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Options | str:
    """The options of `SETTINGS_SCHEMA`, or why no kernel has these."""
    smoothing, z_loss = as_constant("label_smoothing", smoothing), as_constant("z_loss", z_loss)
    softcap = softcap if softcap is None else as_constant("softcap", softcap)
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.uint8):
        return "the target holds no class indices"
    if weight is not None and (not is_floating(weight) or wants_gradient(weight)):
        return "the class weights are no floating-point constants"
    if (
        reduction not in ("none", "mean", "sum")
        or not 0 <= smoothing <= 1
        or (softcap is not None and not softcap > 0)
    ):
        return "reduction, label_smoothing or softcap is out of range"
    if not isinstance(ignore_index, int):
        return "ignore_index is no int"
    return reduction, ignore_index, float(smoothing), float(softcap or 0), float(z_loss)


def scalars_of(
    reduction: str, ignore_index: int, smoothing: float, softcap: float, z_loss: float
) -> dict[str, Any]:
    return {
        "REDUCTION": reduction,
        "ignore_index": ignore_index,
        "smoothing": float(smoothing),
        "softcap": float(softcap),
        "z_loss": float(z_loss),
    }


def backward_scalars(settings: Sequence[Any], shard: Sequence[int], width: int) -> dict[str, Any]:
    """`shard` is the first class and the count of all, or empty where the call has them all."""
    first_class, n_classes = shard or (0, width)
    return scalars_of(*settings) | {"first_class": first_class, "n_classes": n_classes}


def forward_outputs(target: Tensor, reduction: str, dtype: torch.dtype, keeps: bool) -> dict[str, Any]:
    return {
        "loss": TensorInfo.dense(target.shape if reduction == "none" else (), dtype),
        "stats": TensorInfo.dense([target.numel(), 4], torch.float32) if keeps else None,
        "totals": TensorInfo.dense([2], torch.float32),
        "valid": VALID,
    }


def verify_targets(
    position: int, n_classes: int, ignore_index: int, inputs: Tensors, outputs: Tensors
) -> None:
    """Fails as PyTorch does: at once on the CPU, and without waiting on a device that can assert."""
    target, valid = inputs[position], outputs[3]
    if is_invalid(valid, "cross entropy: a target is out of bounds"):
        stray = target[((target < 0) | (target >= n_classes)) & (target != ignore_index)]
        raise IndexError(f"Target {int(stray[0])} is out of bounds.")
