"""A user's kernel. It is here because Triton reads a function's source from its file."""

import triton
import triton.language as tl

import kernport


@kernport.portable(configs=[kernport.Config(options={"force_use_shared_memory": True})])
@triton.jit
def ramp(x_ptr, y_ptr, BLOCK: tl.constexpr):
    """Adds its position to each element."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at) + at)
