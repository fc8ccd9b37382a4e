"""A `stack` of two to four tensors on the innermost dim, as of RoPE's pairs or of coordinates."""

from dataclasses import replace

import triton
import triton.language as tl

from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    WalkSchedule,
    bind_walk,
    has_vector_loads,
    load_operand,
    strided_offsets,
    tile_columns,
    tile_rows,
    walk_arguments,
)
from kernport.launch.codegen import numbered
from kernport.records import Bind, Config, Launch, Runner, TensorInfo, Walk, axes_of

_MAX_PIECES = 4


@triton.jit
def _load_piece(
    x_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, row_mask: tl.tensor, col_mask: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, r0: tl.tensor, r1: tl.tensor, r2: tl.tensor, c0: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets = strided_offsets(rows, cols, rows0, rows1, None, None, r0, r1, r2, c0, None, None, VECTOR)
    x = load_operand(x_ptr + offsets, row_mask, col_mask, r0, c0, "")
    return tl.broadcast_to(x, (row_mask & col_mask).shape)


@triton.jit(do_not_specialize=[*VARY_WITH_SIZE, "n_rows", "width"])
def interleave_pieces(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor,
    x0_r0: tl.tensor, x0_r1: tl.tensor, x0_r2: tl.tensor, x0_c0: tl.tensor,
    x1_r0: tl.tensor, x1_r1: tl.tensor, x1_r2: tl.tensor, x1_c0: tl.tensor,
    x2_r0: tl.tensor, x2_r1: tl.tensor, x2_r2: tl.tensor, x2_c0: tl.tensor,
    x3_r0: tl.tensor, x3_r1: tl.tensor, x3_r2: tl.tensor, x3_c0: tl.tensor,
    PIECES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Three pieces are interleaved as four, of which the last is not stored."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
        a = _load_piece(x0, rows, cols, row_mask, col_mask, rows0, rows1, x0_r0, x0_r1, x0_r2, x0_c0, VECTOR)
        b = _load_piece(x1, rows, cols, row_mask, col_mask, rows0, rows1, x1_r0, x1_r1, x1_r2, x1_c0, VECTOR)
        if PIECES > 2:
            c = _load_piece(
                x2, rows, cols, row_mask, col_mask, rows0, rows1, x2_r0, x2_r1, x2_r2, x2_c0, VECTOR
            )
            d = c
            if PIECES > 3:
                d = _load_piece(
                    x3, rows, cols, row_mask, col_mask, rows0, rows1, x3_r0, x3_r1, x3_r2, x3_c0, VECTOR
                )
            a, b = tl.interleave(a, c), tl.interleave(b, d)
        y, y_width = tl.interleave(a, b), known_multiple(tl.cast(width, INDEX), VECTOR) * PIECES
        lanes, mask = tl.arange(0, y.shape[1])[None, :], row_mask
        if PIECES == 3:
            lanes, mask = lanes - lanes // 4, mask & (lanes % 4 < 3)
        y_cols = tile % n_blocks * (BLOCK_N * PIECES) + lanes
        tl.store(y_ptr + rows * y_width + y_cols, y, mask & (y_cols < y_width))


def _pieces(launch: Launch) -> dict[str, TensorInfo]:
    return {name: launch.tensor(name) for name in launch.tensors if name != "y"}


class Interleaved(WalkSchedule):
    """The pieces meet in registers, so that the output is written in whole sectors."""

    def default_block(self, launch: Launch) -> int:
        return 512

    def configs(self, launch: Launch) -> list[Config]:
        return [
            replace(config, num_warps=min(4, launch.profile.max_warps)) for config in super().configs(launch)
        ]

    def walk(self, launch: Launch) -> Walk:
        """Through all pieces at once, in the output's order."""
        pieces, y = _pieces(launch), launch.tensor("y")
        axes = axes_of(pieces["x0"].shape, **{name: piece.strides for name, piece in pieces.items()})
        return Walk.over(axes[dim] for dim in sorted(range(len(axes)), key=lambda dim: -y.strides[dim]))

    def cannot(self, launch: Launch) -> str | None:
        pieces, y = list(_pieces(launch).values()), launch.tensor("y")
        if not has_vector_loads(launch):
            return "it pays only with vectorized stores"
        is_alike = all((piece.shape, piece.dtype) == (pieces[0].shape, y.dtype) for piece in pieces)
        if not (1 < len(pieces) <= _MAX_PIECES and is_alike and launch.scalars["starts"][1] == 1):
            return "it takes two to four like pieces whose elements alternate"
        return "the pieces have too many axes" if len(self.walk(launch).cols) != 1 else None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        pieces, walk = _pieces(launch), self.walk(launch)
        absent = [None] * (_MAX_PIECES - len(pieces))
        arguments = {"PIECES": len(pieces), **walk_arguments(launch, walk, *numbered("x", _MAX_PIECES))}
        layouts = [*pieces.values(), *absent, launch.tensor("y")]
        copy = bind_walk(launch, config, bind, interleave_pieces, walk, layouts, arguments)
        return lambda *tensors: copy(*tensors[:-1], *absent, tensors[-1])
