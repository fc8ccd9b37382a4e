"""Split-K: programs share a tile's K loop and write fp32 partials. A second launch reduces them."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.matmul.epilogue import (
    EPILOGUE_INPUTS,
    epilogue,
    layouts,
    matmul_arguments,
    tensor_getter,
)
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two


@triton.jit(do_not_specialize=["n_tiles", "M", "n_splits"])
def reduce_split_k(
    partials_ptr: tl.tensor, bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_splits: tl.tensor, M: tl.tensor, N: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Sums partials [batches, M, splits, N] in a fixed order, and applies the epilogue."""
    grid_n = tl.cdiv(N, BLOCK_COLUMNS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        row = tile // grid_n
        cols = tile % grid_n * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        acc = tl.zeros([BLOCK_SPLITS, BLOCK_COLUMNS], tl.float32)
        for first in range(0, n_splits, BLOCK_SPLITS):
            splits = first + tl.arange(0, BLOCK_SPLITS)[:, None]
            offsets = (row * n_splits + splits) * N + cols
            acc += load_wide(partials_ptr + offsets, (splits < n_splits) & (cols < N))
        y = epilogue(
            tl.sum(acc, 0, keep_dims=True), row % M + tl.arange(0, 1)[:, None], cols, M, N,
            bias_ptr, a_scale_ptr, b_scale_ptr, bias_row_stride, bias_col_stride, alpha, beta,
            BIAS, A_SCALE, B_SCALE, LIMIT,
        )  # fmt: skip
        tl.store(y_ptr + row * N + cols, y.to(y_ptr.dtype.element_ty), cols < N)


def bind_split_k(
    launch: Launch, config: Config, bind: Bind, n_splits: int, bind_main_loop: Callable[[TensorInfo], Runner]
) -> Runner:
    """`bind_main_loop` takes the partials' layout, and returns a runner that fills them from `a` and `b`."""
    batches, n_rows, n_cols = launch.tensor("y").shape
    layout = TensorInfo.dense([batches, n_rows, n_splits, n_cols], torch.float32)
    block_splits = min(next_power_of_two(n_splits), 32)
    columns = clamp_to_power_of_two(2048 // block_splits, 16, max(16, next_power_of_two(n_cols)))
    grid, loop_args = limited_grid(launch, config, batches * n_rows * ceil_div(n_cols, columns))
    write_partials, allocate = bind_main_loop(layout), bind.allocator(layout)
    arguments = matmul_arguments(launch) | loop_args
    arguments |= {"n_splits": n_splits, "BLOCK_SPLITS": block_splits, "BLOCK_COLUMNS": columns}
    reduce = bind(reduce_split_k, grid, [layout, *layouts(launch, *EPILOGUE_INPUTS, "y")], **arguments)
    operands, epilogue_tensors = tensor_getter(launch, "a", "b"), tensor_getter(launch, *EPILOGUE_INPUTS, "y")

    def run(*tensors: Any) -> None:
        partials, tensors = allocate(), (*tensors, None)
        write_partials(*operands(tensors), partials)
        reduce(partials, *epilogue_tensors(tensors))

    return run


def split_k_steps(launch: Launch, config: Config) -> tuple[int, int]:
    """The number of splits, none of them empty, and the `BLOCK_K` steps in each."""
    steps = ceil_div(launch.sizes["depth"], config.meta["BLOCK_K"])
    # The partials' offsets must fit the index type that was chosen for the output.
    max_splits = max(1, 2**29 // launch.tensor("y").span)
    steps_per_split = ceil_div(steps, max(1, min(config.meta["PARTS"], max_splits)))
    return ceil_div(steps, steps_per_split), steps_per_split
