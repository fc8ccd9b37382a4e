"""One program a row, with as much of the row in registers as they hold.

A row is `HELD` equal tiles, so a width between two powers of two wastes few lanes. What lies beyond them is
streamed: read once for the statistics, and again, backwards, from L2. Memory sees each byte once as long as
the streamed parts of all running programs fit in L2, and the configs pick the occupancy to that end.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule, ceil_div, next_power_of_two
from kernport.kernels.rows import count_rows, row_tensors
from kernport.kernels.softmaxes.formulas import (
    LOWEST,
    PADDING,
    as_logits,
    exp_for_sum,
    gradient_sum_bytes,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    total_terms,
)
from kernport.kernels.vectors import (
    body_start,
    cannot_vectorize,
    peel_row,
    row_offset,
    still_packed,
    vector_arguments,
    vector_columns,
)
from kernport.tuning import ConfigKey, powers_of_two

MIN_WIDTH = 513
_MAX_NARROW_WIDTH = 16384
_MAX_UNSHARED_WIDTH = 32768  # up to here, a second launch costs more than idle SMs do
# L2 is two halves, and a line that is read from both sides takes room in each.
_USABLE_CACHE_SHARE = 0.62


@triton.jit(do_not_specialize=["n_rows", "x_group_stride", "x_row_stride", "y_group_stride", "y_row_stride"])
def resident_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, HELD: tl.constexpr, STREAMS: tl.constexpr,
    VECTOR: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    DROP: tl.constexpr = "evict_first" if STREAMS else ""
    BYPASS: tl.constexpr = ".cs" if STREAMS else ""
    offset = row_offset(tl.program_id(0), n_rows, x_group_stride, x_row_stride)
    x_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(tl.program_id(0), n_rows, y_group_stride, y_row_stride), ALIGN)
    body, ends, end_mask = peel_row(offset, width, ALIGN)
    cols = vector_columns(BLOCK_N, VECTOR)
    n_blocks = tl.cdiv(body, BLOCK_N)
    if PEEL:
        loose = as_logits(tl.load(x_ptr + ends, end_mask, PADDING), y_ptr)

    peaks = tl.full([BLOCK_N // VECTOR, 1], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_N // VECTOR, 1], tl.float32)
    if STREAMS:
        at = HELD * BLOCK_N + cols
        ahead = tl.load(x_ptr + at, at < body, PADDING, eviction_policy="evict_last")
        for block in range(HELD + 1, n_blocks + 1):
            x = as_logits(ahead, y_ptr)
            at = block * BLOCK_N + cols
            ahead = tl.load(x_ptr + at, at < body, PADDING, eviction_policy="evict_last")
            raised = tl.maximum(peaks, tl.max(x, 1, keep_dims=True))
            totals = totals * exp_for_sum(peaks - raised) + tl.sum(exp_for_sum(x - raised), 1, keep_dims=True)
            peaks = raised

    held = ()  # type: tuple[tl.tensor, ...]
    highest = peaks
    for tile in tl.static_range(HELD):
        at = tile * BLOCK_N + cols
        held = held + (as_logits(tl.load(x_ptr + at, at < body, PADDING, eviction_policy=DROP), y_ptr),)
        highest = tl.maximum(highest, tl.max(held[tile], 1, keep_dims=True))
    peak = tl.max(highest)
    if PEEL:
        peak = tl.maximum(peak, tl.max(loose))
    if STREAMS:
        totals *= exp_for_sum(peaks - peak)
    for tile in tl.static_range(HELD):
        totals += tl.sum(total_terms(held[tile], peak, LOG), 1, keep_dims=True)
    total = tl.sum(totals)
    if PEEL:
        total += tl.sum(tl.exp(loose - peak))
        tl.store(y_ptr + ends, normalize(loose, peak, total, LOG), end_mask)

    for tile in tl.static_range(HELD):
        at = tile * BLOCK_N + cols
        tl.store(y_ptr + at, normalize(held[tile], peak, total, LOG), at < body, cache_modifier=BYPASS)
    if STREAMS:
        at = (n_blocks - 1) * BLOCK_N + cols
        ahead = tl.load(x_ptr + at, at < body, eviction_policy=DROP)
        for step in range(n_blocks - HELD):
            x = as_logits(ahead, y_ptr)
            at = (n_blocks - 1 - step) * BLOCK_N + cols
            ahead = tl.load(x_ptr + at - BLOCK_N, at >= (HELD + 1) * BLOCK_N, eviction_policy=DROP)
            tl.store(y_ptr + at, normalize(x, peak, total, LOG), at < body, cache_modifier=BYPASS)


@triton.jit(
    do_not_specialize=[
        "n_rows", "dy_group_stride", "dy_row_stride", "y_group_stride", "y_row_stride",
        "dx_group_stride", "dx_row_stride",
    ]
)  # fmt: skip
def resident_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, HELD: tl.constexpr, STREAMS: tl.constexpr,
    VECTOR: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    DROP: tl.constexpr = "evict_first" if STREAMS else ""
    BYPASS: tl.constexpr = ".cs" if STREAMS else ""
    row = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows written are still in L2
    offset = row_offset(row, n_rows, dy_group_stride, dy_row_stride)
    dy_ptr += body_start(offset, ALIGN)
    y_ptr += body_start(row_offset(row, n_rows, y_group_stride, y_row_stride), ALIGN)
    dx_ptr += body_start(row_offset(row, n_rows, dx_group_stride, dx_row_stride), ALIGN)
    body, ends, end_mask = peel_row(offset, width, ALIGN)
    cols = vector_columns(BLOCK_N, VECTOR)
    n_blocks = tl.cdiv(body, BLOCK_N)
    if PEEL:
        loose_dy = tl.load(dy_ptr + ends, end_mask, 0.0)
        loose_y = tl.load(y_ptr + ends, end_mask, 0.0)

    sums = tl.zeros([BLOCK_N // VECTOR], tl.float32)
    if STREAMS:
        for block in range(HELD, n_blocks):
            at = block * BLOCK_N + cols
            dy = tl.load(dy_ptr + at, at < body, 0.0, eviction_policy="evict_last")
            y = tl.load(y_ptr + at, at < body, 0.0, eviction_policy="evict_last")  # dead code if LOG
            sums += tl.sum(gradient_terms(dy, y, LOG), 1)

    held_dy = ()  # type: tuple[tl.tensor, ...]
    held_y = ()  # type: tuple[tl.tensor, ...]
    for tile in tl.static_range(HELD):
        at = tile * BLOCK_N + cols
        held_dy = held_dy + (tl.load(dy_ptr + at, at < body, 0.0, eviction_policy=DROP),)
        held_y = held_y + (tl.load(y_ptr + at, at < body, 0.0, eviction_policy=DROP),)
        sums += tl.sum(gradient_terms(held_dy[tile], held_y[tile], LOG), 1)
    row_sum = tl.sum(sums)
    if PEEL:
        row_sum += tl.sum(gradient_terms(loose_dy, loose_y, LOG))
        tl.store(dx_ptr + ends, input_gradient(loose_dy, loose_y, row_sum, LOG), end_mask)

    for tile in tl.static_range(HELD):
        at = tile * BLOCK_N + cols
        if LOG and STREAMS:  # the sum had no use for y, which leaves its registers to dy
            y = tl.load(y_ptr + at, at < body, eviction_policy=DROP)
        else:
            y = still_packed(held_y[tile], width)
        dx = input_gradient(still_packed(held_dy[tile], width), y, row_sum, LOG)
        tl.store(dx_ptr + at, dx, at < body, cache_modifier=BYPASS)
    if STREAMS:
        for step in range(n_blocks - HELD):
            at = (n_blocks - 1 - step) * BLOCK_N + cols
            dy = tl.load(dy_ptr + at, at < body, eviction_policy=DROP)
            y = tl.load(y_ptr + at, at < body, eviction_policy=DROP)
            tl.store(dx_ptr + at, input_gradient(dy, y, row_sum, LOG), at < body, cache_modifier=BYPASS)


class Resident(Schedule):
    config_keys = powers_of_two("BLOCK_N") | {"HELD": ConfigKey()}

    def cannot(self, launch: Launch) -> str | None:
        if launch.sizes["width"] < MIN_WIDTH:
            return "the rows are too short for a warp each"
        if too_few_rows(launch):
            return "there are too few rows to fill the device"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        width, warp_size = launch.sizes["width"], launch.profile.warp_size
        if width <= _MAX_NARROW_WIDTH:
            # Three or four tiles, of which a thread takes eight elements each.
            block_n = max(next_power_of_two(width) // 4, 8 * warp_size)
            meta = {"BLOCK_N": block_n, "HELD": ceil_div(width, block_n)}
            return [Config(meta=meta, num_warps=block_n // (8 * warp_size))]
        # Two programs an SM hide each other's reductions, but keep twice as much waiting in L2.
        # A float32 tensor doubles the traffic, and then there is little left to hide.
        shared = _wide_config(launch, programs_per_sm=2)
        cached = _all_half(launch) and _cache_pressure(launch, shared, 2 * launch.profile.cores) <= 0.9
        if cached or not _streamed_columns(launch, shared):
            return [shared]
        return [_wide_config(launch, programs_per_sm=1)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        vector = vector_arguments(launch)["VECTOR"]
        return f"BLOCK_N must hold a vector of {vector}" if config.meta["BLOCK_N"] < vector else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"]}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        block_n = config.meta["BLOCK_N"]
        return Footprint(held=config.meta["HELD"] * block_n * _held_bytes(launch), temporary=block_n * 4)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return bind(
            resident_backward if launch.kernel.backward else resident_forward,
            (count_rows(launch),),
            row_tensors(launch),
            **vector_arguments(launch),
            LOG=is_log(launch),
            STREAMS=_streamed_columns(launch, config) > 0,
        )


def too_few_rows(launch: Launch) -> bool:
    """For one program a row, where a row is long enough to be worth sharing."""
    return launch.sizes["width"] > _MAX_UNSHARED_WIDTH and 4 * count_rows(launch) <= launch.profile.cores


def overflows_cache(launch: Launch) -> bool:
    """Whether the streamed parts would come from memory twice, even with one program an SM."""
    running = min(launch.profile.cores, count_rows(launch))
    return _cache_pressure(launch, _wide_config(launch, programs_per_sm=1), running) > 1


def _held_bytes(launch: Launch) -> int:
    return max(4, gradient_sum_bytes(launch)) if launch.kernel.backward else 4


def _all_half(launch: Launch) -> bool:
    return all(dtype.itemsize == 2 for dtype in launch.dtypes)


def _wide_config(launch: Launch, programs_per_sm: int) -> Config:
    """The most that a thread can hold in 64 registers, which is what 1024 threads an SM leave it."""
    profile, width = launch.profile, launch.sizes["width"]
    threads = profile.max_threads // programs_per_sm
    if launch.kernel.backward:
        per_thread = 32 // launch.dtypes[0].itemsize
        # Two half tensors need registers to unpack in, which a third pair of tiles would take.
        held = 2 if _all_half(launch) and not is_log(launch) else 3
    elif programs_per_sm == 2 and width <= 48 * threads:
        per_thread, held = 16, 3  # nothing is streamed, so no register goes to prefetching
    elif _all_half(launch) and programs_per_sm == 1:
        per_thread, held = 32, 1  # alone on its SM, a program needs long loads to keep memory busy
    else:
        per_thread, held = 16, 2
    block_n = threads * per_thread
    return Config(
        meta={"BLOCK_N": block_n, "HELD": min(held, ceil_div(width, block_n))},
        num_warps=threads // profile.warp_size,
        options={"maxnreg": 64},
    )


def _streamed_columns(launch: Launch, config: Config) -> int:
    return max(0, launch.sizes["width"] - int(config.meta["HELD"] * config.meta["BLOCK_N"]))


def _cache_pressure(launch: Launch, config: Config, programs: int) -> float:
    """The share of the usable L2 that so many running programs keep between their two passes."""
    reread_bytes = gradient_sum_bytes(launch) if launch.kernel.backward else launch.dtypes[0].itemsize
    waiting = _streamed_columns(launch, config) * reread_bytes * programs
    return waiting / max(1, _USABLE_CACHE_SHARE * launch.profile.cache_bytes)
