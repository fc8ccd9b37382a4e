"""Stream compaction: one launch counts each part's marked elements, and one writes them out in order."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import Walking, fetch, place, tile_columns, walk_arguments, widen
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_DIMS_A_LAUNCH = 4
_VARY = ["n_tiles", "n_blocks", "n_steps", "steps_per_part"]


@triton.jit
def _write_coordinate(
    pointers: tl.tensor, position: tl.tensor, size: tl.tensor, is_marked: tl.tensor, IS_LAST: tl.constexpr,
    SKIPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives what is left of the position for the dims before this one."""
    tl.store(pointers, position if IS_LAST else position % size, is_marked if SKIPS else None)
    return position // size


@triton.jit(do_not_specialize=_VARY)
def compact(
    mask_ptr: tl.tensor, x_ptr: tl.tensor, counts_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_steps: tl.tensor, steps_per_part: tl.tensor, width: tl.tensor,
    inner: tl.tensor, size0: tl.tensor, size1: tl.tensor, size2: tl.tensor, size3: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    mask_r0: tl.tensor, mask_r1: tl.tensor, mask_r2: tl.tensor,
    mask_c0: tl.tensor, mask_c1: tl.tensor, mask_c2: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    DIM: tl.constexpr, SKIPS: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Without y it counts. Without x it writes the coordinates along `DIM` and up to three dims before it."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        part = pick_tile(turn, n_tiles, False, INDEX)
        if y_ptr is None:
            lanes = tl.zeros([1, BLOCK_N], tl.int32)
        else:
            parts = tl.arange(0, MAX_PARTS)
            counts = tl.load(counts_ptr + parts, parts < n_tiles, 0)
            done, total = tl.sum(tl.where(parts < part, counts, 0), 0), tl.sum(counts, 0)
        first_step = part * steps_per_part
        for count in range(tl.minimum(steps_per_part, n_steps - first_step)):
            step = first_step + count
            row = tl.zeros([1, 1], INDEX) + step // n_blocks
            cols, col_mask = tile_columns(step % n_blocks, width, BLOCK_N, VECTOR)
            at = place(
                row,
                cols,
                rows0,
                rows1,
                cols0,
                cols1,
                mask_r0,
                mask_r1,
                mask_r2,
                mask_c0,
                mask_c1,
                mask_c2,
                VECTOR,
            )
            is_marked = (widen(fetch(mask_ptr + at, None, col_mask, None, mask_c0, "")) != 0) & col_mask
            marks = is_marked.to(tl.int32)
            if y_ptr is None:
                lanes += marks
            else:
                found = tl.sum(tl.sum(marks, 1), 0)
                if found > 0:
                    slots = tl.cumsum(marks, 1) - 1
                    if not SKIPS:  # no mask would hold the others back, so they repeat the last marked one
                        slots = tl.where(is_marked, slots, found - 1)
                        cols = tl.where(
                            is_marked, cols, tl.max(tl.where(is_marked, cols, 0), 1, keep_dims=True)
                        )
                    targets = y_ptr + done + slots
                    if x_ptr is not None:
                        at = place(
                            row, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                        )
                        x = (
                            fetch(x_ptr + at, None, col_mask, None, x_c0, "")
                            if SKIPS
                            else tl.load(x_ptr + at)
                        )
                        tl.store(targets, x, is_marked if SKIPS else None)
                    else:
                        left, targets = (row * width + cols) // inner, targets + DIM * total
                        left = _write_coordinate(targets, left, size0, is_marked, DIM == 0, SKIPS)
                        if DIM >= 1:
                            left = _write_coordinate(targets - total, left, size1, is_marked, DIM == 1, SKIPS)
                        if DIM >= 2:
                            left = _write_coordinate(
                                targets - 2 * total, left, size2, is_marked, DIM == 2, SKIPS
                            )
                        if DIM >= 3:
                            left = _write_coordinate(
                                targets - 3 * total, left, size3, is_marked, DIM == 3, SKIPS
                            )
                done += found
        if y_ptr is None:
            tl.store(counts_ptr + part, tl.sum(tl.sum(lanes.to(INDEX), 1), 0))


class Compaction(Walking):
    def elements(self, launch: Launch) -> int:
        return 1024

    def element_bytes(self, launch: Launch) -> int:
        return 96

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, config.meta["BLOCK"]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, block_n, profile = self.walk(launch), config.meta["BLOCK"], launch.profile
        most_parts = clamp_to_power_of_two(profile.cores * (16 if profile.register_bytes else 1), 1, block_n)
        n_blocks = ceil_div(walk.width, block_n)
        n_steps = walk.n_rows * n_blocks
        steps_per_part = ceil_div(n_steps, most_parts)
        n_parts = ceil_div(n_steps, steps_per_part)
        grid, arguments = limited_grid(launch, config, n_parts)
        arguments |= walk_arguments(launch, walk, "mask", "x") | _coordinates([], 0)
        arguments |= {"n_blocks": n_blocks, "n_steps": n_steps, "steps_per_part": steps_per_part}
        arguments |= {"SKIPS": profile.any_masks, "MAX_PARTS": most_parts, "BLOCK_N": block_n}
        mask, x, y = launch.tensor("mask"), launch.tensors.get("x"), launch.tensor("y")
        counts = TensorInfo.dense([n_parts], torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32)
        count, allocate_counts = (
            bind(compact, grid, [mask, None, counts, None], **arguments),
            bind.allocator(counts),
        )
        dims = [0] if x else range(len(mask.shape) - 1, -1, -_DIMS_A_LAUNCH)
        writers = [
            bind(
                compact, grid, [mask, x, counts, y], **arguments | _coordinates(() if x else mask.shape, dim)
            )
            for dim in dims
        ]

        def run(*tensors: Any) -> Any:
            *values, mask, allocate = tensors
            counts = allocate_counts()
            count(mask, None, counts, None)
            y = allocate(sum(counts.tolist()))  # waits for the device, as PyTorch does
            for write in writers if y.numel() else ():
                write(mask, values[0] if values else None, counts, y)
            return y

        return run


def _coordinates(shape: Any, dim: int) -> dict[str, Any]:
    sizes = [*shape[dim::-1], *[1] * _DIMS_A_LAUNCH]
    named = {f"size{number}": sizes[number] for number in range(_DIMS_A_LAUNCH)}
    return {"DIM": dim, "inner": math.prod(shape[dim + 1 :]), **named}
