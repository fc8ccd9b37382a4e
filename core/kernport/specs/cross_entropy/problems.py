"""The options and outputs that cross_entropy and linear_cross_entropy have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import Options, TensorInfo, Tensors
from kernport.specs.common import as_constant, is_floating
from kernport.specs.cross_entropy.formulas import is_valid_softcap
from kernport.specs.validity import VALID, is_invalid
from kernport.symbolic.numbers import as_float

SETTINGS_SCHEMA = "str reduction, int ignore_index, float smoothing, float softcap, float z_loss"


class Settings(NamedTuple):
    """The options that every stage of both ops begins with. A `softcap` of 0 means no soft-capping."""

    reduction: str
    ignore_index: int
    smoothing: float
    softcap: float
    z_loss: float


def split_settings(options: Options) -> tuple[Settings, list[Any]]:
    """A stage's options as the `Settings`, and the stage's own options that follow them."""
    reduction, ignore_index, smoothing, softcap, z_loss, *others = options
    return Settings(reduction, ignore_index, smoothing, softcap, z_loss), others


def settings_of(
    target: Any,
    weight: Any,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Options | str:
    """The `Settings` as a plain tuple, or the reason why no kernel supports these arguments."""
    smoothing, z_loss = as_constant("label_smoothing", smoothing), as_constant("z_loss", z_loss)
    softcap = softcap if softcap is None else as_constant("softcap", softcap)
    if not isinstance(target, Tensor) or target.dtype not in (torch.int64, torch.uint8):
        return "the target holds no class indices"
    if weight is not None and (not is_floating(weight) or wants_gradient(weight)):
        return "the class weights are no floating-point constants"
    if reduction not in ("none", "mean", "sum") or not 0 <= smoothing <= 1 or not is_valid_softcap(softcap):
        return "reduction, label_smoothing or softcap is out of range"
    if not isinstance(ignore_index, int):
        return "ignore_index is no int"
    return reduction, ignore_index, float(smoothing), float(softcap or 0), float(z_loss)


def scalars_of(settings: Settings) -> dict[str, Any]:
    return {
        "REDUCTION": settings.reduction,
        "ignore_index": settings.ignore_index,
        "smoothing": as_float(settings.smoothing),
        "softcap": as_float(settings.softcap),
        "z_loss": as_float(settings.z_loss),
    }


def backward_scalars(settings: Settings, shard: Sequence[int], width: int) -> dict[str, Any]:
    """`shard` is (first class, vocabulary size), or empty if the call has the whole vocabulary."""
    first_class, n_classes = shard or (0, width)
    return scalars_of(settings) | {"first_class": first_class, "n_classes": n_classes}


def forward_outputs(target: Tensor, reduction: str, dtype: torch.dtype, keeps: bool) -> dict[str, Any]:
    return {
        "loss": TensorInfo.dense(target.shape if reduction == "none" else (), dtype),
        "stats": TensorInfo.dense([target.numel(), 4], torch.float32) if keeps else None,
        "totals": TensorInfo.dense([2], torch.float32),
        "valid": VALID,
    }


def target_check(
    input_names: Iterable[str], n_classes: int, ignore_index: int, valid_position: int = 3
) -> Callable[[Tensors, Tensors], None]:
    """A forward's `verify`. Like PyTorch, it raises on the CPU and asserts asynchronously on a device."""
    target_position = list(input_names).index("target")

    def verify(inputs: Tensors, outputs: Tensors) -> None:
        if is_invalid(outputs[valid_position], "cross entropy: a target is out of bounds"):
            target = inputs[target_position]
            out_of_range = target[((target < 0) | (target >= n_classes)) & (target != ignore_index)]
            raise IndexError(f"Target {int(out_of_range[0])} is out of bounds.")

    return verify
