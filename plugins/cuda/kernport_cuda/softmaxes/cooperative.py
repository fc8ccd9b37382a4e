"""Rows beyond one SM: several programs each hold a part in registers, so memory sees each byte once.

Each program posts its part's statistics as one 64-bit word and polls for its neighbours'. CUDA does not
promise that they are running, so after a bounded wait a program works out all the parts itself. That gives
the same bits and cannot deadlock.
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

# The wait must end soon where the neighbours are not running.
_MOST_POLLS = 2**16


@triton.jit
def _pack(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int32, bitcast=True).to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _unpack(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high, low = (words >> 32).to(tl.int32), words.to(tl.int32)
    return high.to(tl.float32, bitcast=True), low.to(tl.float32, bitcast=True)


@triton.jit
def _await_parts(
    slots_ptr: tl.tensor, n_parts: tl.tensor, THREADS: tl.constexpr, PATIENCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's words, and how many are still missing. A posted word is never 0.

    One lane a thread makes the count a reduction over the whole program, so all its warps branch alike.
    """
    lanes = tl.arange(0, THREADS)
    words = tl.zeros([THREADS], tl.int64)
    missing = n_parts
    polls = 0
    while (missing > 0) & (polls < PATIENCE):
        words = tl.load(slots_ptr + lanes, lanes < n_parts, 0, volatile=True)
        missing = n_parts - tl.sum((words != 0).to(tl.int32))
        polls += 1
    return words, missing


@triton.jit
def _load_part(
    row_ptr: tl.tensor, part: tl.tensor, body: tl.tensor, OTHER: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    cols = part * BLOCK_N + tl.arange(0, BLOCK_N)
    return tl.load(row_ptr + cols, cols < body, OTHER, eviction_policy="evict_first")


@triton.jit
def _store_part(row_ptr: tl.tensor, part: tl.tensor, body: tl.tensor, values: tl.tensor) -> None:
    cols = part * values.shape[0] + tl.arange(0, values.shape[0])
    tl.store(row_ptr + cols, values, cols < body)


@triton.jit
def _post_statistics(x: tl.tensor, slot_ptr: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(x), LOWEST)
    word = _pack(peak, tl.sum(exp_for_sum(x - peak)))  # a peak of 0 comes with a total of 1 or more
    tl.atomic_xchg(slot_ptr, word, sem="relaxed")
    return word


@triton.jit
def _write_output(
    y_ptr: tl.tensor, x: tl.tensor, words: tl.tensor, part: tl.tensor, n_parts: tl.tensor, body: tl.tensor,
    loose: tl.tensor, ends: tl.tensor, end_mask: tl.tensor, LOG: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    peaks, totals = _unpack(words)
    peaks = tl.where(tl.arange(0, words.shape[0]) < n_parts, peaks, LOWEST)
    peak = tl.max(peaks)
    if PEEL:
        peak = tl.maximum(peak, tl.max(loose))
    total = tl.sum(totals * exp_for_sum(peaks - peak))
    if PEEL:
        total += tl.sum(exp_for_sum(loose - peak))
        tl.store(y_ptr + ends, normalize(loose, peak, total, LOG), end_mask & (part == 0))
    _store_part(y_ptr, part, body, normalize(as_logits(x, y_ptr), peak, total, LOG))


@triton.jit
def _post_gradient_sum(dy: tl.tensor, y: tl.tensor, slot_ptr: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    word = _pack(tl.full([], 1.0, tl.float32), tl.sum(gradient_terms(dy, y, LOG)))
    tl.atomic_xchg(slot_ptr, word, sem="relaxed")
    return word


@triton.jit
def _write_gradient(
    dx_ptr: tl.tensor, dy: tl.tensor, y: tl.tensor, words: tl.tensor, part: tl.tensor, body: tl.tensor,
    loose_dy: tl.tensor, loose_y: tl.tensor, ends: tl.tensor, end_mask: tl.tensor,
    LOG: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    _, sums = _unpack(words)
    row_sum = tl.sum(sums)
    if PEEL:
        row_sum += tl.sum(gradient_terms(loose_dy, loose_y, LOG))
        tl.store(dx_ptr + ends, input_gradient(loose_dy, loose_y, row_sum, LOG), end_mask & (part == 0))
    _store_part(dx_ptr, part, body, input_gradient(dy, y, row_sum, LOG))


@triton.jit(
    do_not_specialize=[
        "n_parts",
        "n_rows",
        "x_group_stride",
        "x_row_stride",
        "y_group_stride",
        "y_row_stride",
    ]
)
def cooperative_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, slots_ptr: tl.tensor,
    n_parts: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, PATIENCE: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0) // n_parts, tl.program_id(0) % n_parts
    offset = row_offset(row, n_rows, x_group_stride, x_row_stride)
    x_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(row, n_rows, y_group_stride, y_row_stride), ALIGN)
    slots_ptr += row * n_parts
    body, ends, end_mask = peel_row(offset, width, ALIGN)
    loose = as_logits(tl.load(x_ptr + ends, end_mask, PADDING), y_ptr)  # dead code unless PEEL

    x = _load_part(x_ptr, part, body, PADDING, BLOCK_N)
    _post_statistics(as_logits(x, y_ptr), slots_ptr + part)
    words, missing = _await_parts(slots_ptr, n_parts, THREADS, PATIENCE)
    # Each branch writes for itself: where they met, the part would be unpacked into twice the registers.
    if missing == 0:
        _write_output(
            y_ptr, still_packed(x, width), words, part, n_parts, body, loose, ends, end_mask, LOG, PEEL
        )
    else:
        for other in range(n_parts):
            logits = as_logits(_load_part(x_ptr, other, body, PADDING, BLOCK_N), y_ptr)
            words = tl.where(
                tl.arange(0, THREADS) == other, _post_statistics(logits, slots_ptr + other), words
            )
        again = _load_part(x_ptr, part, body, PADDING, BLOCK_N)
        _write_output(y_ptr, again, words, part, n_parts, body, loose, ends, end_mask, LOG, PEEL)


@triton.jit(
    do_not_specialize=[
        "n_parts", "n_rows", "dy_group_stride", "dy_row_stride", "y_group_stride", "y_row_stride",
        "dx_group_stride", "dx_row_stride",
    ]
)  # fmt: skip
def cooperative_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, slots_ptr: tl.tensor,
    n_parts: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, THREADS: tl.constexpr, PATIENCE: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0) // n_parts, tl.program_id(0) % n_parts
    offset = row_offset(row, n_rows, dy_group_stride, dy_row_stride)
    dy_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(row, n_rows, y_group_stride, y_row_stride), ALIGN)
    dx_ptr += body_start(row_offset(row, n_rows, dx_group_stride, dx_row_stride), ALIGN)
    slots_ptr += row * n_parts
    body, ends, end_mask = peel_row(offset, width, ALIGN)
    loose_dy, loose_y = tl.load(dy_ptr + ends, end_mask, 0.0), tl.load(y_ptr + ends, end_mask, 0.0)

    dy, y = _load_part(dy_ptr, part, body, 0.0, BLOCK_N), _load_part(y_ptr, part, body, 0.0, BLOCK_N)
    _post_gradient_sum(dy, y, slots_ptr + part, LOG)
    words, missing = _await_parts(slots_ptr, n_parts, THREADS, PATIENCE)
    if missing == 0:
        _write_gradient(
            dx_ptr, still_packed(dy, width), still_packed(y, width), words, part, body,
            loose_dy, loose_y, ends, end_mask, LOG, PEEL,
        )  # fmt: skip
    else:
        for other in range(n_parts):
            word = _post_gradient_sum(
                _load_part(dy_ptr, other, body, 0.0, BLOCK_N), _load_part(y_ptr, other, body, 0.0, BLOCK_N),
                slots_ptr + other, LOG,
            )  # fmt: skip
            words = tl.where(tl.arange(0, THREADS) == other, word, words)
        _write_gradient(
            dx_ptr, _load_part(dy_ptr, part, body, 0.0, BLOCK_N), _load_part(y_ptr, part, body, 0.0, BLOCK_N),
            words, part, body, loose_dy, loose_y, ends, end_mask, LOG, PEEL,
        )  # fmt: skip


class Cooperative(Schedule):
    config_keys = powers_of_two("BLOCK_N") | {"PATIENCE": ConfigKey(most=_MOST_POLLS)}

    def cannot(self, launch: Launch) -> str | None:
        if not overflows_cache(launch):
            return "one program and its share of L2 can hold a row"
        if not launch.kernel.backward and launch.dtypes[0].itemsize == 2:
            return "a half-precision part moves too few bytes to hide the wait for its neighbours"
        if too_few_rows(launch):
            return "there are too few rows to fill the device"
        config = self.configs(launch)[0]
        if _count_parts(launch, config) > min(_threads(launch, config), 4 * launch.profile.cores):
            return "a row has more parts than can run together"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        block_n = 4096 if launch.sizes["width"] <= 64 * 4096 else 8192
        return [Config(meta={"BLOCK_N": block_n, "PATIENCE": 64}, num_warps=4)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        n_parts, threads = _count_parts(launch, config), _threads(launch, config)
        return f"{threads} threads cannot poll {n_parts} parts" if n_parts > threads else None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return whole_tile_footprint(launch, config)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_parts, threads = _count_parts(launch, config), _threads(launch, config)
        slots = TensorInfo.dense([count_rows(launch) * n_parts], torch.int64)
        program = bind(
            cooperative_backward if launch.kernel.backward else cooperative_forward,
            slots.shape,
            [*row_tensors(launch), slots],
            **vector_arguments(launch),
            n_parts=n_parts,
            LOG=is_log(launch),
            THREADS=threads,
        )

        def run(*tensors: torch.Tensor) -> None:
            program(*tensors, torch.zeros(slots.shape, dtype=slots.dtype, device=tensors[0].device))

        return run


def _count_parts(launch: Launch, config: Config) -> int:
    return ceil_div(launch.sizes["width"], config.meta["BLOCK_N"])


def _threads(launch: Launch, config: Config) -> int:
    return (config.num_warps or 1) * launch.profile.warp_size
