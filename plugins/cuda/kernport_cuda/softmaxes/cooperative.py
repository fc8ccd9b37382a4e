"""Rows too long for one SM: several programs (CTAs) each hold a split in registers, so DRAM is read once.

Each program publishes its partial max and sum of exp as one 64-bit word, and spin-waits for those of the
row's other programs. CUDA does not guarantee that they are co-resident, so after `PATIENCE` polls a program
computes all the partials itself. That gives the same bits and cannot deadlock.
"""

import torch
import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo, ceil_div
from kernport.kernels.rows import count_rows, row_tensors
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    exp_for_sum,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    whole_tile_footprint,
)
from kernport.kernels.vectors import (
    body_start,
    cannot_vectorize,
    peel_row,
    row_offset,
    still_packed,
    vector_arguments,
)
from kernport.tuning import ConfigKey, powers_of_two
from kernport_cuda.softmaxes.resident import overflows_cache, too_few_rows

# The spin-wait must end soon if the row's other programs are not resident.
_MAX_POLLS = 2**16


@triton.jit
def _pack(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int32, bitcast=True).to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _unpack(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high, low = (words >> 32).to(tl.int32), words.to(tl.int32)
    return high.to(tl.float32, bitcast=True), low.to(tl.float32, bitcast=True)


@triton.jit
def _spin_wait(
    slots_ptr: tl.tensor, n_splits: tl.tensor, THREADS: tl.constexpr, PATIENCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's packed partials, and how many are still missing. A published word is never 0.

    With one lane per thread, the count is a reduction over the whole program, so all warps branch uniformly.
    """
    lanes = tl.arange(0, THREADS)
    words = tl.zeros([THREADS], tl.int64)
    missing = n_splits
    polls = 0
    while (missing > 0) & (polls < PATIENCE):
        words = tl.load(slots_ptr + lanes, lanes < n_splits, 0, volatile=True)
        missing = n_splits - tl.sum((words != 0).to(tl.int32))
        polls += 1
    return words, missing


@triton.jit
def _load_split(
    row_ptr: tl.tensor, split: tl.tensor, body: tl.tensor, OTHER: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    cols = split * BLOCK_N + tl.arange(0, BLOCK_N)
    return tl.load(row_ptr + cols, cols < body, OTHER, eviction_policy="evict_first")


@triton.jit
def _store_split(row_ptr: tl.tensor, split: tl.tensor, body: tl.tensor, values: tl.tensor) -> None:
    cols = split * values.shape[0] + tl.arange(0, values.shape[0])
    tl.store(row_ptr + cols, values, cols < body)


@triton.jit
def _publish_statistics(x: tl.tensor, slot_ptr: tl.tensor) -> tl.tensor:
    row_max = tl.maximum(tl.max(x), LOWEST)
    word = _pack(row_max, tl.sum(exp_for_sum(x - row_max)))  # never 0: a max of 0 has a sum of 1 or more
    tl.atomic_xchg(slot_ptr, word, sem="relaxed")
    return word


@triton.jit
def _write_output(
    y_ptr: tl.tensor, x: tl.tensor, words: tl.tensor, split: tl.tensor, n_splits: tl.tensor, body: tl.tensor,
    edge_x: tl.tensor, edge_cols: tl.tensor, edge_mask: tl.tensor, LOG: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    maxes, sum_exps = _unpack(words)
    maxes = tl.where(tl.arange(0, words.shape[0]) < n_splits, maxes, LOWEST)
    row_max = tl.max(maxes)
    if PEEL:
        row_max = tl.maximum(row_max, tl.max(edge_x))
    sum_exp = tl.sum(sum_exps * exp_for_sum(maxes - row_max))
    if PEEL:
        sum_exp += tl.sum(exp_for_sum(edge_x - row_max))
        tl.store(y_ptr + edge_cols, normalize(edge_x, row_max, sum_exp, LOG), edge_mask & (split == 0))
    _store_split(y_ptr, split, body, normalize(as_logits(x, y_ptr), row_max, sum_exp, LOG))


@triton.jit
def _publish_gradient_sum(dy: tl.tensor, y: tl.tensor, slot_ptr: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    word = _pack(tl.full([], 1.0, tl.float32), tl.sum(gradient_terms(dy, y, LOG)))
    tl.atomic_xchg(slot_ptr, word, sem="relaxed")
    return word


@triton.jit
def _write_gradient(
    dx_ptr: tl.tensor, dy: tl.tensor, y: tl.tensor, words: tl.tensor, split: tl.tensor, body: tl.tensor,
    edge_dy: tl.tensor, edge_y: tl.tensor, edge_cols: tl.tensor, edge_mask: tl.tensor,
    LOG: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    _, sums = _unpack(words)
    row_sum = tl.sum(sums)
    if PEEL:
        row_sum += tl.sum(gradient_terms(edge_dy, edge_y, LOG))
        tl.store(dx_ptr + edge_cols, input_gradient(edge_dy, edge_y, row_sum, LOG), edge_mask & (split == 0))
    _store_split(dx_ptr, split, body, input_gradient(dy, y, row_sum, LOG))


@triton.jit(
    do_not_specialize=[
        "n_splits", "n_rows", "x_group_stride", "x_row_stride", "y_group_stride", "y_row_stride",
    ]
)  # fmt: skip
def cooperative_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, slots_ptr: tl.tensor,
    n_splits: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, PATIENCE: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0) // n_splits, tl.program_id(0) % n_splits
    offset = row_offset(row, n_rows, x_group_stride, x_row_stride)
    x_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(row, n_rows, y_group_stride, y_row_stride), ALIGN)
    slots_ptr += row * n_splits
    body, edge_cols, edge_mask = peel_row(offset, width, ALIGN)
    edge_x = as_logits(tl.load(x_ptr + edge_cols, edge_mask, PADDING), y_ptr)  # dead code unless PEEL

    x = _load_split(x_ptr, split, body, PADDING, BLOCK_N)
    _publish_statistics(as_logits(x, y_ptr), slots_ptr + split)
    words, missing = _spin_wait(slots_ptr, n_splits, THREADS, PATIENCE)
    # Each branch has its own epilogue: at a join, the split would be unpacked into twice the registers.
    if missing == 0:
        _write_output(
            y_ptr, still_packed(x, width), words, split, n_splits, body,
            edge_x, edge_cols, edge_mask, LOG, PEEL,
        )  # fmt: skip
    else:
        for other in range(n_splits):
            logits = as_logits(_load_split(x_ptr, other, body, PADDING, BLOCK_N), y_ptr)
            words = tl.where(
                tl.arange(0, THREADS) == other, _publish_statistics(logits, slots_ptr + other), words
            )
        reloaded = _load_split(x_ptr, split, body, PADDING, BLOCK_N)
        _write_output(y_ptr, reloaded, words, split, n_splits, body, edge_x, edge_cols, edge_mask, LOG, PEEL)


@triton.jit(
    do_not_specialize=[
        "n_splits", "n_rows", "dy_group_stride", "dy_row_stride", "y_group_stride", "y_row_stride",
        "dx_group_stride", "dx_row_stride",
    ]
)  # fmt: skip
def cooperative_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, slots_ptr: tl.tensor,
    n_splits: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, PATIENCE: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0) // n_splits, tl.program_id(0) % n_splits
    offset = row_offset(row, n_rows, dy_group_stride, dy_row_stride)
    dy_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(row, n_rows, y_group_stride, y_row_stride), ALIGN)
    dx_ptr += body_start(row_offset(row, n_rows, dx_group_stride, dx_row_stride), ALIGN)
    slots_ptr += row * n_splits
    body, edge_cols, edge_mask = peel_row(offset, width, ALIGN)
    edge_dy, edge_y = tl.load(dy_ptr + edge_cols, edge_mask, 0.0), tl.load(y_ptr + edge_cols, edge_mask, 0.0)

    dy, y = _load_split(dy_ptr, split, body, 0.0, BLOCK_N), _load_split(y_ptr, split, body, 0.0, BLOCK_N)
    _publish_gradient_sum(dy, y, slots_ptr + split, LOG)
    words, missing = _spin_wait(slots_ptr, n_splits, THREADS, PATIENCE)
    if missing == 0:
        _write_gradient(
            dx_ptr, still_packed(dy, width), still_packed(y, width), words, split, body,
            edge_dy, edge_y, edge_cols, edge_mask, LOG, PEEL,
        )  # fmt: skip
    else:
        for other in range(n_splits):
            word = _publish_gradient_sum(
                _load_split(dy_ptr, other, body, 0.0, BLOCK_N), _load_split(y_ptr, other, body, 0.0, BLOCK_N),
                slots_ptr + other, LOG,
            )  # fmt: skip
            words = tl.where(tl.arange(0, THREADS) == other, word, words)
        _write_gradient(
            dx_ptr, _load_split(dy_ptr, split, body, 0.0, BLOCK_N),
            _load_split(y_ptr, split, body, 0.0, BLOCK_N),
            words, split, body, edge_dy, edge_y, edge_cols, edge_mask, LOG, PEEL,
        )  # fmt: skip


class Cooperative(Schedule):
    config_keys = powers_of_two("BLOCK_N") | {"PATIENCE": ConfigKey(most=_MAX_POLLS)}

    def cannot(self, launch: Launch) -> str | None:
        if not overflows_cache(launch):
            return "one program and its share of L2 can hold a row"
        if not launch.kernel.backward and launch.dtypes[0].itemsize == 2:
            return "an fp16 or bf16 split moves too few bytes to hide the spin-wait"
        if too_few_rows(launch):
            return "there are too few rows to fill the device"
        config = self.configs(launch)[0]
        if _count_splits(launch, config) > min(_threads(launch, config), 4 * launch.profile.cores):
            return "a row has more splits than can be co-resident"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        block_n = 4096 if launch.sizes["width"] <= 64 * 4096 else 8192
        return [Config(meta={"BLOCK_N": block_n, "PATIENCE": 64}, num_warps=4)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        n_splits, threads = _count_splits(launch, config), _threads(launch, config)
        return f"{threads} threads cannot poll {n_splits} splits" if n_splits > threads else None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return whole_tile_footprint(launch, config)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_splits, threads = _count_splits(launch, config), _threads(launch, config)
        slots = TensorInfo.dense([count_rows(launch) * n_splits], torch.int64)
        program = bind(
            cooperative_backward if launch.kernel.backward else cooperative_forward,
            slots.shape,
            [*row_tensors(launch), slots],
            **vector_arguments(launch),
            n_splits=n_splits,
            LOG=is_log(launch),
            THREADS=threads,
        )

        def run(*tensors: torch.Tensor) -> None:
            program(*tensors, torch.zeros(slots.shape, dtype=slots.dtype, device=tensors[0].device))

        return run


def _count_splits(launch: Launch, config: Config) -> int:
    return ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])


def _threads(launch: Launch, config: Config) -> int:
    return (config.num_warps or 1) * launch.profile.warp_size
