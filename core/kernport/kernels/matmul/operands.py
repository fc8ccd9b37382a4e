"""How a product's operands lie in memory, and the copy that lays a much-read one out for wide loads.

A GPU neither widens nor pipelines the loads of unaligned rows, and its fp8 and TF32 units read only along the
depth. An operand is read once for each tile of the other, so one more pass over it soon pays.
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
from kernport.tuning.sizes import ceil_div, padded_width

__all__ = ["in_memory_order", "is_transposed", "with_packed_operands"]

_LEAST_REUSE = 256
_LEAST_MULTIPLIES_A_CORE = 2**20
_PACKED_TILE = 32, 128


@triton.jit
def hinted(
    n_rows: tl.tensor, n_cols: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The same four, with the compiler told that the runs are whole vectors. A padded run is rounded up."""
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
    x_ptr: tl.tensor, packed_ptr: tl.tensor, n_tiles: tl.tensor, n_runs: tl.tensor, length: tl.tensor,
    padded: tl.tensor, batch_stride: tl.tensor, run_stride: tl.tensor, stride: tl.tensor,
    RUNS: tl.constexpr, LENGTH: tl.constexpr, ROUNDS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes [batches, runs, padded], with zeros after each run's `length`."""
    down, across = tl.cdiv(n_runs, RUNS), tl.cdiv(padded, LENGTH)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        batch = tile // (down * across)
        runs = tile // across % down * RUNS + tl.arange(0, RUNS)[:, None]
        places = tile % across * LENGTH + tl.arange(0, LENGTH)[None, :]
        at = batch * batch_stride + runs * run_stride + places * stride
        values = tl.load(x_ptr + at, (runs < n_runs) & (places < length), 0.0)
        if ROUNDS:
            values = nearest_tf32(values)
        tl.store(
            packed_ptr + (batch * n_runs + runs) * padded + places,
            values,
            (runs < n_runs) & (places < padded),
        )


def is_transposed(matrices: TensorInfo) -> bool:
    """Whether the elements of a column are neighbours, in a tensor of [batches, rows, columns]."""
    return matrices.strides[1] == 1 != matrices.strides[2]


def _turned(matrices: TensorInfo, wanted: bool = True) -> TensorInfo:
    if not wanted:
        return matrices
    (batches, *sides), (batch_stride, *strides) = matrices.shape, matrices.strides
    return replace(matrices, shape=(batches, *sides[::-1]), strides=(batch_stride, *strides[::-1]))


def in_memory_order(matrices: TensorInfo) -> TensorInfo:
    """With the last two dims swapped if it `is_transposed`."""
    return _turned(matrices, is_transposed(matrices))


def vector_of(matrices: TensorInfo) -> int:
    """The most elements, up to 16 bytes, that divide every run and its start."""
    runs = in_memory_order(matrices)
    return math.gcd(16 // runs.dtype.itemsize, runs.shape[2], *runs.strides[:2])


def has_wide_loads(matrices: TensorInfo) -> bool:
    return (
        matrices.aligned and 1 in matrices.strides[1:] and vector_of(matrices) * matrices.dtype.itemsize == 16
    )


def with_packed_operands(launch: Launch) -> Launch:
    """The call as the product sees it, with the layouts of any copies that `Tiled` makes first.

    The scalar `packed` names the operands that are copies.
    """
    sizes, profile = launch.sizes, launch.profile
    is_large = math.prod(sizes.values()) >= _LEAST_MULTIPLIES_A_CORE * profile.cores
    reused = [name for name, side in (("a", "columns"), ("b", "rows")) if sizes[side] >= _LEAST_REUSE]
    if not (launch.memory_model.has_threads and is_large and reused):
        return launch
    # Rounding as they are packed lets the operands go from shared memory straight to the matrix units.
    rounds = rounds_to_tf32(launch) and len(reused) == 2
    along_depth = rounds or launch.tensor("a").dtype.itemsize == 1
    packed = {}
    for name in reused:
        given = launch.tensor(name)
        transposed = name == "b" if along_depth else is_transposed(given)
        if rounds or transposed != is_transposed(given) or not has_wide_loads(given):
            packed[name] = _turned(_padded(_turned(given, transposed)), transposed)
    scalars = {**launch.scalars, "packed": tuple(packed), "is_rounded": rounds}
    return replace(launch, tensors={**launch.tensors, **packed}, scalars=scalars)


def _padded(runs: TensorInfo) -> TensorInfo:
    """A broadcast batch stays one matrix."""
    (batches, n_runs, length), is_batched = runs.shape, runs.strides[0] > 0
    width = padded_width(length)
    strides = n_runs * width * is_batched, width, 1
    return TensorInfo(shape=(batches if is_batched else 1, n_runs, width), strides=strides, dtype=runs.dtype)


def after_packing(launch: Launch, packed: Launch, config: Config, bind: Bind, multiply: Runner) -> Runner:
    """`multiply` was bound for `packed`, and the result is the runner for `launch`."""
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
        multiply(*tensors)

    return run if steps else multiply


def _bind_pack(launch: Launch, packed: Launch, name: str, config: Config, bind: Bind) -> Runner:
    transposed = is_transposed(packed.tensor(name))
    source, target = (_turned(call.tensor(name), transposed) for call in (launch, packed))
    batches, n_runs, padded = target.shape
    n_tiles = batches * math.prod(map(ceil_div, (n_runs, padded), _PACKED_TILE))
    grid, loop_args = limited_grid(launch, config.with_meta(PROGRAMS_PER_CORE=0), n_tiles)
    return bind(
        pack,
        grid,
        [source, target],
        **loop_args,
        **dict(zip(("batch_stride", "run_stride", "stride"), source.strides, strict=True)),
        n_runs=n_runs,
        length=source.shape[2],
        padded=padded,
        RUNS=_PACKED_TILE[0],
        LENGTH=_PACKED_TILE[1],
        ROUNDS=packed.scalars["is_rounded"],
        INDEX=tl.int64 if launch.needs_int64 or packed.needs_int64 else tl.int32,
    )
