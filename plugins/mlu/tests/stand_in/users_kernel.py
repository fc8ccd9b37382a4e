"""A user's kernel that asks for an option which holds only on whole clusters."""

import triton
import triton.language as tl

import kernport


@kernport.portable(configs=[kernport.Config(options={"force_use_shared_memory": True})])
@triton.jit
def double(x_ptr, y_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, 2 * tl.load(x_ptr + offsets))
