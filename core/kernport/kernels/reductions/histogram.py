"""A privatized histogram: one pass counts into several copies of the bins, and a second adds the copies.

The input is read once, and once more if the range is the data's. The counts are whole numbers, so no
order of additions changes them.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.reductions.combiners import nan_max, nan_min
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import WalkSchedule, has_vector_loads, widen
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.symbolic.numbers import as_float
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

# `tl.histogram` spends instructions on every bin for each element. Past this many, an atomic costs less.
_MAX_LOCAL_BINS = 512
_MAX_COPIES = 1024


@triton.jit(do_not_specialize=["n_tiles"])
def find_range(
    x_ptr: tl.tensor, range_ptr: tl.tensor, n_tiles: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores each tile's minimum and maximum. The range of those pairs is the range of x."""
    first = widen(tl.load(x_ptr))
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        least = tl.zeros([BLOCK], first.dtype) + first
        most = least
        for block in range(tile, tl.cdiv(tl.cast(width, INDEX), BLOCK), n_tiles):
            offsets = tl.cast(block, INDEX) * BLOCK + tl.arange(0, BLOCK)
            x = tl.where(offsets < width, widen(tl.load(x_ptr + offsets, offsets < width, 0)), first)
            least, most = nan_min(least, x), nan_max(most, x)
        tl.store(range_ptr + 2 * tile, tl.reduce(least, 0, nan_min))
        tl.store(range_ptr + 2 * tile + 1, tl.reduce(most, 0, nan_max))


@triton.jit
def _find_bins(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, n_bins: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each element's bin, by PyTorch's sequence of roundings, and whether it counts. If not, the bin is 0."""
    is_inside = (x >= low) & (x <= high)
    scaled = (tl.where(is_inside, x, low) - low) * n_bins.to(x.dtype)
    if x.dtype.is_floating():
        position = tl.div_rn(scaled, tl.broadcast_to(high - low, x.shape))
        # A constant too large to be widened by 1 leaves 0 / 0. It lies in the middle.
        position = tl.where(position == position, position, (n_bins // 2).to(tl.float32))
    else:
        position = scaled // (high - low)
    # The upper edge belongs to the last bin. The clamp also keeps an overflow within the bins.
    bins = tl.minimum(tl.minimum(tl.maximum(position, 0), n_bins.to(x.dtype)).to(n_bins.dtype), n_bins - 1)
    return tl.where(is_inside, bins, 0), is_inside


@triton.jit
def load_range(
    range_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The data's range if it was found, else the given one. An empty range is widened by 1."""
    if range_ptr is not None:
        least, most = tl.load(range_ptr), tl.load(range_ptr + 1)
    else:
        least, most = tl.cast(low, DTYPE), tl.cast(high, DTYPE)
    margin = (least == most).to(DTYPE)
    return least - margin, most + margin


@triton.jit
def load_bins(
    x_ptr: tl.tensor, block: tl.tensor, width: tl.tensor, low: tl.tensor, high: tl.tensor, n_bins: tl.tensor,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    offsets = tl.cast(block, INDEX) * BLOCK + tl.arange(0, BLOCK)
    x = widen(tl.load(x_ptr + offsets, offsets < width, 0)).to(low.dtype)
    bins, is_inside = _find_bins(x, low, high, tl.cast(n_bins, INDEX))
    return bins, is_inside & (offsets < width)


@triton.jit(do_not_specialize=["n_tiles", "n_copies", "n_bins", "low", "high"])
def count_bins(
    x_ptr: tl.tensor, range_ptr: tl.tensor, counts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_copies: tl.tensor, n_bins: tl.tensor, width: tl.tensor,
    low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr, LOCAL_BINS: tl.constexpr, ANY_MASKS: tl.constexpr,
    BLOCK: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """With `LOCAL_BINS`, a tile counts on chip and stores its own copy. Otherwise it adds to a shared one."""
    least, most = load_range(range_ptr, low, high, DTYPE)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        copy_ptr = counts_ptr + tile % n_copies * n_bins
        if LOCAL_BINS:
            counts, ignored = tl.zeros([LOCAL_BINS], tl.int32), tl.zeros([BLOCK], tl.int32)
        for block in range(tile, tl.cdiv(tl.cast(width, INDEX), BLOCK), n_tiles):
            bins, is_counted = load_bins(x_ptr, block, width, least, most, n_bins, BLOCK, INDEX)
            if LOCAL_BINS:  # Triton 3.2's histogram takes no mask
                counts += tl.histogram(tl.where(is_counted, bins, 0).to(tl.int32), LOCAL_BINS)
                ignored += 1 - is_counted.to(tl.int32)
            else:
                ones = is_counted.to(counts_ptr.dtype.element_ty)
                tl.atomic_add(copy_ptr + bins, ones, is_counted if ANY_MASKS else None, sem="relaxed")
        if LOCAL_BINS:
            slots = tl.arange(0, LOCAL_BINS)
            tl.store(copy_ptr + slots, counts - tl.where(slots == 0, tl.sum(ignored, 0), 0), slots < n_bins)


@triton.jit(do_not_specialize=["n_tiles", "n_copies"])
def add_copies(
    counts_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_copies: tl.tensor, n_bins: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        bins = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = tl.zeros([BLOCK_ROWS, BLOCK_N], INDEX)
        for first in range(0, n_copies, BLOCK_ROWS):
            copies = (first + tl.arange(0, BLOCK_ROWS)[:, None]).to(INDEX)
            mask = (copies < n_copies) & (bins[None, :] < n_bins)
            acc += tl.load(counts_ptr + copies * n_bins + bins[None, :], mask, 0).to(INDEX)
        total = tl.sum(acc, 0)
        tl.store(
            y_ptr + bins,
            total.to(tl.float32) if y_ptr.dtype.element_ty.is_floating() else total,
            bins < n_bins,
        )


def _range_arguments(launch: Launch) -> dict[str, Any]:
    low, high = launch.scalars["min"], launch.scalars["max"]
    if launch.tensor("x").dtype.is_floating_point:
        return {"low": as_float(low), "high": as_float(high), "DTYPE": tl.float32}
    # A 64-bit division takes several times as long, so it is used only where the range needs it.
    is_narrow = launch.tensor("x").dtype != torch.int64 and not launch.tensors["range"]
    is_narrow = is_narrow and max(abs(low), abs(high), (high - low) * launch.sizes["bins"]) < 2**31
    return {"low": low, "high": high, "DTYPE": tl.int32 if is_narrow else tl.int64}


def _count_tiles(launch: Launch, config: Config, per_core: int = 8) -> int:
    """Enough to fill the cores, and for a tile's counts to fit an int32."""
    width, profile = launch.sizes["width"], launch.profile
    wanted = max(profile.memory_model.programs(profile.cores, per_core), ceil_div(width, 2**30))
    return min(wanted, ceil_div(width, config.meta["BLOCK"]))


def _bind_range(launch: Launch, config: Config, bind: Bind) -> Runner:
    """The runner takes x and the range."""
    found, n_tiles = launch.tensor("range"), _count_tiles(launch, config)
    pairs = TensorInfo.dense([2 * n_tiles], found.dtype)

    def bind_pass(x: TensorInfo, y: TensorInfo, n_tiles: int) -> Runner:
        grid, loop_args = limited_grid(launch, config, n_tiles)
        return bind(find_range, grid, [x, y], **loop_args, width=x.span, INDEX=index_type(launch))

    of_tiles, of_pairs = bind_pass(launch.tensor("x"), pairs, n_tiles), bind_pass(pairs, found, 1)
    allocate = bind.allocator(pairs)

    def run(x: Any, found: Any) -> None:
        of_tiles(x, pairs := allocate())
        of_pairs(pairs, found)

    return run


def _shared_copies(launch: Launch, n_tiles: int) -> TensorInfo:
    """Tiles take turns at the copies, so that a frequent bin is no hot spot for the atomics."""
    width, n_bins = launch.sizes["width"], launch.sizes["bins"]
    # Not every scratchpad has atomics for integers. A float32 counts exactly up to 2^24.
    dtype, capacity = (torch.int32, 2**30) if has_vector_loads(launch) else (torch.float32, 2**23)
    n_copies = max(ceil_div(width, capacity), min(_MAX_COPIES, n_tiles, width // (8 * n_bins)))
    return TensorInfo.dense([n_copies, n_bins], dtype)


class Privatized(WalkSchedule):
    count_bins = count_bins
    copies_per_core = 8

    def local_bins(self, launch: Launch) -> int:
        """`LOCAL_BINS`. Counting on chip uses warp votes, which take as long whatever the contention."""
        if not has_vector_loads(launch) or launch.sizes["bins"] > _MAX_LOCAL_BINS:
            return 0
        return max(next_power_of_two(launch.sizes["bins"]), launch.profile.warp_size)

    def default_block(self, launch: Launch) -> int:
        if not self.local_bins(launch):
            return 1024
        if launch.sizes["width"] < 4 * 4096 * launch.cores:
            return 512
        return 4096 if self.local_bins(launch) <= 128 else 2048  # more bins leave fewer registers

    def configs(self, launch: Launch) -> list[Config]:
        # The warps merge their counts after each block, so a larger block gets no more of them.
        warps = min(4, launch.profile.max_warps) if self.local_bins(launch) else None
        return [replace(config, num_warps=warps) for config in super().configs(launch)]

    def intermediate_bytes(self, launch: Launch) -> int:
        return 96

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return 1, config.meta["BLOCK"]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        width, n_bins, block = launch.sizes["width"], launch.sizes["bins"], config.meta["BLOCK"]
        local_bins = self.local_bins(launch)
        n_tiles = _count_tiles(launch, config, self.copies_per_core) if local_bins else ceil_div(width, block)
        counts = (
            TensorInfo.dense([n_tiles, n_bins], torch.int32)
            if local_bins
            else _shared_copies(launch, n_tiles)
        )
        index = tl.int64 if counts.needs_int64 else index_type(launch)
        shared = {"n_copies": counts.shape[0], "n_bins": n_bins, "INDEX": index}
        grid, loop_args = limited_grid(launch, config, n_tiles)
        count = bind(
            self.count_bins, grid, [launch.tensor("x"), launch.tensors["range"], counts],
            **shared, **loop_args, **_range_arguments(launch), width=width, LOCAL_BINS=local_bins,
            BLOCK=block, ANY_MASKS=launch.profile.any_masks,
        )  # fmt: skip
        block_n = clamp_to_power_of_two(n_bins // launch.profile.cores, min(8, block), block)
        grid, loop_args = limited_grid(launch, config, ceil_div(n_bins, block_n))
        tile = {"BLOCK_ROWS": block // block_n, "BLOCK_N": block_n}
        add = bind(add_copies, grid, [counts, launch.tensor("y")], **shared, **loop_args, **tile)
        find = _bind_range(launch, config, bind) if launch.tensors["range"] else None
        allocate = bind.allocator(counts)

        def run(x: Any, y: Any, found: Any) -> None:
            if find:
                find(x, found)
            counts = allocate() if local_bins else allocate().zero_()
            count(x, found, counts)
            add(counts, y)

        return run
