"""A strided copy, with masked_fill, triu or a conjugation fused into it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.rows import all_tensors
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    WalkSchedule,
    bind_walk,
    has_vector_loads,
    load_operand,
    store_tile,
    stride_arguments,
    strided_offsets,
    tail_columns,
    tile_columns,
    tile_rows,
    walk_arguments,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo, Walk

_IMAGINARY_SIGN_BIT = tl.constexpr(-(2**63))


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "start", "diagonal"])
def copy_tiles(
    x_ptr: tl.tensor, mask_ptr: tl.tensor, value_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    start: tl.tensor, diagonal: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    y_r0: tl.tensor, y_r1: tl.tensor, y_r2: tl.tensor, y_c0: tl.tensor, y_c1: tl.tensor, y_c2: tl.tensor,
    mask_r0: tl.tensor, mask_r1: tl.tensor, mask_r2: tl.tensor,
    mask_c0: tl.tensor, mask_c1: tl.tensor, mask_c2: tl.tensor,
    TRANSFORM: tl.constexpr, SKIP_LOWER: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """triu has no mask in memory: the mask's offset is an element's column minus its row."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        for piece in tl.static_range(1 + HAS_TAIL):
            if piece == 0:
                cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
            else:
                cols, col_mask = tail_columns(tile % n_blocks, width, VECTOR)
            mask_offsets = strided_offsets(
                rows, cols, rows0, rows1, cols0, cols1, mask_r0, mask_r1, mask_r2, mask_c0, mask_c1, mask_c2,
                1 if TRANSFORM == "triangle" else VECTOR,
            )  # fmt: skip
            offsets = strided_offsets(
                rows, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
            )
            if SKIP_LOWER:  # whole vectors below the diagonal are not read
                is_needed = mask_offsets - cols + (cols // VECTOR + 1) * VECTOR > diagonal
                x = tl.load(x_ptr + offsets, row_mask & col_mask & is_needed, 0)
            else:
                x = load_operand(x_ptr + offsets, row_mask, col_mask, x_r0, x_c0, "")
            if TRANSFORM == "fill":
                is_filled = (
                    load_operand(mask_ptr + mask_offsets, row_mask, col_mask, mask_r0, mask_c0, "") != 0
                )
                x = tl.where(is_filled, tl.load(value_ptr), x)
            elif TRANSFORM == "triangle":
                x = tl.where(mask_offsets >= diagonal, x, tl.zeros([1, 1], x.dtype))
            elif TRANSFORM == "conjugate":
                x ^= tl.full([1, 1], _IMAGINARY_SIGN_BIT, tl.int64)
            offsets = strided_offsets(
                rows, cols, rows0, rows1, cols0, cols1, y_r0, y_r1, y_r2, y_c0, y_c1, y_c2, VECTOR
            )
            store_tile(y_ptr + known_multiple(start, VECTOR) + offsets, x, row_mask, col_mask)


def _copy_arguments(launch: Launch, walk: Walk, transform: str = "", start: int = 0) -> dict[str, Any]:
    operands = ("x", "y", "mask") if transform == "fill" else ("x", "y")
    arguments = walk_arguments(launch, walk, *operands, extra_offsets=[start], peels_tail=True)
    flags = {"start": start, "diagonal": 0, "TRANSFORM": transform, "SKIP_LOWER": False}
    return arguments | stride_arguments(walk, "mask") | flags


def _bind_unmasked(
    launch: Launch, config: Config, bind: Bind, walk: Walk, x: TensorInfo, y: TensorInfo,
    arguments: Mapping[str, Any],
) -> Runner:  # fmt: skip
    copy = bind_walk(launch, config, bind, copy_tiles, walk, [x, None, None, y], arguments)
    return lambda x, y: copy(x, None, None, y)


def bind_copy(
    launch: Launch, config: Config, bind: Bind, walk: Walk, x: TensorInfo, y: TensorInfo, start: int = 0
) -> Runner:
    """The runner takes x and y. It casts, and writes at an offset of `start` elements in y."""
    return _bind_unmasked(launch, config, bind, walk, x, y, _copy_arguments(launch, walk, start=start))


class Fill(WalkSchedule):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk = self.walk(launch)
        arguments = _copy_arguments(launch, walk, "fill")
        return bind_walk(launch, config, bind, copy_tiles, walk, all_tensors(launch), arguments)


class Triangle(WalkSchedule):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, x, y = self.walk(launch), launch.tensor("x"), launch.tensor("y")
        arguments = _copy_arguments(launch, walk, "triangle") | {"diagonal": launch.scalars["diagonal"]}
        has_plain_columns = (arguments["mask_c0"], arguments["mask_c1"]) == (1, None)
        is_broadcast = None in (arguments["x_r0"], arguments["x_c0"])
        arguments["SKIP_LOWER"] = has_plain_columns and not is_broadcast and has_vector_loads(launch)
        return _bind_unmasked(launch, config, bind, walk, x, y, arguments)


class Conjugate(WalkSchedule):
    """Triton has no complex dtype, so this flips the imaginary part's sign bit in an int64."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk = self.walk(launch)
        x, y = (replace(launch.tensor(name), dtype=torch.int64) for name in "xy")
        arguments = _copy_arguments(launch, walk, "conjugate")
        copy = bind_walk(launch, config, bind, copy_tiles, walk, [x, None, None, y], arguments)
        return lambda x, y: copy(x.view(torch.int64), None, None, y.view(torch.int64))


class Pieces(WalkSchedule):
    """Copies each input to a region of the output, one per launch. Later ones overwrite earlier ones."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        *pieces, y = map(launch.tensor, launch.tensors)
        regions = zip(launch.scalars["pieces"], launch.scalars["starts"], strict=True)
        copies = [
            bind_copy(launch, config, bind, walk, piece, y, start)
            for piece, (walk, start) in zip(pieces, regions, strict=True)
        ]

        def run(*tensors: Any) -> None:
            *pieces, y = tensors
            for copy, piece in zip(copies, pieces, strict=False):
                copy(piece, y)

        return run
