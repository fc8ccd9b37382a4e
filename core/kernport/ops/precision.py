"""PyTorch's settings for the ops that run on matrix units."""

from typing import Any, Literal

import torch

from kernport.ops.common import is_autocast
from kernport.runtime.interception import constant_while_tracing


def lowered(*values: Any) -> tuple[Any, ...]:
    """As autocast hands these to an op of its lower-precision list."""
    return tuple([x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast(x) else x for x in values])


def allows_tf32(input: torch.Tensor, kind: Literal["matmul", "conv"]) -> bool:
    """Whether torch's settings let such an op round float32 operands. A CPU's never does."""
    return input.dtype == torch.float32 and not input.is_cpu and _is_tf32_on(kind)


@constant_while_tracing
def _is_tf32_on(kind: str) -> bool:
    # Once a program has used the newer settings, reading the older ones raises.
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return bool(torch._C._get_fp32_precision_getter("cuda", kind) == "tf32")
    return bool(torch.backends.cudnn.allow_tf32 if kind == "conv" else torch.backends.cuda.matmul.allow_tf32)
