"""An array of 32-bit words in shared memory, with atomics, for which Triton has no op.

A kernel declares one array, outside any loop, and puts `tl.debug_barrier()` between the phases that use it.
Threads repeat a tile that has fewer elements than there are threads, so an atomic's tile must not be smaller.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from kernport import Config, Launch
from kernport.kernels.assembly import assembly

MAX_WORDS = 8192
"""The largest power of two within the 48 KiB that a kernel may declare."""


class _Model:
    """The simulated array, at address 0. An address outside it raises `IndexError`."""

    words = np.empty(0, np.int32)

    def declare(self, count: Any) -> int:
        self.words = np.full(count.item(), np.nan, np.float32).view(np.int32)
        return 0

    def load(self, addresses: Any) -> Any:
        return self.words[addresses // 4]

    def store(self, addresses: Any, words: Any) -> None:
        self.words[addresses // 4] = words

    def increment(self, addresses: Any, mask: Any) -> None:
        np.add.at(self.words, addresses[mask != 0] // 4, 1)

    def add(self, addresses: Any, mask: Any, words: Any) -> None:
        np.add.at(self.words.view(np.float32), addresses[mask != 0] // 4, words[mask != 0].view(np.float32))


_model = _Model()
_MASKED = "{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p {}; }}"
_DECLARE = assembly("{ .shared .align 16 .b32 words[$1]; mov.b32 $0, words; }", _model.declare)
_LOAD = assembly("ld.shared.b32 $0, [$1];", _model.load)
_STORE = assembly("st.shared.b32 [$1], $2;", _model.store)
_INCREMENT = assembly(_MASKED.format("red.shared.add.u32 [$1], 1"), _model.increment)
_ADD = assembly(_MASKED.format("red.shared.add.f32 [$1], $3"), _model.add)


@triton.jit
def declare(WORDS: tl.constexpr) -> tl.tensor:
    """The array's address. Its words are undefined."""
    return tl.inline_asm_elementwise(_DECLARE, "=r,n", [WORDS], tl.int32, False, 1)


@triton.jit
def load(array: tl.tensor, slots: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    words = tl.inline_asm_elementwise(_LOAD, "=r,r", [array + 4 * slots], tl.int32, False, 1)
    return words.to(DTYPE, bitcast=True)


@triton.jit
def store(array: tl.tensor, slots: tl.tensor, values: tl.tensor) -> None:
    words = values.to(tl.int32, bitcast=True)
    tl.inline_asm_elementwise(_STORE, "=r,r,r", [array + 4 * slots, words], tl.int32, False, 1)


@triton.jit
def increment(array: tl.tensor, slots: tl.tensor, mask: tl.tensor) -> None:
    """A warp merges its increments of one slot, so collisions cost nothing."""
    tl.inline_asm_elementwise(
        _INCREMENT, "=r,r,r", [array + 4 * slots, mask.to(tl.int32)], tl.int32, False, 1
    )


@triton.jit
def add(array: tl.tensor, slots: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """In float32, which is a compare-and-swap loop: collisions take turns."""
    words = values.to(tl.int32, bitcast=True)
    tl.inline_asm_elementwise(
        _ADD, "=r,r,r,r", [array + 4 * slots, mask.to(tl.int32), words], tl.int32, False, 1
    )


def with_full_tile(launch: Launch, config: Config) -> Config:
    """With a `BLOCK` of at least one element for each thread."""
    threads = (config.num_warps or 1) * launch.profile.warp_size
    return config.with_meta(BLOCK=max(config.meta["BLOCK"], threads))
