"""The passes beside the experts' GEMMs: each token's sum over its experts, and the small gradients.

Each is a gather that sums in a fixed order. Scattering from the GEMM's epilogue would take atomics.
"""

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.experts.groups import bounds_layout
from kernport.kernels.experts.routing import row_vector
from kernport.kernels.experts.tiled import index_type
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import block_columns, count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_TILE, _BYTES_PER_ELEMENT = 2048, 32
_BIAS_COLUMNS = 64


@triton.jit(do_not_specialize=["n_tiles", "n_tokens"])
def combine_kernel(
    rows_ptr: tl.tensor, positions_ptr: tl.tensor, weight_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, n_tokens: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    n_blocks = tl.cdiv(width, BLOCK_COLS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        tokens = tile // n_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        cols = block_columns(tile % n_blocks, BLOCK_COLS, INDEX)
        mask, total = (tokens < n_tokens) & (cols < width), tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for slot in tl.static_range(TOP_K):
            rows = tl.load(positions_ptr + tokens * TOP_K + slot, tokens < n_tokens, 0).to(INDEX)
            is_routed = rows < n_tokens * TOP_K
            values = load_wide(rows_ptr + tl.where(is_routed, rows, 0) * width + cols, mask)
            if weight_ptr is not None:
                values *= load_wide(weight_ptr + tokens * TOP_K + slot, tokens < n_tokens)
            total += tl.where(is_routed, values, 0.0)
        tl.store(y_ptr + tokens * width + cols, total, mask)


@triton.jit(do_not_specialize=["n_tiles", "n_pairs"])
def routing_gradient_kernel(
    dots_ptr: tl.tensor, positions_ptr: tl.tensor, index_ptr: tl.tensor, dy_ptr: tl.tensor,
    bias_ptr: tl.tensor, dweight_ptr: tl.tensor,
    n_tiles: tl.tensor, n_pairs: tl.tensor, n_shares: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """An expert's output is `a @ down + bias`. So its dot with `dy` is `a . (dy @ down.T) + dy . bias`,
    whose first term the GEMM has left in `dots`, and that output is never saved."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        pairs = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        mask = pairs < n_pairs
        rows = tl.load(positions_ptr + pairs, mask, 0)
        is_routed, total = rows < n_pairs, tl.zeros([BLOCK_ROWS], tl.float32)
        for share in range(n_shares):
            total += tl.load(
                dots_ptr + tl.cast(share, INDEX) * n_pairs + tl.where(is_routed, rows, 0), mask, 0.0
            )
        if bias_ptr is not None:
            experts = tl.where(is_routed, tl.load(index_ptr + pairs, mask, 0), 0).to(INDEX)
            terms = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
            for block in range(tl.cdiv(width, BLOCK_COLS)):
                cols = block_columns(block, BLOCK_COLS, INDEX)
                inside = mask[:, None] & (cols < width)
                dy = load_wide(dy_ptr + (pairs // TOP_K)[:, None] * width + cols, inside)
                terms += dy * load_wide(bias_ptr + experts[:, None] * width + cols, inside)
            total += tl.sum(terms, 1)
        tl.store(dweight_ptr + pairs, tl.where(is_routed, total, 0.0), mask)


@triton.jit
def bias_gradient_kernel(
    x_ptr: tl.tensor, sources_ptr: tl.tensor, row_weights_ptr: tl.tensor, bounds_ptr: tl.tensor,
    dbias_ptr: tl.tensor, n_tiles: tl.tensor, width: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of each group's rows of `x`. With `sources` they are gathered and weighted."""
    n_blocks = tl.cdiv(width, BLOCK_COLS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, cols = tile // n_blocks, block_columns(tile % n_blocks, BLOCK_COLS, INDEX)
        end, sums = tl.load(bounds_ptr + group + 1), tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for start in range(tl.load(bounds_ptr + group), end, BLOCK_ROWS):
            rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
            mask = (rows < end) & (cols < width)
            if sources_ptr is None:
                sums += load_wide(x_ptr + rows.to(INDEX) * width + cols, mask)
            else:
                tokens = tl.load(sources_ptr + rows, rows < end, 0).to(INDEX)
                weights = tl.load(row_weights_ptr + rows, rows < end, 0.0)
                sums += weights * load_wide(x_ptr + tokens * width + cols, mask)
        tl.store(dbias_ptr + group * width + cols, tl.sum(sums, 0)[None, :], cols < width)


def _tile(launch: Launch, most_columns: int) -> dict[str, int]:
    elements = clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_PER_ELEMENT, 1, _TILE)
    columns = min(next_power_of_two(most_columns), elements)
    return {"BLOCK_ROWS": elements // columns, "BLOCK_COLS": columns}


def _bind_pass(
    launch: Launch,
    bind: Bind,
    function: object,
    n_tiles: int,
    tensors: list[TensorInfo | None],
    **scalars: int,
) -> Runner:
    """With a config of its own, since the GEMMs' is for programs that each fill a core."""
    has_threads = launch.memory_model.has_threads
    config = Config(
        meta={"PROGRAMS_PER_CORE": launch.memory_model.grid_cap}, num_warps=4 if has_threads else None
    )
    grid, loop_args = limited_grid(launch, config, n_tiles)
    scalars["TOP_K"] = launch.sizes["top_k"]
    return bind.using(config)(function, grid, tensors, **loop_args, **scalars, INDEX=index_type(*tensors))


def bind_combine(
    launch: Launch, bind: Bind, rows: TensorInfo, weight: TensorInfo | None, y: TensorInfo
) -> Runner:
    """A function of the sorted rows, the positions, the routing weights or None, and the result."""
    (n_tokens, width), tile = y.shape, _tile(launch, y.shape[1])
    n_tiles = ceil_div(n_tokens, tile["BLOCK_ROWS"]) * ceil_div(width, tile["BLOCK_COLS"])
    tensors = [rows, row_vector(launch), weight, y]
    return _bind_pass(launch, bind, combine_kernel, n_tiles, tensors, n_tokens=n_tokens, width=width, **tile)


def bind_routing_gradient(launch: Launch, bind: Bind, dots: TensorInfo) -> Runner:
    """A function of `dots`, the positions, the indices, `dy`, the down bias or None, and the result."""
    (n_shares, n_pairs), bias, width = dots.shape, launch.tensors["down_bias"], launch.sizes["hidden"]
    tile = _tile(launch, min(width, 256) if bias else 16)
    tensors = [
        dots,
        row_vector(launch),
        launch.tensor("index"),
        launch.tensor("dy"),
        bias,
        launch.tensor("dweight"),
    ]
    n_tiles = ceil_div(n_pairs, tile["BLOCK_ROWS"])
    sizes = {"n_pairs": n_pairs, "n_shares": n_shares, "width": width}
    return _bind_pass(launch, bind, routing_gradient_kernel, n_tiles, tensors, **sizes, **tile)


def bind_bias_gradient(
    launch: Launch, bind: Bind, x: TensorInfo, dbias: TensorInfo, *, gathers: bool
) -> Runner:
    """A function of `x`, the sources and the row weights or two Nones, the bounds, and the result."""
    (n_groups, width), tile = dbias.shape, _tile(launch, _BIAS_COLUMNS)
    routing = [row_vector(launch), row_vector(launch, torch.float32)] if gathers else [None, None]
    tensors = [x, *routing, bounds_layout(launch), dbias]
    n_tiles = n_groups * ceil_div(width, tile["BLOCK_COLS"])
    return _bind_pass(launch, bind, bias_gradient_kernel, n_tiles, tensors, width=width, **tile)
