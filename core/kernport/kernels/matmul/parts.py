"""A depth that is split among programs. Each leaves float32 sums, which a second launch adds and finishes."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.matmul.finishing import TERMS, finish_sums, layouts, picker, product_arguments
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "n_parts"])
def add_parts(
    parts_ptr: tl.tensor, bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_parts: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_PARTS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The parts are [batches, rows, parts, columns], and they add up in a fixed order."""
    across = tl.cdiv(n_cols, BLOCK_COLUMNS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        line = tile // across
        cols = tile % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        lanes = tl.zeros([BLOCK_PARTS, BLOCK_COLUMNS], tl.float32)
        for first in range(0, n_parts, BLOCK_PARTS):
            parts = first + tl.arange(0, BLOCK_PARTS)[:, None]
            at = (line * n_parts + parts) * n_cols + cols
            lanes += load_wide(parts_ptr + at, (parts < n_parts) & (cols < n_cols))
        y = finish_sums(
            tl.sum(lanes, 0, keep_dims=True), line % n_rows + tl.arange(0, 1)[:, None], cols, n_rows, n_cols,
            bias_ptr, a_scale_ptr, b_scale_ptr, bias_row_stride, bias_col_stride, alpha, beta,
            BIAS, A_SCALE, B_SCALE, LIMIT,
        )  # fmt: skip
        tl.store(y_ptr + line * n_cols + cols, y.to(y_ptr.dtype.element_ty), cols < n_cols)


def bind_in_parts(
    launch: Launch, config: Config, bind: Bind, n_parts: int, bind_sums: Callable[[TensorInfo], Runner]
) -> Runner:
    """`bind_sums` gets the parts' layout, and gives the runner that fills them from `a` and `b`."""
    batches, n_rows, n_cols = launch.tensor("y").shape
    layout = TensorInfo.dense([batches, n_rows, n_parts, n_cols], torch.float32)
    block_parts = min(next_power_of_two(n_parts), 32)
    columns = clamp_to_power_of_two(2048 // block_parts, 16, max(16, next_power_of_two(n_cols)))
    grid, loop_args = limited_grid(launch, config, batches * n_rows * ceil_div(n_cols, columns))
    write_parts, allocate = bind_sums(layout), bind.allocator(layout)
    arguments = product_arguments(launch) | loop_args | {"BLOCK_PARTS": block_parts, "BLOCK_COLUMNS": columns}
    add = bind(add_parts, grid, [layout, *layouts(launch, *TERMS, "y")], **arguments, n_parts=n_parts)
    operands, others = picker(launch, "a", "b"), picker(launch, *TERMS, "y")

    def run(*tensors: Any) -> None:
        parts, tensors = allocate(), (*tensors, None)
        write_parts(*operands(tensors), parts)
        add(parts, *others(tensors))

    return run


def cut_depth(launch: Launch, config: Config) -> tuple[int, int]:
    """How many parts the depth comes in, none of them empty, and the steps of each."""
    steps = ceil_div(launch.sizes["depth"], config.meta["BLOCK_K"])
    # The parts must stay within the offsets that the result needs.
    most = max(1, 2**29 // launch.tensor("y").span)
    part_steps = ceil_div(steps, max(1, min(config.meta["PARTS"], most)))
    return ceil_div(steps, part_steps), part_steps
