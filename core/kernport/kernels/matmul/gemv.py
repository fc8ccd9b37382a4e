"""GEMV: a vector `a` times a matrix `b`.

Each element of `b` is read once and used once, so this is memory-bound, and tensor cores would not help.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.matmul.epilogue import layouts, matmul_arguments
from kernport.kernels.matmul.operands import is_transposed, vector_width, with_alignment_hints
from kernport.kernels.matmul.split_k import bind_split_k, split_k_steps
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_PROGRAMS_PER_SM = 4
_MIN_STEPS_PER_SPLIT = 8
_SHORT_ROW_BYTES = 256
_SMALL_BYTES_PER_CORE = 64 * 1024


@triton.jit(do_not_specialize=["n_tiles", "steps_per_split"])
def gemv_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, steps_per_split: tl.tensor, N: tl.tensor, K: tl.tensor,
    a_stride: tl.tensor, b_row_stride: tl.tensor, b_col_stride: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr,
    EVICT: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    height, width, row_step, col_step = with_alignment_hints(
        K, N, b_row_stride, b_col_stride, TRANSPOSED, VECTOR
    )
    grid_n = tl.cdiv(N, BLOCK_N)
    # The tile's last axis is the contiguous one.
    AXIS: tl.constexpr = 1 if TRANSPOSED else 0
    offs_k = tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        split, offs_n = tile // grid_n, tile % grid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        cols = tl.expand_dims(offs_n, AXIS)
        acc = tl.zeros([BLOCK_N if TRANSPOSED else BLOCK_K, BLOCK_K if TRANSPOSED else BLOCK_N], tl.float32)
        for step in range(tl.minimum(steps_per_split, tl.cdiv(K, BLOCK_K) - split * steps_per_split)):
            rows = (split * steps_per_split + step) * BLOCK_K + offs_k
            mask = (rows < height) & (cols < width)
            b = tl.load(b_ptr + rows * row_step + cols * col_step, mask, 0.0, eviction_policy=EVICT)
            acc += b.to(tl.float32) * load_wide(a_ptr + rows * a_stride, rows < height)
        tl.store(y_ptr + split * N + offs_n, tl.sum(acc, AXIS), offs_n < N)


class Streamed(Schedule):
    """The schedule of mv. It takes any call."""

    config_keys = powers_of_two("BLOCK_N", "BLOCK_K") | {"PARTS": ConfigKey()}

    def configs(self, launch: Launch) -> list[Config]:
        b, profile, (k, n) = launch.tensor("b"), launch.profile, launch.tensor("b").shape[1:]
        model = launch.memory_model
        wanted = model.programs(profile.cores, _PROGRAMS_PER_SM)
        if is_transposed(b):
            # One warp can take a small tile of short rows, and reduce them without a barrier.
            is_short = model.has_threads and k * b.dtype.itemsize <= _SHORT_ROW_BYTES
            elements = (4096 if is_short else 8192) // b.dtype.itemsize
            block_k = min(next_power_of_two(k), elements // 2)
            block_n = min(elements // block_k, next_power_of_two(n))
        else:
            # Wide tiles of a small matrix would occupy few cores, and split-K costs a second launch.
            is_small = (
                model.has_threads and b.span * b.dtype.itemsize <= _SMALL_BYTES_PER_CORE * profile.cores
            )
            block_n = min(next_power_of_two(n), (32 if is_small else 256) // b.dtype.itemsize)
            block_k = min(16384 // b.dtype.itemsize // block_n, next_power_of_two(k))
        splits = min(wanted // ceil_div(n, block_n), k // (_MIN_STEPS_PER_SPLIT * block_k))
        meta = {"BLOCK_N": block_n, "BLOCK_K": block_k, "PARTS": max(1, splits), "CACHE_HINTS": False}
        return [Config(meta={**meta, "PROGRAMS_PER_CORE": model.grid_cap})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        meta, sizes = self.configs(launch)[0].meta, launch.sizes
        columns = max(meta["BLOCK_N"], sizes["columns"] // launch.profile.cores)
        return {"BLOCK_K": ceil_div(sizes["depth"], meta["PARTS"]), "BLOCK_N": columns}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_K" if is_transposed(launch.tensor("b")) else "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        sides = config.meta["BLOCK_K"], config.meta["BLOCK_N"]
        return sides[::-1] if is_transposed(launch.tensor("b")) else sides

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config) + config.meta["BLOCK_K"]
        return Footprint(
            held=4 * elements, temporary=8 * elements, loaded=launch.dtypes[0].itemsize * elements
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        a, b = launch.tensor("a"), launch.tensor("b")
        n_splits, steps_per_split = split_k_steps(launch, config)
        n_tiles = n_splits * ceil_div(launch.sizes["columns"], config.meta["BLOCK_N"])
        grid, loop_args = limited_grid(launch, config, n_tiles)
        # A matrix too large to stay in the cache should not evict other data.
        streams = config.meta["CACHE_HINTS"] and 2 * b.span * b.dtype.itemsize > launch.profile.cache_bytes

        def bind_main_loop(output: TensorInfo) -> Runner:
            return bind(
                gemv_kernel,
                grid,
                [*layouts(launch, "a", "b"), output],
                **matmul_arguments(launch),
                **loop_args,
                steps_per_split=steps_per_split,
                a_stride=a.strides[2],
                b_row_stride=b.strides[1],
                b_col_stride=b.strides[2],
                TRANSPOSED=is_transposed(b),
                VECTOR=vector_width(b),
                EVICT="evict_first" if streams else "",
            )

        if n_splits > 1:
            return bind_split_k(launch, config, bind, n_splits, bind_main_loop)
        matmul = bind_main_loop(launch.tensor("y"))
        return lambda matrix, vector, y: matmul(vector, matrix, y)
