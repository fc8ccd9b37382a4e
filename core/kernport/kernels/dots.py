"""`tl.dot` with PyTorch's rules for float32. Triton's own default would round such operands unasked."""

import torch
import triton
import triton.language as tl

from kernport.records import Launch


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """`sums + a @ b`, where `sums` is float32 or None."""
    if sums is None:  # Triton 3.2 cannot pass that on
        sums = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    if TF32:
        return tl.dot(nearest_tf32(a), nearest_tf32(b), sums, input_precision="tf32")
    else:
        return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def nearest_tf32(values: tl.tensor) -> tl.tensor:
    """Matrix units drop the last 13 bits, which would bias every product towards zero."""
    rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(values) < 3.4e38, rounded, values)


def rounds_to_tf32(launch: Launch) -> bool:
    """For `dot`'s `TF32`, from the problem's scalar `allows_tf32`."""
    allowed = launch.scalars["allows_tf32"] and launch.profile.has_tf32
    return bool(allowed and launch.dtypes[0] == torch.float32)
