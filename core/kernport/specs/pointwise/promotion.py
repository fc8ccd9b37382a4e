"""PyTorch's type promotion, and the casts that lead an operand to the formula."""

from collections.abc import Sequence
from functools import reduce

import torch

from kernport.records import dtype_name
from kernport.specs.pointwise.staging import Argument


def common_dtype(operands: Sequence[Argument]) -> torch.dtype:
    """An operand of a lower rank counts only if it is of a higher kind: bool, then integer, then float."""
    common = torch.bool
    for rank in sorted({operand.rank for operand in operands}, reverse=True):
        dtype = reduce(torch.promote_types, [x.dtype for x in operands if x.rank == rank and x.dtype])
        if _kind(dtype) > _kind(common):
            common = torch.promote_types(common, dtype)
    return common


def check_cast(result: torch.dtype, out: torch.dtype) -> None:
    if _kind(result) > _kind(out):
        raise RuntimeError(
            f"result type {dtype_name(result)} can't be cast to the desired output type {dtype_name(out)}"
        )


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def compute_dtype(common: torch.dtype) -> torch.dtype:
    """PyTorch's "opmath" type, in which every device computes."""
    if common.is_floating_point:
        return torch.float32
    return torch.int64 if common == torch.int64 else torch.int32


def casts_of(
    operand: Argument, common: torch.dtype, compute: torch.dtype, *, rounds_scalars: bool
) -> tuple[torch.dtype, ...]:
    """A number or a 0-d tensor keeps its float32 bits beside fp16 and bf16, as in ATen's arithmetic."""
    is_exact = operand.rank < 2 and common.is_floating_point and not rounds_scalars
    return (compute,) if is_exact or common == compute else (common, compute)
