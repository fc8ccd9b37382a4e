"""The second launch of a sum: it adds up the programs' parts, always in the same order."""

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
"""As a row's count, it marks a label that is out of range."""


@triton.jit
def _pick(values: tl.tensor, position: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == position, values, 0.0))


@triton.jit(do_not_specialize=["n_parts"])
def reduce_loss(
    parts_ptr: tl.tensor, loss_ptr: tl.tensor, totals_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_parts: tl.tensor, divisor: tl.tensor, KINDS: tl.constexpr, MEAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A part is one sum; or some sums, and then as many totals by which a mean divides them."""
    TERMS: tl.constexpr = (KINDS + 1) // 2
    n_sums = tl.arange(0, KINDS)
    lanes = tl.zeros([BLOCK, KINDS], tl.float32)
    for first in range(0, n_parts, BLOCK):
        parts = first + tl.arange(0, BLOCK)[:, None]
        lanes += load_wide(parts_ptr + parts * KINDS + n_sums[None, :], parts < n_parts)
    sums = tl.sum(lanes, 0)
    if loss_ptr is not None:
        loss = 0.0
        for term in tl.static_range(TERMS):
            if MEAN:  # over no weight it is NaN, as in PyTorch, even where smoothing leaves a sum
                weight = _pick(sums, TERMS + term)
                loss += tl.where(weight == 0, 0.0, _pick(sums, term)) / weight
            else:
                loss += _pick(sums, term) / divisor
        tl.store(loss_ptr, loss)
    if totals_ptr is not None:
        # One by one: some compilers refuse a tile whose masked lanes lie before the tensor.
        for total in tl.static_range(KINDS - TERMS):
            tl.store(totals_ptr + total, _pick(sums, TERMS + total))
    if valid_ptr is not None:
        tl.store(valid_ptr, tl.where(_pick(sums, KINDS - 1) == INVALID_LABEL, 0, 1))


@triton.jit
def _sum_down(
    parts_ptr: tl.tensor, sums_ptr: tl.tensor, cols: tl.tensor, n_parts: tl.tensor, width: tl.tensor,
    part_stride: tl.tensor, BLOCK_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.zeros([BLOCK_PARTS, cols.shape[1]], tl.float32)
    for first in range(0, n_parts, BLOCK_PARTS):
        parts = first + tl.arange(0, BLOCK_PARTS)[:, None].to(cols.dtype)
        lanes += load_wide(parts_ptr + parts * part_stride + cols, (parts < n_parts) & (cols < width))
    tl.store(sums_ptr + cols, tl.sum(lanes, 0, keep_dims=True), cols < width)


@triton.jit(do_not_specialize=["n_parts"])
def reduce_columns(
    parts_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor, n_parts: tl.tensor, width: tl.tensor,
    BLOCK_PARTS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """A part has one row for each sum."""
    SUMS: tl.constexpr = 1 if second_ptr is None else 2
    part_stride = SUMS * tl.cast(width, INDEX)
    for job in range(tl.program_id(0), SUMS * tl.cdiv(width, BLOCK_COLUMNS), tl.num_programs(0)):
        cols = tl.cast(job // SUMS, INDEX) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        if job % SUMS == 0:
            _sum_down(parts_ptr, first_ptr, cols, n_parts, width, part_stride, BLOCK_PARTS)
        elif second_ptr is not None:
            _sum_down(parts_ptr + width, second_ptr, cols, n_parts, width, part_stride, BLOCK_PARTS)


def loss_partials(programs: int, n_sums: int) -> TensorInfo:
    """The scratch that `reduce_loss` adds up: so many kinds of sum from each program."""
    return TensorInfo.dense([programs, n_sums], torch.float32)


def bind_reduce_loss(
    launch: Launch, config: Config, bind: Bind, parts: TensorInfo, *, reduces: bool = True, mean: bool = False
) -> Runner:
    """The runner takes the parts, the loss if it `reduces`, `totals` and `valid`, or None for each."""
    n_parts, n_sums = parts.shape
    outputs = [launch.tensors.get(name) for name in ("loss" if reduces else "", "totals", "valid")]
    # Blind to `n_parts`, so that a new size compiles nothing.
    most_parts = next_power_of_two(config.meta.get("PROGRAMS_PER_CORE", 0) * launch.profile.cores or 4096)
    return bind(
        reduce_loss,
        (1,),
        [parts, *outputs],
        n_parts=n_parts,
        divisor=launch.scalars.get("divisor", 1.0),
        KINDS=n_sums,
        MEAN=mean,
        BLOCK=clamp_to_power_of_two(2 * launch.tile_elements(config) // n_sums, 1, min(most_parts, 4096)),
    )


def bind_summed_loss(
    launch: Launch, config: Config, bind: Bind, function: Any, grid: Grid, names: Sequence[str | None],
    arguments: Mapping[str, Any], *, n_sums: int, mean: bool = False,
) -> Runner:  # fmt: skip
    """A loss's runner, from a function that takes the named tensors and then leaves a part for each program.

    A function that takes `loss` itself stores one for each row, and only the totals are summed.
    """
    layout, reduces = loss_partials(grid[0], n_sums), "loss" not in names
    forward = bind(function, grid, [*(launch.tensors.get(name or "") for name in names), layout], **arguments)
    finish = bind_reduce_loss(launch, config, bind, layout, reduces=reduces, mean=mean)
    positions, allocate = {name: at for at, name in enumerate(launch.tensors)}, bind.allocator(layout)
    for_forward, for_finish = (
        itemgetter(*(positions.get(name or "", -1) for name in wanted))
        for wanted in (names, ("loss" if reduces else None, "totals", "valid"))
    )

    def run(*tensors: Any) -> None:
        parts, tensors = allocate(), (*tensors, None)
        forward(*for_forward(tensors), parts)
        finish(parts, *for_finish(tensors))

    return run


def bind_reduce_columns(
    launch: Launch, config: Config, bind: Bind, parts: TensorInfo, sums: Sequence[TensorInfo]
) -> Runner:
    """For parts [programs, one or two sums, width]. The runner takes them, and both sums or a None."""
    n_parts, n_sums, width = parts.shape
    profile = launch.profile
    elements = clamp_to_power_of_two(launch.tile_elements(config), 1, 8192)
    # Narrow blocks, so that there are enough programs, and each has all its loads in flight at once.
    columns = min(elements, clamp_to_power_of_two(width * n_sums // profile.cores, 16, 1024))
    programs = launch.memory_model.programs(profile.cores, 8)
    return bind(
        reduce_columns,
        (min(n_sums * ceil_div(width, columns), programs, profile.max_flat_grid),),
        [parts, *sums, None][:3],
        n_parts=n_parts,
        width=width,
        BLOCK_PARTS=elements // columns,
        BLOCK_COLUMNS=columns,
        INDEX=tl.int64 if parts.span >= 2**30 else tl.int32,
    )
