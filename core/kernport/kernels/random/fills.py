"""The random fills: one kernel, with a transform of Philox's words for each distribution."""

import triton
import triton.language as tl

from kernport.kernels.random import philox, runs
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=[*runs.VARY_WITH_SIZE, "shift", "last_success", "size_high", "size_low"])
def fill(
    p_ptr: tl.tensor, seed_ptr: tl.tensor, y_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, count: tl.tensor, width: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    p_r0: tl.tensor, p_r1: tl.tensor, p_r2: tl.tensor, p_c0: tl.tensor, p_c1: tl.tensor, p_c2: tl.tensor,
    y_r0: tl.tensor, y_r1: tl.tensor, y_r2: tl.tensor, y_c0: tl.tensor, y_c1: tl.tensor, y_c2: tl.tensor,
    DISTRIBUTION: tl.constexpr, BLOCK: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    shift: tl.tensor = None, scale: tl.tensor = None, least: tl.tensor = None, most: tl.tensor = None,
    last_success: tl.tensor = None, size_high: tl.tensor = None, size_low: tl.tensor = None,
) -> None:  # fmt: skip
    """`least` and `most` are values of the output's dtype, so that rounding keeps the bounds."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        index = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
        is_full = (tile + 1) * BLOCK <= count
        if DISTRIBUTION == "uniform":
            bits = philox.upper_bits(philox.random_words(seed_ptr, tile, 0, BLOCK), 24)
            values = shift + bits.to(tl.float32) * (2.0**-24 * scale)
        elif DISTRIBUTION == "normal":
            first, second, third, fourth = philox.draw(seed_ptr, tile, 0, BLOCK)
            z0, z1 = philox.normal_pairs(first, second)
            z2, z3 = philox.normal_pairs(third, fourth)
            values = shift + philox.interleaved(z0, z1, z2, z3) * scale
        elif DISTRIBUTION == "exponential":
            values = philox.exponentials(philox.random_words(seed_ptr, tile, 0, BLOCK)) * scale
        elif DISTRIBUTION == "random":
            values = shift + _offsets_in_range(seed_ptr, tile, size_high, size_low, BLOCK)
            if least is not None:
                values = values.to(tl.float32)
        else:
            trials = philox.upper_bits(philox.random_words(seed_ptr, tile, 0, BLOCK), 31)
            if p_ptr is None:
                values = trials <= last_success
            else:
                p_offsets = runs.run_offsets(
                    index, width, rows0, rows1, cols0, cols1, p_r0, p_r1, p_r2, p_c0, p_c1, p_c2, VECTOR
                )
                values = _succeeds(trials, runs.load_run(p_ptr + p_offsets, index, count, is_full), valid_ptr)
            values = values.to(tl.float32 if y_ptr.dtype.element_ty.is_floating() else tl.int32)
        if least is not None:
            values = tl.maximum(values, least)
        if most is not None:
            values = tl.minimum(values, most)
        y_offsets = runs.run_offsets(
            index, width, rows0, rows1, cols0, cols1, y_r0, y_r1, y_r2, y_c0, y_c1, y_c2, VECTOR
        )
        runs.store_run(y_ptr + y_offsets, values, index, count, is_full)


@triton.jit
def _offsets_in_range(
    seed_ptr: tl.tensor, tile: tl.tensor, size_high: tl.tensor, size_low: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """A fraction with at least 32 bits more than the range has leaves a bias below 2^-32, with no retry."""
    offsets = tl.zeros([1, BLOCK], tl.uint64)
    for plane in range(2 if size_high is None else 4):
        words = philox.random_words(seed_ptr, tile, plane, BLOCK)
        offsets = philox.scaled_down(offsets, words, size_high, size_low)
    return offsets.to(tl.int64, bitcast=True)


@triton.jit
def _succeeds(trials: tl.tensor, chances: tl.tensor, valid_ptr: tl.tensor) -> tl.tensor:
    chances = chances.to(tl.float32)
    if tl.min(((chances >= 0) & (chances <= 1)).to(tl.int32)) == 0:
        tl.store(valid_ptr, 0)
    return (chances == 1) | (trials < (tl.where(chances < 1, chances, 0) * 2.0**31).to(tl.int32))


class Fill(runs.Runs):
    """Writes each element once. Only a tensor of probabilities is read."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        layouts = [launch.tensors.get(name) for name in ("p", "seed", "y", "valid")]
        scalars = {**launch.scalars, "DISTRIBUTION": launch.kernel.op}
        run = self.bind_runs(launch, config, bind, fill, layouts, ("p", "y"), **scalars)
        if "p" not in launch.tensors:
            return lambda x, seed, y: run(None, seed, y, None)
        return lambda x, p, seed, y, valid: run(p, seed, y, None if valid is None else valid.fill_(1))
