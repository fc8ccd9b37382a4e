"""The tiled product: each program sums one tile of the result over the depth, or over a part of it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.dots import dot, rounds_to_tf32
from kernport.kernels.matmul.finishing import bind_with_terms, finish_sums, layouts, product_arguments
from kernport.kernels.matmul.operands import (
    after_packing,
    has_wide_loads,
    hinted,
    is_transposed,
    vector_of,
    with_packed_operands,
)
from kernport.kernels.matmul.parts import bind_in_parts, cut_depth
from kernport.kernels.matmul.tiling import Tiling, choose_tiling
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

__all__ = ["Tiled", "accumulate", "choose_precision", "place_tile"]

_MOST_STAGES = 4


@triton.jit
def place_tile(
    tile: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Which matrix the tile is in, and its first row and column.

    Tiles go down a band of `GROUP_M` before they move right, so those that run together share both operands.
    """
    down, across = tl.cdiv(n_rows, BLOCK_M), tl.cdiv(n_cols, BLOCK_N)
    matrix = tile // (down * across)
    in_matrix = tile - matrix * down * across
    band_top = in_matrix // (GROUP_M * across) * GROUP_M
    in_band, height = in_matrix - band_top * across, tl.minimum(down - band_top, GROUP_M)
    return matrix, (band_top + in_band % height) * BLOCK_M, in_band // height * BLOCK_N


@triton.jit
def deal_to_chiplets(program: tl.tensor, n_tiles: tl.tensor, CHIPLETS: tl.constexpr) -> tl.tensor:
    """Programs go to the chiplets in turn. This gives each chiplet an unbroken run of tiles, so that
    neighbours find their shared operands in its cache."""
    chiplet = program % CHIPLETS
    run_start = chiplet * (n_tiles // CHIPLETS) + tl.minimum(chiplet, n_tiles % CHIPLETS)
    return run_start + program // CHIPLETS


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`sums + a @ b` in float32, with the `PRECISION` from `choose_precision`."""
    if PRECISION == "widened":
        return dot(a.to(tl.float16), b.to(tl.float16), sums, False)
    elif PRECISION == "promoted":
        return tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    elif PRECISION == "stepwise":  # Triton would turn a plain sum back into one chain
        return sums - dot(a, b, None, False) * -1.0
    elif PRECISION == "rounded":
        return tl.dot(a, b, sums, input_precision="tf32")
    else:
        return dot(a, b, sums, PRECISION == "tf32")


@triton.jit(do_not_specialize=["n_tiles", "part_steps"])
def multiply_tiles(
    a_ptr: tl.tensor, b_ptr: tl.tensor, bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_parts: tl.tensor, part_steps: tl.tensor,
    n_rows: tl.tensor, n_cols: tl.tensor, depth: tl.tensor,
    a_batch_stride: tl.tensor, a_row_stride: tl.tensor, a_col_stride: tl.tensor,
    b_batch_stride: tl.tensor, b_row_stride: tl.tensor, b_col_stride: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, EVEN: tl.constexpr,
    A_VECTOR: tl.constexpr, B_VECTOR: tl.constexpr, Y_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    DOMAINS: tl.constexpr = 1,
) -> None:  # fmt: skip
    """`DOMAINS` counts the chiplets, on a device where each has a cache of its own."""
    a_height, a_width, a_row_step, a_col_step = hinted(
        n_rows, depth, a_row_stride, a_col_stride, A_TRANSPOSED, A_VECTOR
    )
    b_height, b_width, b_row_step, b_col_step = hinted(
        depth, n_cols, b_row_stride, b_col_stride, B_TRANSPOSED, B_VECTOR
    )
    y_width, near = known_multiple(n_cols, Y_VECTOR), tl.arange(0, BLOCK_K).to(INDEX)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        if DOMAINS > 1:
            tile = deal_to_chiplets(tile, n_tiles, DOMAINS)
        matrix, top, left = place_tile(tile, n_rows, n_cols, BLOCK_M, BLOCK_N, GROUP_M)
        batch, part = matrix // n_parts, matrix % n_parts
        rows, cols = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
        a_at = (
            batch * known_multiple(a_batch_stride, A_VECTOR) + rows * a_row_step + near[None, :] * a_col_step
        )
        b_at = (
            batch * known_multiple(b_batch_stride, B_VECTOR) + near[:, None] * b_row_step + cols * b_col_step
        )
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(tl.minimum(part_steps, tl.cdiv(depth, BLOCK_K) - part * part_steps)):
            first = (part * part_steps + step) * BLOCK_K
            in_a, in_b = rows < a_height, cols < b_width
            if not EVEN:
                in_a = in_a & (first + near[None, :] < a_width)
                in_b = in_b & (first + near[:, None] < b_height)
            a = tl.load(a_ptr + first * a_col_step + a_at, in_a, 0.0)
            b = tl.load(b_ptr + first * b_row_step + b_at, in_b, 0.0)
            sums = accumulate(a, b, sums, PRECISION)
        y = finish_sums(
            sums, rows, cols, n_rows, y_width, bias_ptr, a_scale_ptr, b_scale_ptr,
            bias_row_stride, bias_col_stride, alpha, beta, BIAS, A_SCALE, B_SCALE, LIMIT,
        )  # fmt: skip
        y_at = ((batch * n_rows + rows) * n_parts + part) * y_width + cols
        tl.store(y_ptr + y_at, y.to(y_ptr.dtype.element_ty), (rows < n_rows) & (cols < y_width))


def choose_precision(launch: Launch) -> str:
    """How `accumulate` is to multiply this call's operands, as they are after any packing.

    "plain": as they are, into the sums.
    "tf32": rounded to TF32 first. "rounded": likewise, but packing has done that.
    "stepwise": each step by itself, for a GPU adds float32 in one chain, whose error grows with the depth.
    "promoted": fp8 units keep fewer bits than float32, so their sums move to float32 after each step.
    "widened": fp8 as float16, for a float32 result.
    """
    is_chained = launch.tensor("a").dtype == torch.float32 and launch.memory_model.has_threads
    if launch.scalars.get("is_rounded"):
        return "rounded"
    if launch.tensor("a").dtype.itemsize > 1 or launch.scalars["fast_accumulation"]:
        return "tf32" if rounds_to_tf32(launch) else "stepwise" if is_chained else "plain"
    return "widened" if launch.tensor("y").dtype == torch.float32 else "promoted"


class Tiled(Schedule):
    """The schedule of mm, bmm, addmm and scaled_mm. It takes any call.

    The launch has `a` [batches, rows, depth], `b` [batches, depth, columns] and `y`, and those four sizes. A
    subclass may change `most_elements`, add to `arguments`, or bring a kernel of its own in `bind_product`.
    """

    config_keys = powers_of_two("BLOCK_M", "BLOCK_N", "BLOCK_K") | {
        "GROUP_M": ConfigKey(),
        "PARTS": ConfigKey(),
    }

    def most_elements(self, launch: Launch) -> int:
        """Of a tile."""
        packed = with_packed_operands(launch)
        is_direct = choose_precision(packed) in ("plain", "rounded")
        # Otherwise the operands pass through registers, or a second set of sums is kept there.
        is_lean = is_direct and all(has_wide_loads(packed.tensor(name)) for name in "ab")
        in_registers = not (is_lean and launch.profile.dots_read_shared)
        return launch.memory_model.accumulator_elements(operands_in_registers=in_registers)

    def tiling(self, launch: Launch) -> Tiling:
        """The default tile's rows and columns, and the parts that the depth comes in."""
        sizes = [launch.sizes[name] for name in ("batches", "rows", "columns", "depth")]
        most = self.most_elements(launch)
        return choose_tiling(*sizes, cores=launch.cores, least=launch.least_tile, most_elements=most)

    def configs(self, launch: Launch) -> list[Config]:
        (rows, columns, parts), profile = self.tiling(launch), launch.profile
        itemsize, least = launch.tensor("a").dtype.itemsize, launch.least_tile
        # A thin tile takes deeper steps, to have as many bytes in flight.
        step = clamp_to_power_of_two(32768 // (rows + columns), 128, 512) // itemsize
        if choose_precision(launch) == "stepwise":
            step = least
        step = clamp_to_power_of_two(step, least, next_power_of_two(launch.sizes["depth"]))
        meta = {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": step, "GROUP_M": 8, "PARTS": parts}
        meta["PROGRAMS_PER_CORE"] = launch.memory_model.grid_cap
        if not launch.memory_model.has_threads:
            return [Config(meta=meta)]
        stages = max(1, min(_MOST_STAGES, profile.shared_bytes // ((rows + columns) * step * itemsize)))
        warps = 8 if rows * columns >= 128 * 128 else 4
        return [Config(meta=meta, num_warps=warps, num_stages=stages)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        band = config.meta["GROUP_M"] * ceil_div(launch.sizes["columns"], config.meta["BLOCK_N"])
        return "32 bits cannot count the tiles of GROUP_M rows" if band >= 2**31 else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        rows, columns, parts = self.tiling(launch)
        return {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": ceil_div(launch.sizes["depth"], parts)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_K"] * launch.tensor("a").dtype.itemsize
        return Footprint(held=4 * launch.tile_elements(config), temporary=operands, loaded=operands)

    def arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        """The kernel's scalars, but for those of its grid and the config's own."""
        a, b = launch.tensor("a"), launch.tensor("b")
        strides = {
            f"{name}_{axis}_stride": stride
            for name, matrix in (("a", a), ("b", b))
            for axis, stride in zip(("batch", "row", "col"), matrix.strides, strict=True)
        }
        return {
            **product_arguments(launch),
            **strides,
            "A_TRANSPOSED": is_transposed(a),
            "B_TRANSPOSED": is_transposed(b),
            "A_VECTOR": vector_of(a),
            "B_VECTOR": vector_of(b),
            "Y_VECTOR": math.gcd(16 // launch.tensor("y").dtype.itemsize, launch.sizes["columns"]),
            "EVEN": launch.sizes["depth"] % config.meta["BLOCK_K"] == 0,
            "PRECISION": choose_precision(launch),
        }

    def count_tiles(self, launch: Launch, config: Config) -> int:
        """Of the whole result."""
        batches, *sides = launch.tensor("y").shape
        return batches * math.prod(map(ceil_div, sides, self.tile(launch, config)))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        packed = with_packed_operands(launch)
        return after_packing(launch, packed, config, bind, self.bind_product(packed, config, bind))

    def bind_product(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """The runner that multiplies, for a launch that is `with_packed_operands`."""
        n_parts, part_steps = cut_depth(launch, config)
        grid, loop_args = limited_grid(launch, config, self.count_tiles(launch, config) * n_parts)
        arguments = (
            self.arguments(launch, config) | loop_args | {"n_parts": n_parts, "part_steps": part_steps}
        )

        def bind_sums(parts: TensorInfo) -> Runner:
            tensors = [*layouts(launch, "a", "b"), None, None, None, parts]
            multiply = bind(multiply_tiles, grid, tensors, **arguments | {"alpha": None, "LIMIT": None})
            return lambda a, b, parts: multiply(a, b, None, None, None, parts)

        if n_parts > 1:
            return bind_in_parts(launch, config, bind, n_parts, bind_sums)
        matrices = [launch.tensor(name) for name in "aby"]
        return bind_with_terms(launch, bind, multiply_tiles, grid, matrices, **arguments)
