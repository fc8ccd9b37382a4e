"""The tiled GEMM: each program accumulates one output tile over K, or over one split of K.

A tile loads (BLOCK_M + BLOCK_N) * K elements for BLOCK_M * BLOCK_N * K multiply-adds, so large tiles cut the
traffic. The swizzle lets concurrent programs share those loads in L2.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.dots import dot, rounds_to_tf32
from kernport.kernels.matmul.epilogue import bind_with_epilogue, epilogue, layouts, matmul_arguments
from kernport.kernels.matmul.operands import (
    after_packing,
    is_transposed,
    is_vectorizable,
    vector_width,
    with_alignment_hints,
    with_packed_operands,
)
from kernport.kernels.matmul.split_k import bind_split_k, split_k_steps
from kernport.kernels.matmul.tiling import Tiling, choose_tiling
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, gcd, next_power_of_two

_MAX_STAGES = 4


@triton.jit
def swizzle_tile(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The tile's matrix, first row and first column, in grouped order.

    Tiles go down `GROUP_M` rows before they move right, so concurrent programs share both operands in L2.
    """
    grid_m, grid_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    matrix = tile // (grid_m * grid_n)
    pid = tile - matrix * grid_m * grid_n
    first_pid_m = pid // (GROUP_M * grid_n) * GROUP_M
    pid_in_group, group_size_m = pid - first_pid_m * grid_n, tl.minimum(grid_m - first_pid_m, GROUP_M)
    return (
        matrix,
        (first_pid_m + pid_in_group % group_size_m) * BLOCK_M,
        pid_in_group // group_size_m * BLOCK_N,
    )


@triton.jit
def remap_for_chiplets(program: tl.tensor, n_tiles: tl.tensor, CHIPLETS: tl.constexpr) -> tl.tensor:
    """Programs go to the chiplets (XCDs) round-robin. This gives each chiplet a contiguous range of tiles, so
    that neighbours find their shared operands in its L2.
    """
    chiplet = program % CHIPLETS
    range_start = chiplet * (n_tiles // CHIPLETS) + tl.minimum(chiplet, n_tiles % CHIPLETS)
    return range_start + program // CHIPLETS


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b` in fp32, with the `PRECISION` from `choose_precision`."""
    if PRECISION == "widened":
        return dot(a.to(tl.float16), b.to(tl.float16), acc, False)
    elif PRECISION == "promoted":
        return tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1])
    elif PRECISION == "stepwise":  # Triton would fold a plain add back into the dot's accumulator
        return acc - dot(a, b, None, False) * -1.0
    elif PRECISION == "rounded":
        return tl.dot(a, b, acc, input_precision="tf32")
    else:
        return dot(a, b, acc, PRECISION == "tf32")


@triton.jit(do_not_specialize=["n_tiles", "steps_per_split"])
def matmul_kernel(
    a_ptr: tl.tensor, b_ptr: tl.tensor, bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_splits: tl.tensor, steps_per_split: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a_batch_stride: tl.tensor, a_row_stride: tl.tensor, a_col_stride: tl.tensor,
    b_batch_stride: tl.tensor, b_row_stride: tl.tensor, b_col_stride: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, EVEN_K: tl.constexpr,
    A_VECTOR: tl.constexpr, B_VECTOR: tl.constexpr, Y_VECTOR: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
    CHIPLETS: tl.constexpr = 1,
) -> None:  # fmt: skip
    """`CHIPLETS` is their count, on a device where each has its own L2."""
    a_height, a_width, a_row_step, a_col_step = with_alignment_hints(
        M, K, a_row_stride, a_col_stride, A_TRANSPOSED, A_VECTOR
    )
    b_height, b_width, b_row_step, b_col_step = with_alignment_hints(
        K, N, b_row_stride, b_col_stride, B_TRANSPOSED, B_VECTOR
    )
    y_width, offs_k = known_multiple(N, Y_VECTOR), tl.arange(0, BLOCK_K).to(INDEX)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        if CHIPLETS > 1:
            tile = remap_for_chiplets(tile, n_tiles, CHIPLETS)
        matrix, start_m, start_n = swizzle_tile(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        batch, split = matrix // n_splits, matrix % n_splits
        rows, cols = start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
        a_offs = (
            batch * known_multiple(a_batch_stride, A_VECTOR)
            + rows * a_row_step
            + offs_k[None, :] * a_col_step
        )
        b_offs = (
            batch * known_multiple(b_batch_stride, B_VECTOR)
            + offs_k[:, None] * b_row_step
            + cols * b_col_step
        )
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(tl.minimum(steps_per_split, tl.cdiv(K, BLOCK_K) - split * steps_per_split)):
            start_k = (split * steps_per_split + step) * BLOCK_K
            a_mask, b_mask = rows < a_height, cols < b_width
            if not EVEN_K:
                a_mask = a_mask & (start_k + offs_k[None, :] < a_width)
                b_mask = b_mask & (start_k + offs_k[:, None] < b_height)
            a = tl.load(a_ptr + start_k * a_col_step + a_offs, a_mask, 0.0)
            b = tl.load(b_ptr + start_k * b_row_step + b_offs, b_mask, 0.0)
            acc = accumulate(a, b, acc, PRECISION)
        y = epilogue(
            acc, rows, cols, M, y_width, bias_ptr, a_scale_ptr, b_scale_ptr,
            bias_row_stride, bias_col_stride, alpha, beta, BIAS, A_SCALE, B_SCALE, LIMIT,
        )  # fmt: skip
        y_offs = ((batch * M + rows) * n_splits + split) * y_width + cols
        tl.store(y_ptr + y_offs, y.to(y_ptr.dtype.element_ty), (rows < M) & (cols < y_width))


def choose_precision(launch: Launch) -> str:
    """How `accumulate` multiplies this call's operands, as they are after any packing.

    "plain": straight into the accumulator.
    "tf32": rounded to TF32 first. "rounded": likewise, but packing has done the rounding.
    "stepwise": blocked summation over K, because a GPU's fp32 dot is one FMA chain, whose error grows with K.
    "promoted": fp8 tensor cores accumulate in fewer bits than fp32, so each step is promoted to fp32.
    "widened": fp8 upcast to fp16, for an fp32 output.
    """
    is_fma_chain = launch.tensor("a").dtype == torch.float32 and launch.memory_model.has_threads
    if launch.scalars.get("is_rounded"):
        return "rounded"
    if launch.tensor("a").dtype.itemsize > 1 or launch.scalars["fast_accumulation"]:
        return "tf32" if rounds_to_tf32(launch) else "stepwise" if is_fma_chain else "plain"
    return "widened" if launch.tensor("y").dtype == torch.float32 else "promoted"


class Tiled(Schedule):
    """The schedule of mm, bmm, addmm and scaled_mm. It takes any call.

    The launch has `a` [batches, M, K], `b` [batches, K, N] and `y`. Its sizes call M, N and K `rows`,
    `columns` and `depth`, and the config key `PARTS` is the split-K factor. A subclass may override
    `max_tile_elements`, add to `arguments`, or bind its own Triton function in `bind_matmul`.
    """

    config_keys = powers_of_two("BLOCK_M", "BLOCK_N", "BLOCK_K") | {
        "GROUP_M": ConfigKey(),
        "PARTS": ConfigKey(),
    }

    def max_tile_elements(self, launch: Launch) -> int:
        """The size of the largest accumulator that fits."""
        packed = with_packed_operands(launch)
        is_direct = choose_precision(packed) in ("plain", "rounded")
        # Otherwise the operands pass through registers, or a second accumulator is kept there.
        bypasses_registers = is_direct and all(is_vectorizable(packed.tensor(name)) for name in "ab")
        in_registers = not (bypasses_registers and launch.profile.dots_read_shared)
        return launch.memory_model.accumulator_elements(operands_in_registers=in_registers)

    def tiling(self, launch: Launch) -> Tiling:
        """The default tile and split-K factor."""
        sizes = [launch.sizes[name] for name in ("batches", "rows", "columns", "depth")]
        most = self.max_tile_elements(launch)
        return choose_tiling(*sizes, cores=launch.cores, least=launch.least_tile, max_tile_elements=most)

    def configs(self, launch: Launch) -> list[Config]:
        (block_m, block_n, splits), profile = self.tiling(launch), launch.profile
        itemsize, least = launch.tensor("a").dtype.itemsize, launch.least_tile
        # A skinny tile takes a larger BLOCK_K, to keep as many bytes in flight.
        block_k = clamp_to_power_of_two(32768 // (block_m + block_n), 128, 512) // itemsize
        if choose_precision(launch) == "stepwise":
            block_k = least
        block_k = clamp_to_power_of_two(block_k, least, next_power_of_two(launch.sizes["depth"]))
        meta = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "GROUP_M": 8, "PARTS": splits}
        meta["PROGRAMS_PER_CORE"] = launch.memory_model.grid_cap
        if not launch.memory_model.has_threads:
            return [Config(meta=meta)]
        stages = max(1, min(_MAX_STAGES, profile.shared_bytes // ((block_m + block_n) * block_k * itemsize)))
        warps = 8 if block_m * block_n >= 128 * 128 else 4
        return [Config(meta=meta, num_warps=warps, num_stages=stages)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        group_tiles = config.meta["GROUP_M"] * ceil_div(launch.sizes["columns"], config.meta["BLOCK_N"])
        return "the number of tiles in GROUP_M rows overflows 32 bits" if group_tiles >= 2**31 else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        block_m, block_n, splits = self.tiling(launch)
        return {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": ceil_div(launch.sizes["depth"], splits)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_K"] * launch.tensor("a").dtype.itemsize
        return Footprint(held=4 * launch.tile_elements(config), temporary=operands, loaded=operands)

    def arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        """The Triton function's scalars, except those of the grid and the config."""
        a, b = launch.tensor("a"), launch.tensor("b")
        strides = {
            f"{name}_{axis}_stride": stride
            for name, matrix in (("a", a), ("b", b))
            for axis, stride in zip(("batch", "row", "col"), matrix.strides, strict=True)
        }
        return {
            **matmul_arguments(launch),
            **strides,
            "A_TRANSPOSED": is_transposed(a),
            "B_TRANSPOSED": is_transposed(b),
            "A_VECTOR": vector_width(a),
            "B_VECTOR": vector_width(b),
            "Y_VECTOR": gcd(16 // launch.tensor("y").dtype.itemsize, launch.sizes["columns"]),
            "EVEN_K": launch.sizes["depth"] % config.meta["BLOCK_K"] == 0,
            "PRECISION": choose_precision(launch),
        }

    def count_tiles(self, launch: Launch, config: Config) -> int:
        """The output's tiles, over all batches."""
        batches, *sides = launch.tensor("y").shape
        return batches * math.prod(map(ceil_div, sides, self.tile(launch, config)))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        packed = with_packed_operands(launch)
        return after_packing(launch, packed, config, bind, self.bind_matmul(packed, config, bind))

    def bind_matmul(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """The GEMM's runner, for a launch from `with_packed_operands`."""
        n_splits, steps_per_split = split_k_steps(launch, config)
        grid, loop_args = limited_grid(launch, config, self.count_tiles(launch, config) * n_splits)
        arguments = self.arguments(launch, config) | loop_args
        arguments |= {"n_splits": n_splits, "steps_per_split": steps_per_split}

        def bind_main_loop(partials: TensorInfo) -> Runner:
            tensors = [*layouts(launch, "a", "b"), None, None, None, partials]
            matmul = bind(matmul_kernel, grid, tensors, **arguments | {"alpha": None, "LIMIT": None})
            return lambda a, b, partials: matmul(a, b, None, None, None, partials)

        if n_splits > 1:
            return bind_split_k(launch, config, bind, n_splits, bind_main_loop)
        matrices = [launch.tensor(name) for name in "aby"]
        return bind_with_epilogue(launch, bind, matmul_kernel, grid, matrices, **arguments)
