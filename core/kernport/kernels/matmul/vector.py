"""A vector `a` times a matrix `b`. Each element is used once, so matrix units would not help."""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.matmul.finishing import layouts, product_arguments
from kernport.kernels.matmul.operands import hinted, is_transposed, vector_of
from kernport.kernels.matmul.parts import bind_in_parts, cut_depth
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_PROGRAMS_PER_SM = 4
_LEAST_STEPS_A_PART = 8
_SHORT_ROW_BYTES = 256
_SMALL_BYTES_A_CORE = 64 * 1024


@triton.jit(do_not_specialize=["n_tiles", "part_steps"])
def multiply_vector(
    a_ptr: tl.tensor, b_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, part_steps: tl.tensor, n_cols: tl.tensor, depth: tl.tensor,
    a_stride: tl.tensor, b_row_stride: tl.tensor, b_col_stride: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr,
    EVICT: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    height, width, row_step, col_step = hinted(depth, n_cols, b_row_stride, b_col_stride, TRANSPOSED, VECTOR)
    across = tl.cdiv(n_cols, BLOCK_N)
    # A tile's last axis runs along memory.
    AXIS: tl.constexpr = 1 if TRANSPOSED else 0
    near = tl.expand_dims(tl.arange(0, BLOCK_K), 1 - AXIS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        part, results = tile // across, tile % across * BLOCK_N + tl.arange(0, BLOCK_N)
        cols = tl.expand_dims(results, AXIS)
        lanes = tl.zeros([BLOCK_N if TRANSPOSED else BLOCK_K, BLOCK_K if TRANSPOSED else BLOCK_N], tl.float32)
        for step in range(tl.minimum(part_steps, tl.cdiv(depth, BLOCK_K) - part * part_steps)):
            rows = (part * part_steps + step) * BLOCK_K + near
            mask = (rows < height) & (cols < width)
            b = tl.load(b_ptr + rows * row_step + cols * col_step, mask, 0.0, eviction_policy=EVICT)
            lanes += b.to(tl.float32) * load_wide(a_ptr + rows * a_stride, rows < height)
        tl.store(y_ptr + part * n_cols + results, tl.sum(lanes, AXIS), results < n_cols)


class Streamed(Schedule):
    """It takes any call."""

    config_keys = powers_of_two("BLOCK_N", "BLOCK_K") | {"PARTS": ConfigKey()}

    def configs(self, launch: Launch) -> list[Config]:
        b, profile, (depth, columns) = launch.tensor("b"), launch.profile, launch.tensor("b").shape[1:]
        model = launch.memory_model
        wanted = model.programs(profile.cores, _PROGRAMS_PER_SM)
        if is_transposed(b):
            # One warp can take a small tile of short rows, and sum them without a barrier.
            is_short = model.has_threads and depth * b.dtype.itemsize <= _SHORT_ROW_BYTES
            elements = (4096 if is_short else 8192) // b.dtype.itemsize
            block_k = min(next_power_of_two(depth), elements // 2)
            block_n = min(elements // block_k, next_power_of_two(columns))
        else:
            # A small matrix would fill few cores in wide tiles, and splitting it costs a second launch.
            is_small = model.has_threads and b.span * b.dtype.itemsize <= _SMALL_BYTES_A_CORE * profile.cores
            block_n = min(next_power_of_two(columns), (32 if is_small else 256) // b.dtype.itemsize)
            block_k = min(16384 // b.dtype.itemsize // block_n, next_power_of_two(depth))
        parts = min(wanted // ceil_div(columns, block_n), depth // (_LEAST_STEPS_A_PART * block_k))
        meta = {"BLOCK_N": block_n, "BLOCK_K": block_k, "PARTS": max(1, parts), "CACHE_HINTS": False}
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
        n_parts, part_steps = cut_depth(launch, config)
        n_tiles = n_parts * ceil_div(launch.sizes["columns"], config.meta["BLOCK_N"])
        grid, loop_args = limited_grid(launch, config, n_tiles)
        # What the cache could not keep anyway need not push other data out.
        streams = config.meta["CACHE_HINTS"] and 2 * b.span * b.dtype.itemsize > launch.profile.cache_bytes

        def bind_sums(sums: TensorInfo) -> Runner:
            return bind(
                multiply_vector,
                grid,
                [*layouts(launch, "a", "b"), sums],
                **product_arguments(launch),
                **loop_args,
                part_steps=part_steps,
                a_stride=a.strides[2],
                b_row_stride=b.strides[1],
                b_col_stride=b.strides[2],
                TRANSPOSED=is_transposed(b),
                VECTOR=vector_of(b),
                EVICT="evict_first" if streams else "",
            )

        if n_parts > 1:
            return bind_in_parts(launch, config, bind, n_parts, bind_sums)
        multiply = bind_sums(launch.tensor("y"))
        return lambda matrix, vector, y: multiply(vector, matrix, y)
