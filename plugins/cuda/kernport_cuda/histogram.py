"""A histogram whose copies of the bins are in shared memory, one for each program."""

import triton
import triton.language as tl

from kernport import Bind, Config, Launch, Runner, next_power_of_two
from kernport.kernels.reductions.histogram import Privatized, load_bins, load_range
from kernport.kernels.tiles import count_turns, pick_tile
from kernport_cuda import shared_memory


@triton.jit(do_not_specialize=["n_tiles", "n_bins", "low", "high"])
def count_in_shared_memory(
    x_ptr: tl.tensor, range_ptr: tl.tensor, counts_ptr: tl.tensor,
    n_tiles: tl.tensor, n_bins: tl.tensor, width: tl.tensor, low: tl.tensor, high: tl.tensor,
    DTYPE: tl.constexpr, LOCAL_BINS: tl.constexpr,
    BLOCK: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    least, most = load_range(range_ptr, low, high, DTYPE)
    counts, slots = shared_memory.declare(LOCAL_BINS), tl.arange(0, LOCAL_BINS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        shared_memory.store(counts, slots, tl.zeros_like(slots))
        tl.debug_barrier()
        for block in range(tile, tl.cdiv(tl.cast(width, INDEX), BLOCK), n_tiles):
            bins, is_counted = load_bins(x_ptr, block, width, least, most, n_bins, BLOCK, INDEX)
            shared_memory.increment(counts, bins.to(tl.int32), is_counted)
        tl.debug_barrier()
        copy = shared_memory.load(counts, slots, tl.int32)
        tl.store(counts_ptr + tile * n_bins + slots, copy, slots < n_bins)
        tl.debug_barrier()


class Shared(Privatized):
    count_bins = count_in_shared_memory
    copies_per_core = 4

    def cannot(self, launch: Launch) -> str | None:
        return "the bins exceed shared memory" if launch.sizes["bins"] > shared_memory.MAX_WORDS else None

    def local_bins(self, launch: Launch) -> int:
        """At least 1024, so that small counts of bins share a binary."""
        return max(next_power_of_two(launch.sizes["bins"]), 1024)

    def configs(self, launch: Launch) -> list[Config]:
        block = 1024 if launch.sizes["width"] < 4096 * launch.cores else 4096
        return [Config(meta={"BLOCK": block, "PROGRAMS_PER_CORE": 0}, num_warps=8)]

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return super().prepare(launch, shared_memory.with_full_tile(launch, config), bind)
