"""The scans' schedules. No program waits for another, and the order of the sums is fixed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.chains import Chain
from kernport.kernels.rows import (
    count_tiles,
    elements_that_fit,
    moved_bytes,
    row_arguments,
    row_tensors,
    row_vector,
    rows_for_bytes,
    rows_in_tile,
    rows_interleave,
    rows_per_core,
)
from kernport.kernels.scans.blocks import chunk_totals, scan_chunks
from kernport.kernels.walks import has_vector_loads
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo, dtype_name
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

_TILE_BYTES = 16 * 1024
# A tile of interleaved rows spans a cache line, or fewer rows if that would leave cores idle.
_RUN_BYTES = 128
_FEW_ROWS = 32
# With fewer blocks in a row, a second launch costs more than it saves.
_SPLIT_BLOCKS = 8


def total_dtype(launch: Launch) -> torch.dtype:
    """A narrow integer wraps alike in 32 bits."""
    dtype = launch.tensor("y").dtype
    return torch.float32 if dtype.is_floating_point else torch.promote_types(dtype, torch.int32)


def _col_vector(launch: Launch) -> int:
    strides = [info.strides for info in row_tensors(launch)]
    if not has_vector_loads(launch) or any(col != 1 for *_, col in strides):
        return 1
    return gcd(8, launch.sizes["width"], *(gcd(group, row) for group, row, _ in strides))


def scan_arguments(launch: Launch) -> dict[str, Any]:
    """`row_arguments`, and the constants that no config changes."""
    total, is_backward = total_dtype(launch), launch.kernel.backward
    return row_arguments(launch) | {
        "PRODUCT": int(launch.kernel.op == "cumprod"),
        "REVERSE": is_backward,
        "TERM": getattr(tl, dtype_name(total if is_backward else launch.tensor("y").dtype)),
        "TOTAL": getattr(tl, dtype_name(total)),
        "ROW_VECTOR": row_vector(launch) if has_vector_loads(launch) and rows_interleave(launch) else 1,
        "COL_VECTOR": _col_vector(launch),
    }


class Looped(Schedule):
    """A program scans whole rows with a carry: each element is read once and written once."""

    config_keys = powers_of_two("BLOCK_ROWS", "BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        one = Config(meta={"BLOCK_ROWS": 1, "BLOCK_N": 1, "PROGRAMS_PER_CORE": 0})
        width = next_power_of_two(launch.sizes["width"])
        interleaves = rows_interleave(launch)
        most = _TILE_BYTES // total_dtype(launch).itemsize
        if not interleaves and width <= 2 * most:  # a row in one block needs no carry
            most = max(width, most // 2)
        elements = elements_that_fit(launch, one, most)
        least_rows = min(rows_for_bytes(launch, _RUN_BYTES), elements) if interleaves else 1
        if least_rows > _FEW_ROWS and count_tiles(launch, least_rows) < 2 * launch.cores:
            least_rows = _FEW_ROWS
        block_n = min(elements // least_rows, width)
        config = one.with_meta(BLOCK_ROWS=rows_in_tile(launch, elements // block_n), BLOCK_N=block_n)
        # With few programs on a core, each must overlap its loads with its own scans.
        are_few = launch.cores <= count_tiles(launch, least_rows) < 4 * launch.cores
        return [replace(config, num_stages=3) if interleaves and are_few and width > block_n else config]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_ROWS" if rows_interleave(launch) else "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        tile_bytes = total_dtype(launch).itemsize * elements
        return launch.memory_model.footprint(
            held=2 * tile_bytes,
            live=tile_bytes,
            intermediates=6 * tile_bytes,
            loaded=elements * moved_bytes(launch),
        )

    def chunk_blocks(self, launch: Launch, block_n: int) -> int:
        """The blocks of a row that one program scans."""
        return ceil_div(launch.sizes["width"], block_n)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        (block_rows, block_n), sizes = self.tile(launch, config), launch.sizes
        chunk_blocks = self.chunk_blocks(launch, block_n)
        n_chunks, row_tiles = (
            ceil_div(sizes["width"], chunk_blocks * block_n),
            count_tiles(launch, block_rows),
        )
        arguments = scan_arguments(launch) | {
            "n_chunks": n_chunks,
            "chunk_blocks": chunk_blocks,
            "LOOPS": sizes["width"] > block_n,
            "STAGES": config.num_stages or 1,
        }
        del arguments["INDEX"]  # the chain's own
        chain, totals = Chain(launch, config, bind), None
        if n_chunks > 1:
            totals = chain.scratch(
                TensorInfo.dense([sizes["groups"], n_chunks, sizes["rows"]], total_dtype(launch))
            )
            chain.add(chunk_totals, row_tiles * (n_chunks - 1), ["x", totals], **arguments)
        chain.add(scan_chunks, row_tiles * n_chunks, ["x", totals, "y"], **arguments)
        return chain.runner()


class Split(Looped):
    """Reduce-then-scan, for too few rows to fill the device: each element is read twice and written once.

    One launch sums each chunk of a row. In the next, a program adds up the chunks before its own, and scans.
    """

    def cannot(self, launch: Launch) -> str | None:
        block_rows, block_n = self.tile(launch, self.configs(launch)[0])
        if count_tiles(launch, block_rows) >= launch.cores:
            return "there are enough rows to fill the device"
        return "the rows are short" if launch.sizes["width"] <= _SPLIT_BLOCKS * block_n else None

    def chunk_blocks(self, launch: Launch, block_n: int) -> int:
        # A chunk of at least twice the width's square root is four times as long as the list of totals.
        return ceil_div(2 << next_power_of_two(launch.sizes["width"]).bit_length() // 2, block_n)
