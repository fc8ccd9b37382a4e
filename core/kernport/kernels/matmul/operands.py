"""Operand layouts, and packing: the copy that lays out a heavily reused operand for vectorized loads.

A GPU neither vectorizes nor pipelines loads from unaligned rows, and its fp8 and TF32 tensor cores read only
K-major operands. An operand is read once per tile of the other, so one extra pass over it soon pays off.
"""

import math
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.dots import nearest_tf32, rounds_to_tf32
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, gcd, padded_width

_MIN_REUSE = 256
_MIN_MACS_PER_CORE = 2**20
_PACKED_TILE = 32, 128


@triton.jit
def with_alignment_hints(
    n_rows: tl.tensor, n_cols: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The same four values, hinted as multiples of `VECTOR`. A padded contiguous dim is rounded up."""
    if TRANSPOSED:
        return (
            known_multiple(n_rows + (VECTOR - 1), VECTOR),
            n_cols,
            row_stride,
            known_multiple(col_stride, VECTOR),
        )
    else:
        return (
            n_rows,
            known_multiple(n_cols + (VECTOR - 1), VECTOR),
            known_multiple(row_stride, VECTOR),
            col_stride,
        )


@triton.jit(do_not_specialize=["n_tiles"])
def pack(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, n_tiles: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    padded_cols: tl.tensor, batch_stride: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, ROUND_TF32: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Copies `x` to a contiguous [batches, n_rows, padded_cols], zero-filled past `n_cols`."""
    grid_m, grid_n = tl.cdiv(n_rows, BLOCK_ROWS), tl.cdiv(padded_cols, BLOCK_COLS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        batch = tile // (grid_m * grid_n)
        rows = tile // grid_n % grid_m * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        cols = tile % grid_n * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
        offsets = batch * batch_stride + rows * row_stride + cols * col_stride
        values = tl.load(x_ptr + offsets, (rows < n_rows) & (cols < n_cols), 0.0)
        if ROUND_TF32:
            values = nearest_tf32(values)
        tl.store(
            packed_ptr + (batch * n_rows + rows) * padded_cols + cols,
            values,
            (rows < n_rows) & (cols < padded_cols),
        )


def is_transposed(matrices: TensorInfo) -> bool:
    """Whether a tensor of [batches, rows, columns] is column-major."""
    return matrices.strides[1] == 1 != matrices.strides[2]


def _transpose(matrices: TensorInfo, condition: bool) -> TensorInfo:
    return matrices.transposed if condition else matrices


def in_memory_order(matrices: TensorInfo) -> TensorInfo:
    """With the last two dims swapped if it `is_transposed`."""
    return _transpose(matrices, is_transposed(matrices))


def vector_width(matrices: TensorInfo) -> int:
    """The most elements, up to 16 bytes, that divide the contiguous dim and the other strides."""
    rows = in_memory_order(matrices)
    return gcd(16 // rows.dtype.itemsize, rows.shape[2], *rows.strides[:2])


def is_vectorizable(matrices: TensorInfo) -> bool:
    return (
        matrices.aligned
        and 1 in matrices.strides[1:]
        and vector_width(matrices) * matrices.dtype.itemsize == 16
    )


def with_packed_operands(launch: Launch) -> Launch:
    """The launch as the GEMM sees it, with the layouts of any packed copies that `Tiled` makes first.

    The scalar `packed` names the operands that are copies.
    """
    sizes, profile = launch.sizes, launch.profile
    is_large = math.prod(sizes.values()) >= _MIN_MACS_PER_CORE * profile.cores
    reused = [name for name, side in (("a", "columns"), ("b", "rows")) if sizes[side] >= _MIN_REUSE]
    if not (launch.memory_model.has_threads and is_large and reused):
        return launch
    # Rounding to TF32 while packing lets the tensor cores read the operands straight from shared memory.
    rounds = rounds_to_tf32(launch) and len(reused) == 2
    k_major = rounds or launch.tensor("a").dtype.itemsize == 1
    packed = {}
    for name in reused:
        given = launch.tensor(name)
        transposed = name == "b" if k_major else is_transposed(given)
        if rounds or transposed != is_transposed(given) or not is_vectorizable(given):
            packed[name] = _transpose(_padded(_transpose(given, transposed)), transposed)
    scalars = {**launch.scalars, "packed": tuple(packed), "is_rounded": rounds}
    return replace(launch, tensors={**launch.tensors, **packed}, scalars=scalars)


def _padded(rows: TensorInfo) -> TensorInfo:
    """A broadcast batch stays one matrix."""
    (batches, n_rows, n_cols), is_batched = rows.shape, rows.strides[0] > 0
    width = padded_width(n_cols)
    strides = n_rows * width * is_batched, width, 1
    return TensorInfo(shape=(batches if is_batched else 1, n_rows, width), strides=strides, dtype=rows.dtype)


def after_packing(launch: Launch, packed: Launch, config: Config, bind: Bind, matmul: Runner) -> Runner:
    """The runner for `launch`: it packs the operands, then calls `matmul`, which was bound for `packed`."""
    steps = [
        (
            list(launch.tensors).index(name),
            bind.allocator(packed.tensor(name)),
            _bind_pack(launch, packed, name, config, bind),
        )
        for name in packed.scalars.get("packed", ())
    ]

    def run(*given: Any) -> None:
        tensors = list(given)
        for position, allocate, copy in steps:
            tensors[position] = allocate()
            copy(given[position], tensors[position])
        matmul(*tensors)

    return run if steps else matmul


def _bind_pack(launch: Launch, packed: Launch, name: str, config: Config, bind: Bind) -> Runner:
    transposed = is_transposed(packed.tensor(name))
    source, target = (_transpose(call.tensor(name), transposed) for call in (launch, packed))
    batches, n_rows, padded_cols = target.shape
    n_tiles = batches * math.prod(map(ceil_div, (n_rows, padded_cols), _PACKED_TILE))
    grid, loop_args = limited_grid(launch, config.with_meta(PROGRAMS_PER_CORE=0), n_tiles)
    return bind(
        pack,
        grid,
        [source, target],
        **loop_args,
        **dict(zip(("batch_stride", "row_stride", "col_stride"), source.strides, strict=True)),
        n_rows=n_rows,
        n_cols=source.shape[2],
        padded_cols=padded_cols,
        BLOCK_ROWS=_PACKED_TILE[0],
        BLOCK_COLS=_PACKED_TILE[1],
        ROUND_TF32=packed.scalars["is_rounded"],
        INDEX=tl.int64 if launch.needs_int64 or packed.needs_int64 else tl.int32,
    )
