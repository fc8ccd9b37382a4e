"""dropout and its backward, which are the same pass over different tensors."""

import triton
import triton.language as tl

from kernport.kernels.random import philox, runs
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=[*runs.VARY_WITH_SIZE, "last_dropped"])
def dropout(
    x_ptr: tl.tensor, seed_ptr: tl.tensor, mask_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, count: tl.tensor, last_dropped: tl.tensor, scale: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    mask_r0: tl.tensor, mask_r1: tl.tensor, mask_r2: tl.tensor,
    mask_c0: tl.tensor, mask_c1: tl.tensor, mask_c2: tl.tensor,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        index = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        xs = x_ptr + runs.run_offsets(
            index, width, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
        )
        masks = None
        if mask_ptr is not None:
            # Longer vectors than x's would put the mask in other threads, by way of shared memory.
            length: tl.constexpr = min(BLOCK, 128 // x_ptr.dtype.element_ty.primitive_bitwidth)
            masks = mask_ptr + runs.run_offsets(
                tl.max_contiguous(tile * BLOCK + tl.arange(0, BLOCK)[None, :], [1, length]), width,
                rows0, rows1, cols0, cols1, mask_r0, mask_r1, mask_r2, mask_c0, mask_c1, mask_c2, VECTOR,
            )  # fmt: skip
        # With a branch at each access, full tiles would compute the last tile's bounds too.
        if (tile + 1) * BLOCK <= count:
            _drop(xs, seed_ptr, masks, y_ptr, tile, index, count, last_dropped, scale, True)
        else:
            _drop(xs, seed_ptr, masks, y_ptr, tile, index, count, last_dropped, scale, False)


@triton.jit
def _drop(
    xs: tl.tensor, seed_ptr: tl.tensor, masks: tl.tensor, y_ptr: tl.tensor, tile: tl.tensor, index: tl.tensor,
    count: tl.tensor, last_dropped: tl.tensor, scale: tl.tensor, IS_FULL: tl.constexpr,
) -> None:  # fmt: skip
    """With a seed it draws the mask, and stores it if asked to. Without one it loads the mask."""
    if seed_ptr is None:
        is_kept = runs.load_run(masks, index, count, IS_FULL) != 0
    else:
        is_kept = philox.upper_bits(philox.random_words(seed_ptr, tile, 0, index.numel), 31) > last_dropped
    # ptxas moves this above the draw for a full tile. For a partial one that would cost 30 registers.
    x = runs.load_run(xs, index, count, IS_FULL)
    if seed_ptr is not None and masks is not None:
        runs.store_run(masks, is_kept, index, count, IS_FULL)
    runs.store_run(y_ptr + index, x.to(tl.float32) * tl.where(is_kept, scale, 0.0), index, count, IS_FULL)


class Dropout(runs.Runs):
    """One read and one write. Drawing the mask again hides behind those; loading it would add a byte."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        layouts = [launch.tensors[name] for name in ("x", "seed", "mask", "y")]
        run = self.bind_runs(launch, config, bind, dropout, layouts, ("x", "mask"), **launch.scalars)
        return run if launch.kernel.backward else lambda x, seed, y, mask: run(x, seed, mask, y)
