"""Tensors that share memory with one that a pointwise op writes."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._C import _is_alias_of  # type: ignore[attr-defined]

from kernport.records import TensorInfo
from kernport.specs.pointwise.layouts import is_dense

_OVERLAPS_INPUT = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
    "memory location. Please clone() the tensor before performing the operation."
)
_OVERLAPS_ITSELF = (
    "unsupported operation: more than one element of the written-to tensor refers to a single memory "
    "location. Please clone() the tensor before performing the operation."
)


def check_no_self_overlap(out: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise RuntimeError(_OVERLAPS_ITSELF)


def safe_to_read(value: Any, out: Tensor) -> Any:
    """What a kernel that writes `out` may read in the value's place. It raises where PyTorch does."""
    if value is out or not isinstance(value, Tensor) or not _is_alias_of(value, out):
        return value
    (start, end), (out_start, out_end) = _extent(value), _extent(out)
    if start >= out_end or out_start >= end or not (value.numel() and out.numel()):
        return value
    if (start, end, value.stride()) == (out_start, out_end, out.stride()):
        is_same = (value.shape, value.dtype, value.is_neg()) == (out.shape, out.dtype, out.is_neg())
        return out if is_same else value.clone()
    if is_dense(value) and is_dense(out):
        raise RuntimeError(_OVERLAPS_INPUT)
    # PyTorch does not check strided tensors, and on a GPU they would race.
    return value.clone()


def have_hazard(accesses: Iterable[tuple[Tensor, bool]]) -> bool:
    """Whether a tensor that is written, as its flag says, may overlap another."""
    reach = written = 0
    for start, end, is_written in sorted([(*_extent(tensor), flag) for tensor, flag in accesses]):
        if start < (reach if is_written else written):
            return True
        reach = max(reach, end)
        written = end if is_written else written
    return False


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    size = tensor.nbytes if tensor.is_contiguous() else TensorInfo.of(tensor).span * tensor.itemsize
    return start, start + size
