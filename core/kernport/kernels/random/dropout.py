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
    """With a seed it draws the mask, and stores it if asked to. Without one it loads the mask."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        index = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        is_full = (tile + 1) * BLOCK <= count
        x_offsets = runs.run_offsets(
            index, width, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
        )
        x = runs.load_run(x_ptr + x_offsets, index, count, is_full)
        if seed_ptr is None:
            mask_offsets = runs.run_offsets(
                index, width, rows0, rows1, cols0, cols1,
                mask_r0, mask_r1, mask_r2, mask_c0, mask_c1, mask_c2, VECTOR,
            )  # fmt: skip
            is_kept = runs.load_run(mask_ptr + mask_offsets, index, count, is_full) != 0
        else:
            is_kept = philox.upper_bits(philox.random_words(seed_ptr, tile, 0, BLOCK), 31) > last_dropped
            if mask_ptr is not None:
                runs.store_run(mask_ptr + index, is_kept, index, count, is_full)
        runs.store_run(y_ptr + index, x.to(tl.float32) * tl.where(is_kept, scale, 0.0), index, count, is_full)


class Dropout(runs.Runs):
    """One read and one write. Drawing the mask again hides behind those; loading it would add a byte."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        layouts = [launch.tensors[name] for name in ("x", "seed", "mask", "y")]
        run = self.bind_runs(launch, config, bind, dropout, layouts, ("x", "mask"), **launch.scalars)
        return run if launch.kernel.backward else lambda x, seed, y, mask: run(x, seed, mask, y)
