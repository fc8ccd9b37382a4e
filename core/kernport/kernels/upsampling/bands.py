"""The antialiased cubic filter along one dim: a banded matrix of weights, transposed for the backward.

Its table is int32, [2 + taps, results]: each result's first tap, its number of taps, and the bits of its
float32 weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.upsampling.pixels import floor_index
from kernport.kernels.upsampling.tiling import unroll_for
from kernport.records import Bind, Config, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div

_TABLE_TILE = 8, 32


@triton.jit
def _center(output: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scale * (output.to(tl.float32) + 0.5)


@triton.jit
def _window_edge(output: tl.tensor, scale: tl.tensor, reach: tl.tensor, n_inputs: tl.tensor) -> tl.tensor:
    """A bound of an output's window: its start if `reach` is -support, and its end if +support."""
    return floor_index(tl.maximum(_center(output, scale) + reach + 0.5, 0.0), n_inputs)


@triton.jit
def _cubic(output: tl.tensor, input: tl.tensor, scale: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    """Keys' kernel with a = -0.5."""
    x = tl.abs((input.to(tl.float32) - _center(output, scale) + 0.5) * inverse_scale)
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return tl.where(x < 1, near, tl.where(x < 2, far, 0.0))


@triton.jit
def _first_beyond(
    inputs: tl.tensor, scale: tl.tensor, reach: tl.tensor, n_inputs: tl.tensor, n_outputs: tl.tensor,
    n_bits: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The first output whose edge is past each input. Bisection matches `_window_edge`'s rounding."""
    found = tl.zeros_like(inputs)
    for bit in range(n_bits):
        probe = found + (1 << (n_bits - 1 - bit))
        is_before = (probe <= n_outputs) & (_window_edge(probe - 1, scale, reach, n_inputs) <= inputs)
        found = tl.where(is_before, probe, found)
    return found


@triton.jit(do_not_specialize=["n_tiles", "n_inputs", "n_outputs", "n_results", "taps", "window", "n_bits"])
def fill_table(
    table_ptr: tl.tensor, n_tiles: tl.tensor, n_inputs: tl.tensor, n_outputs: tl.tensor, n_results: tl.tensor,
    taps: tl.tensor, window: tl.tensor, n_bits: tl.tensor, scale: tl.tensor, support: tl.tensor,
    inverse_scale: tl.tensor, TRANSPOSED: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        results = pick_tile(trip, n_tiles, False, tl.int32) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        mask = results < n_results
        if TRANSPOSED:
            start = _first_beyond(results, scale, support, n_inputs, n_outputs, n_bits)
            end = _first_beyond(results, scale, -support, n_inputs, n_outputs, n_bits)
            tl.store(table_ptr + results, tl.minimum(start, n_outputs - 1), mask)
        else:
            start, end = (
                _window_edge(results, scale, -support, n_inputs),
                _window_edge(results, scale, support, n_inputs),
            )
            sums = _weight_sums(results, scale, support, inverse_scale, n_inputs, window)
            tl.store(table_ptr + results, tl.minimum(start, n_inputs - 1), mask)
        tl.store(table_ptr + n_results + results, end - start, mask)
        for first in range(0, taps, BLOCK_TAPS):
            tap = first + tl.arange(0, BLOCK_TAPS)[:, None]
            if TRANSPOSED:
                sums = _weight_sums(start + tap, scale, support, inverse_scale, n_inputs, window)
                weights = _cubic(start + tap, results, scale, inverse_scale)
            else:
                weights = _cubic(results, start + tap, scale, inverse_scale)
            weights = tl.where(tap < end - start, tl.div_rn(weights, sums), 0.0)
            pointers = table_ptr + (2 + tap).to(INDEX) * n_results + results
            tl.store(pointers, weights.to(tl.int32, bitcast=True), (tap < taps) & mask)


@triton.jit
def _weight_sums(
    outputs: tl.tensor, scale: tl.tensor, support: tl.tensor, inverse_scale: tl.tensor, n_inputs: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The normalizer of each output's weights: their sum, or 1 where that is zero."""
    start, end = (
        _window_edge(outputs, scale, -support, n_inputs),
        _window_edge(outputs, scale, support, n_inputs),
    )
    sums = tl.zeros(outputs.shape, tl.float32)
    for tap in range(window):
        sums += tl.where(tap < end - start, _cubic(outputs, start + tap, scale, inverse_scale), 0.0)
    return tl.where(sums == 0, 1.0, sums)


@dataclass(frozen=True, kw_only=True)
class Band:
    n_inputs: int
    n_outputs: int
    """Both are the forward's sizes."""
    scale: float
    support: float
    transposed: bool

    @property
    def n_results(self) -> int:
        return self.n_inputs if self.transposed else self.n_outputs

    @cached_property
    def _windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Each output's window, widened by what float32 rounding could add."""
        centers = self.scale * (np.arange(self.n_outputs) + 0.5)
        reach = self.support + 2**-21 * (centers + self.support + 1)
        starts, ends = (np.clip(np.floor(centers + side + 0.5), 0, self.n_inputs) for side in (-reach, reach))
        return starts, ends

    @cached_property
    def window(self) -> int:
        """The most inputs in one output's window."""
        starts, ends = self._windows
        return max(1, int((ends - starts).max()))

    @cached_property
    def longest(self) -> int:
        if not self.transposed:
            return self.window
        starts, ends = self._windows
        opened, closed = (np.searchsorted(edges, starts, "right") for edges in (starts, ends))
        return max(1, int((opened - closed).max()))

    @property
    def unroll(self) -> int:
        return unroll_for(self.longest)

    @property
    def taps(self) -> int:
        """The longest band, padded to a multiple of `unroll`."""
        return self.longest + -self.longest % self.unroll

    @property
    def table(self) -> TensorInfo:
        return TensorInfo.dense([2 + self.taps, self.n_results], torch.int32)

    def bind_table(self, launch: Launch, config: Config, bind: Bind) -> Callable[[], torch.Tensor]:
        """Returns the function that computes the table on the device."""
        block_taps, block_n = _TABLE_TILE
        grid, loop_args = limited_grid(launch, config, ceil_div(self.n_results, block_n))
        fill = bind(
            fill_table, grid, [self.table], **loop_args,
            n_inputs=self.n_inputs, n_outputs=self.n_outputs, n_results=self.n_results, taps=self.taps,
            window=self.window, n_bits=self.n_outputs.bit_length(), scale=self.scale, support=self.support,
            inverse_scale=1 / max(self.scale, 1.0), TRANSPOSED=self.transposed, BLOCK_TAPS=block_taps,
            BLOCK_N=block_n, INDEX=tl.int64 if self.table.span >= 2**30 else tl.int32,
        )  # fmt: skip
        allocate = bind.allocator(self.table)

        def make_table() -> torch.Tensor:
            fill(table := allocate())
            return table

        return make_table
