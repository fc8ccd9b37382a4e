"""`tl.dot` with PyTorch's rules for fp32. Triton's own default uses TF32 without being asked."""

import torch
import triton
import triton.language as tl

from kernport.records import Launch


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """`acc + a @ b`, where `acc` is fp32 or None."""
    if acc is None:  # Triton 3.2 cannot pass None on to `tl.dot`
        acc = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    if TF32:
        return tl.dot(nearest_tf32(a), nearest_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def nearest_tf32(values: tl.tensor) -> tl.tensor:
    """Rounds to nearest. Tensor cores truncate the last 13 bits, which biases every product towards zero."""
    rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(values) < 3.4e38, rounded, values)


def rounds_to_tf32(launch: Launch) -> bool:
    """For `dot`'s `TF32`, from the problem's scalar `allows_tf32`."""
    allowed = launch.scalars["allows_tf32"] and launch.profile.has_tf32
    return bool(allowed and launch.dtypes[0] == torch.float32)
