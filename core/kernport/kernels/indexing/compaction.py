"""Stream compaction: one launch counts each part's marked elements, and one writes them out in order.

nonzero writes their flat positions, and then turns only those into coordinates. masked_select's backward
moves the elements the other way.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import Walking, load_operand, offsets_of, tile_columns, walk_arguments, widen
from kernport.records import Bind, Config, Grid, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_DIMS_A_LAUNCH = 3


@triton.jit
def _count_before(counts_ptr: tl.tensor, part: tl.tensor, MAX_PARTS: tl.constexpr) -> tl.tensor:
    parts = tl.arange(0, MAX_PARTS)
    return tl.sum(tl.load(counts_ptr + parts, parts < part, 0), 0)


@triton.jit(do_not_specialize=["n_tiles", "n_blocks", "n_steps", "steps_per_part", "n_found"])
def compact(
    mask_ptr: tl.tensor, x_ptr: tl.tensor, counts_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_steps: tl.tensor, steps_per_part: tl.tensor, width: tl.tensor,
    n_found: tl.tensor, rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    mask_r0: tl.tensor, mask_r1: tl.tensor, mask_r2: tl.tensor,
    mask_c0: tl.tensor, mask_c1: tl.tensor, mask_c2: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    SKIPS: tl.constexpr, MAX_PARTS: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Without y it counts. Without x it writes positions. Given `n_found`, it reads y and writes x."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        part = pick_tile(trip, n_tiles, False, INDEX)
        if y_ptr is None:
            lanes = tl.zeros([1, BLOCK_N], tl.int32)
        else:
            done = _count_before(counts_ptr, part, MAX_PARTS)
        first_step = part * steps_per_part
        for count in range(tl.minimum(steps_per_part, n_steps - first_step)):
            step = first_step + count
            row = tl.zeros([1, 1], INDEX) + step // n_blocks
            cols, col_mask = tile_columns(step % n_blocks, width, BLOCK_N, VECTOR)
            at = offsets_of(
                row, cols, rows0, rows1, cols0, cols1,
                mask_r0, mask_r1, mask_r2, mask_c0, mask_c1, mask_c2, VECTOR,
            )  # fmt: skip
            is_marked = (
                widen(load_operand(mask_ptr + at, None, col_mask, None, mask_c0, "")) != 0
            ) & col_mask
            marks = is_marked.to(tl.int32)
            if y_ptr is None:
                lanes += marks
            elif n_found is not None:
                slots = tl.minimum(tl.maximum(done + tl.cumsum(marks, 1) - 1, 0), n_found - 1)
                values = tl.load(y_ptr + slots)
                values = tl.where(is_marked, values, tl.zeros([1, 1], values.dtype))
                tl.store(x_ptr + step // n_blocks * known_multiple(width, VECTOR) + cols, values, col_mask)
                done += tl.sum(tl.sum(marks, 1), 0)
            else:
                found = tl.sum(tl.sum(marks, 1), 0)
                if found > 0:
                    slots = tl.cumsum(marks, 1) - 1
                    if not SKIPS:  # no mask would hold the others back, so they repeat the last marked one
                        last = tl.max(tl.where(is_marked, cols, 0), 1, keep_dims=True)
                        slots, cols = tl.where(is_marked, slots, found - 1), tl.where(is_marked, cols, last)
                    if x_ptr is None:
                        values = row * width + cols
                    else:
                        sources = x_ptr + offsets_of(
                            row, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                        )
                        values = (
                            load_operand(sources, None, col_mask, None, x_c0, "")
                            if SKIPS
                            else tl.load(sources)
                        )
                    tl.store(y_ptr + done + slots, values, is_marked if SKIPS else None)
                done += found
        if y_ptr is None:
            tl.store(counts_ptr + part, tl.sum(tl.sum(lanes.to(INDEX), 1), 0))


@triton.jit
def _split_off(pointers: tl.tensor, left: tl.tensor, size: tl.tensor, mask: tl.tensor) -> tl.tensor:
    tl.store(pointers, left % size, mask)
    return left // size


@triton.jit(do_not_specialize=["n_parts", "dim", "size0", "size1", "size2"])
def unravel(
    counts_ptr: tl.tensor, y_ptr: tl.tensor, n_parts: tl.tensor, dim: tl.tensor,
    size0: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    MAX_PARTS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the coordinates along `dim` and those before it off the positions, which y's first column has."""
    total = _count_before(counts_ptr, n_parts, MAX_PARTS)
    for block in range(tl.program_id(0), tl.cdiv(total, BLOCK_N), tl.num_programs(0)):
        slots = tl.cast(block, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        mask = slots < total
        left = _split_off(y_ptr + dim * total + slots, tl.load(y_ptr + slots, mask, 0).to(INDEX), size0, mask)
        if size1 is not None:
            left = _split_off(y_ptr + (dim - 1) * total + slots, left, size1, mask)
        if size2 is not None:
            left = _split_off(y_ptr + (dim - 2) * total + slots, left, size2, mask)
        tl.store(y_ptr + slots, left, mask)


class _Counted(NamedTuple):
    count: Runner
    """From the mask to each part's count."""
    counts: TensorInfo
    grid: Grid
    arguments: dict[str, Any]


class Compaction(Walking):
    def elements(self, launch: Launch) -> int:
        return 1024

    def element_bytes(self, launch: Launch) -> int:
        return 96

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, config.meta["BLOCK"]

    def bind_count(self, launch: Launch, config: Config, bind: Bind) -> _Counted:
        walk, block_n, profile = self.walk(launch), config.meta["BLOCK"], launch.profile
        model = profile.memory_model
        # The parts' counts are scanned as one tile, which a scratchpad must have room for.
        most_counts = 2048 if model.has_threads else min(2048, block_n)
        most_parts = clamp_to_power_of_two(model.programs(profile.cores, 16), 1, most_counts)
        n_blocks = ceil_div(walk.width, block_n)
        n_steps = walk.n_rows * n_blocks
        steps_per_part = ceil_div(n_steps, most_parts)
        n_parts = ceil_div(n_steps, steps_per_part)
        grid, arguments = limited_grid(launch, config, n_parts)
        arguments |= walk_arguments(launch, walk, "mask", "x") | {
            "n_blocks": n_blocks,
            "n_steps": n_steps,
            "steps_per_part": steps_per_part,
            "n_parts": n_parts,
            "n_found": None,
            "SKIPS": profile.any_masks,
            "MAX_PARTS": most_parts,
            "BLOCK_N": block_n,
        }
        layout = TensorInfo.dense([n_parts], torch.int64 if arguments["INDEX"] == tl.int64 else torch.int32)
        fill = bind(compact, grid, [launch.tensor("mask"), None, layout, None], **arguments)
        allocate = bind.allocator(layout)

        def count(mask: Any) -> Any:
            counts = allocate()
            fill(mask, None, counts, None)
            return counts

        return _Counted(count, layout, grid, arguments)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        count, counts, grid, arguments = self.bind_count(launch, config, bind)
        mask, x, y = launch.tensor("mask"), launch.tensors.get("x"), launch.tensor("y")
        write = bind(compact, grid, [mask, x, counts, y], **arguments)
        unravels = [
            bind(unravel, grid, [counts, y], **arguments, **dims)
            for dims in _dims_in_turn(() if x else mask.shape)
        ]

        def run(*tensors: Any) -> Any:
            *values, mask, allocate = tensors
            counts = count(mask)
            y = allocate(sum(counts.tolist()))  # waits for the device, as PyTorch does
            if y.numel():
                write(mask, values[0] if values else None, counts, y)
                for finish in unravels:
                    finish(counts, y)
            return y

        return run


class Expansion(Compaction):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        count, counts, grid, arguments = self.bind_count(launch, config, bind)
        dy, mask, dx = map(launch.tensor, ("dy", "mask", "dx"))
        expand = bind(compact, grid, [mask, dx, counts, dy], **arguments | {"n_found": dy.span})
        return lambda dy, mask, dx: expand(mask, dx, count(mask), dy)


def _dims_in_turn(shape: tuple[int, ...]) -> list[dict[str, int | None]]:
    """The arguments of each launch of `unravel`. What they leave is the first dim's coordinate."""
    return [
        {"dim": dim}
        | {f"size{back}": shape[dim - back] if back < dim else None for back in range(_DIMS_A_LAUNCH)}
        for dim in range(len(shape) - 1, 0, -_DIMS_A_LAUNCH)
    ]
