"""What the ops on lists of tensors share."""

import math
from typing import Any

import torch
from torch import Tensor

from kernport.records import TensorInfo
from kernport.specs.common import another_like

SCALAR = TensorInfo.dense((), torch.float32)


def flat(tensor: Tensor, *, is_copied: bool = False) -> TensorInfo:
    """A dense tensor, or a dense copy of one, in the order of its memory."""
    aligned = is_copied or TensorInfo.of(tensor).aligned
    return TensorInfo(shape=(math.prod(tensor.shape),), strides=(1,), dtype=tensor.dtype, aligned=aligned)


def small(op: str, name: str, tensor: Tensor | None, length: int = 1) -> TensorInfo | None:
    """A few numbers on the device. Their alignment gets no binary of its own."""
    if tensor is None:
        return None
    if tensor.numel() != length or not tensor.is_contiguous():
        raise RuntimeError(
            f"{op} expects {name} to be contiguous with {length} element{'s' * (length > 1)}, "
            f"but got the shape {list(tensor.shape)} and the strides {list(tensor.stride())}"
        )
    return TensorInfo(shape=(length,), strides=(1,), dtype=tensor.dtype, aligned=False)


def are_lists(*values: Any) -> bool:
    return all(isinstance(value, (list, tuple)) for value in values)


def layer_like(tensor: Tensor) -> list[Tensor]:
    """For examples: two matrices and a bias, of random values."""
    matrix = tensor.detach()
    return [another_like(matrix), another_like(matrix, matrix.shape[-1]), another_like(matrix)]
