"""The second stage of a two-stage reduction: it sums the programs' partials.

The order is fixed and there are no atomics, so the result is deterministic.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.records import Bind, Config, Grid, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

INVALID_LABEL = tl.constexpr(float("-inf"))
"""Stands in for a row's count where its label is out of range, and survives the summation."""


@triton.jit
def _extract(values: tl.tensor, position: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == position, values, 0.0))


@triton.jit(do_not_specialize=["n_partials"])
def reduce_loss(
    partials_ptr: tl.tensor, loss_ptr: tl.tensor, totals_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_partials: tl.tensor, divisor: tl.tensor, N_SUMS: tl.constexpr, MEAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A partial is one sum, or else the loss's terms followed by each term's denominator for a mean."""
    N_TERMS: tl.constexpr = (N_SUMS + 1) // 2
    sum_ids = tl.arange(0, N_SUMS)
    acc = tl.zeros([BLOCK, N_SUMS], tl.float32)
    for start in range(0, n_partials, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        acc += load_wide(partials_ptr + rows * N_SUMS + sum_ids[None, :], rows < n_partials)
    sums = tl.sum(acc, 0)
    if loss_ptr is not None:
        loss = 0.0
        for term in tl.static_range(N_TERMS):
            if MEAN:  # a total weight of 0 gives NaN, as in PyTorch, even if label smoothing leaves a sum
                weight = _extract(sums, N_TERMS + term)
                loss += tl.where(weight == 0, 0.0, _extract(sums, term)) / weight
            else:
                loss += _extract(sums, term) / divisor
        tl.store(loss_ptr, loss)
    if totals_ptr is not None:
        # One by one: some compilers refuse a tile whose masked lanes lie before the tensor.
        for total in tl.static_range(N_SUMS - N_TERMS):
            tl.store(totals_ptr + total, _extract(sums, N_TERMS + total))
    if valid_ptr is not None:
        tl.store(valid_ptr, tl.where(_extract(sums, N_SUMS - 1) == INVALID_LABEL, 0, 1))


@triton.jit
def _sum_columns(
    partials_ptr: tl.tensor, sums_ptr: tl.tensor, cols: tl.tensor, n_partials: tl.tensor, width: tl.tensor,
    partial_stride: tl.tensor, BLOCK_PARTIALS: tl.constexpr,
) -> None:  # fmt: skip
    acc = tl.zeros([BLOCK_PARTIALS, cols.shape[1]], tl.float32)
    for start in range(0, n_partials, BLOCK_PARTIALS):
        rows = start + tl.arange(0, BLOCK_PARTIALS)[:, None].to(cols.dtype)
        acc += load_wide(partials_ptr + rows * partial_stride + cols, (rows < n_partials) & (cols < width))
    tl.store(sums_ptr + cols, tl.sum(acc, 0, keep_dims=True), cols < width)


@triton.jit(do_not_specialize=["n_partials"])
def reduce_columns(
    partials_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor, n_partials: tl.tensor,
    width: tl.tensor, BLOCK_PARTIALS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Sums [partials, 1 or 2, width] over its first axis, into one or two rows."""
    N_SUMS: tl.constexpr = 1 if second_ptr is None else 2
    partial_stride = N_SUMS * tl.cast(width, INDEX)
    for tile in range(tl.program_id(0), N_SUMS * tl.cdiv(width, BLOCK_COLUMNS), tl.num_programs(0)):
        cols = tl.cast(tile // N_SUMS, INDEX) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        if tile % N_SUMS == 0:
            _sum_columns(partials_ptr, first_ptr, cols, n_partials, width, partial_stride, BLOCK_PARTIALS)
        elif second_ptr is not None:
            _sum_columns(
                partials_ptr + width, second_ptr, cols, n_partials, width, partial_stride, BLOCK_PARTIALS
            )


def loss_partials(programs: int, n_sums: int) -> TensorInfo:
    """The layout of the scratch that `reduce_loss` reads: `n_sums` partial sums per program."""
    return TensorInfo.dense([programs, n_sums], torch.float32)


def bind_reduce_loss(
    launch: Launch, config: Config, bind: Bind, partials: TensorInfo,
    *, reduces: bool = True, mean: bool = False,
) -> Runner:  # fmt: skip
    """The runner takes the partials, `loss` (if it `reduces`), `totals` and `valid`, or None for each."""
    n_partials, n_sums = partials.shape
    outputs = [launch.tensors.get(name) for name in ("loss" if reduces else "", "totals", "valid")]
    # Independent of `n_partials`, so that a new size compiles nothing.
    max_partials = next_power_of_two(config.meta.get("PROGRAMS_PER_CORE", 0) * launch.profile.cores or 4096)
    return bind(
        reduce_loss,
        (1,),
        [partials, *outputs],
        n_partials=n_partials,
        divisor=launch.scalars.get("divisor", 1.0),
        N_SUMS=n_sums,
        MEAN=mean,
        BLOCK=clamp_to_power_of_two(2 * launch.tile_elements(config) // n_sums, 1, min(max_partials, 4096)),
    )


def bind_summed_loss(
    launch: Launch, config: Config, bind: Bind, function: Any, grid: Grid, names: Sequence[str | None],
    arguments: Mapping[str, Any], *, n_sums: int, mean: bool = False,
) -> Runner:  # fmt: skip
    """A loss's runner. `function` takes the named tensors and then the partials, one row per program.

    If it takes `loss` itself, it stores an unreduced loss per row, and only the totals are summed.
    """
    layout, reduces = loss_partials(grid[0], n_sums), "loss" not in names
    forward = bind(function, grid, [*(launch.tensors.get(name or "") for name in names), layout], **arguments)
    reduce = bind_reduce_loss(launch, config, bind, layout, reduces=reduces, mean=mean)
    positions = {name: position for position, name in enumerate(launch.tensors)}
    allocate = bind.allocator(layout)
    forward_tensors, reduce_tensors = (
        itemgetter(*(positions.get(name or "", -1) for name in wanted))
        for wanted in (names, ("loss" if reduces else None, "totals", "valid"))
    )

    def run(*tensors: Any) -> None:
        partials, tensors = allocate(), (*tensors, None)
        forward(*forward_tensors(tensors), partials)
        reduce(partials, *reduce_tensors(tensors))

    return run


def bind_reduce_columns(
    launch: Launch, config: Config, bind: Bind, partials: TensorInfo, sums: Sequence[TensorInfo],
    columns: int | None = None,
) -> Runner:  # fmt: skip
    """For partials of [programs, 1 or 2, width]. The runner takes them, a sum, and a second sum or None.

    With a block of given `columns`, one binary serves every width.
    """
    n_partials, n_sums, width = partials.shape
    profile = launch.profile
    elements = clamp_to_power_of_two(launch.tile_elements(config), 1, 8192)
    # Narrow blocks, so that there are enough programs, and each has all its loads in flight at once.
    columns = min(elements, columns or clamp_to_power_of_two(width * n_sums // profile.cores, 16, 1024))
    programs = launch.memory_model.programs(profile.cores, 8)
    return bind(
        reduce_columns,
        (min(n_sums * ceil_div(width, columns), programs, profile.max_flat_grid),),
        [partials, *sums] if n_sums == 2 else [partials, *sums, None],
        n_partials=n_partials,
        width=width,
        BLOCK_PARTIALS=elements // columns,
        BLOCK_COLUMNS=columns,
        INDEX=tl.int64 if partials.span >= 2**30 else tl.int32,
    )
