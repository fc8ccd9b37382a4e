"""Rows beyond one SM: several programs each hold a part in registers, so memory sees each byte once.

Each program posts its part's statistics as one 64-bit word and polls for its neighbours'. CUDA does not
promise that they are running, so after a bounded wait a program works out all the parts itself. That gives
the same bits and cannot deadlock.
"""

import torch
import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, LaunchLimitError, Runner, Schedule, TensorInfo, ceil_div
from kernport.kernels.rows import tensor_infos
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    exp_for_sum,
    gradient_terms,
    input_gradient,
    is_log,
    merge_statistics,
    normalize,
)
from kernport_cuda.row_tiles import (
    body_start,
    cannot_vectorize,
    count_rows,
    cut_row,
    row_offset,
    still_packed,
    vector_arguments,
)
from kernport_cuda.softmaxes.resident import overflows_cache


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
def _post_statistics(
    x_ptr: tl.tensor, y_ptr: tl.tensor, slots_ptr: tl.tensor, part: tl.tensor, body: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    cols = part * BLOCK_N + tl.arange(0, BLOCK_N)
    raw = tl.load(x_ptr + cols, cols < body, PADDING, eviction_policy="evict_first")
    x = as_logits(raw, y_ptr)
    peak = tl.maximum(tl.max(x), LOWEST)
    word = _pack(peak, tl.sum(exp_for_sum(x - peak)))  # a peak of 0 comes with a total of 1 or more
    tl.atomic_xchg(slots_ptr + part, word, sem="relaxed")
    return raw, word


@triton.jit
def _post_gradient_sum(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, slots_ptr: tl.tensor, part: tl.tensor, body: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    cols = part * BLOCK_N + tl.arange(0, BLOCK_N)
    dy = tl.load(dy_ptr + cols, cols < body, 0.0, eviction_policy="evict_first")
    y = tl.load(y_ptr + cols, cols < body, 0.0, eviction_policy="evict_first")
    word = _pack(tl.full([], 1.0, tl.float32), tl.sum(gradient_terms(dy, y, LOG)))
    tl.atomic_xchg(slots_ptr + part, word, sem="relaxed")
    return dy, y, word


@triton.jit(
    do_not_specialize=["n_parts", "n_rows", "x_group_stride", "x_row_stride", "y_group_stride", "y_row_stride"]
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
    body, ends, end_mask = cut_row(offset, width, ALIGN)
    if PEEL:
        loose = as_logits(tl.load(x_ptr + ends, end_mask, PADDING), y_ptr)

    raw, word = _post_statistics(x_ptr, y_ptr, slots_ptr, part, body, BLOCK_N)
    words, missing = _await_parts(slots_ptr, n_parts, THREADS, PATIENCE)
    lanes = tl.arange(0, THREADS)
    if missing > 0:
        # Its own part comes last, so that only one part is in registers at a time.
        for step in range(n_parts):
            other = (part + 1 + step) % n_parts
            raw, word = _post_statistics(x_ptr, y_ptr, slots_ptr, other, body, BLOCK_N)
            words = tl.where(lanes == other, word, words)

    peaks, totals = _unpack(words)
    peak, total = merge_statistics(tl.where(lanes < n_parts, peaks, LOWEST), totals, 0)
    peak, total = tl.max(peak), tl.sum(total)
    if PEEL:
        raised = tl.maximum(peak, tl.max(loose))
        total = total * exp_for_sum(peak - raised) + tl.sum(exp_for_sum(loose - raised))
        peak = raised
        tl.store(y_ptr + ends, normalize(loose, peak, total, LOG), end_mask & (part == 0))
    cols = part * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(y_ptr + cols, normalize(as_logits(still_packed(raw, width), y_ptr), peak, total, LOG), cols < body)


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
    body, ends, end_mask = cut_row(offset, width, ALIGN)
    if PEEL:
        loose_dy = tl.load(dy_ptr + ends, end_mask, 0.0)
        loose_y = tl.load(y_ptr + ends, end_mask, 0.0)

    dy, y, word = _post_gradient_sum(dy_ptr, y_ptr, slots_ptr, part, body, LOG, BLOCK_N)
    words, missing = _await_parts(slots_ptr, n_parts, THREADS, PATIENCE)
    if missing > 0:
        for step in range(n_parts):
            other = (part + 1 + step) % n_parts
            dy, y, word = _post_gradient_sum(dy_ptr, y_ptr, slots_ptr, other, body, LOG, BLOCK_N)
            words = tl.where(tl.arange(0, THREADS) == other, word, words)

    _, sums = _unpack(words)
    row_sum = tl.sum(sums)
    if PEEL:
        row_sum += tl.sum(gradient_terms(loose_dy, loose_y, LOG))
        tl.store(dx_ptr + ends, input_gradient(loose_dy, loose_y, row_sum, LOG), end_mask & (part == 0))
    cols = part * BLOCK_N + tl.arange(0, BLOCK_N)
    dx = input_gradient(still_packed(dy, width), still_packed(y, width), row_sum, LOG)
    tl.store(dx_ptr + cols, dx, cols < body)


class Cooperative(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        if not overflows_cache(launch):
            return "one program and its share of L2 can hold a row"
        config = self.configs(launch)[0]
        if _count_parts(launch, config) > min(_threads(launch, config), launch.profile.cores):
            return "a row has more parts than can run together"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_N": 8192, "PATIENCE": 64}, num_warps=4)]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        block_n = config.meta["BLOCK_N"]
        loaded = sum(dtype.itemsize for dtype in launch.dtypes[:-1])
        return Footprint(held=block_n * max(4, loaded), temporary=block_n * 4)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_parts, threads = _count_parts(launch, config), _threads(launch, config)
        if n_parts > threads:
            raise LaunchLimitError(f"{threads} threads cannot poll {n_parts} parts")
        slots = TensorInfo.dense([count_rows(launch) * n_parts], torch.int64)
        program = bind(
            cooperative_backward if launch.kernel.backward else cooperative_forward,
            slots.shape,
            [*tensor_infos(launch), slots],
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
