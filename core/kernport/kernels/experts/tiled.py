"""The portable grouped GEMMs of gemms.py, and the schedule that both ops derive theirs from.

A gather is only an operand's row offsets, so no sorted copy of the tokens is made.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.dots import rounds_to_tf32
from kernport.kernels.experts.gate import GATE_SCALARS, gate_forward, split_gate
from kernport.kernels.experts.gemms import RaggedK, RaggedM
from kernport.kernels.experts.groups import count_row_tiles, locate_tile, most_tiles, too_many_groups
from kernport.kernels.experts.passes import SUM_STEPS, index_type
from kernport.kernels.matmul.operands import is_transposed
from kernport.kernels.matmul.tiled import accumulate, swizzle_tile
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_MAX_STAGES = 3
_LARGEST_SIDE = 128


@triton.jit
def _operand_rows(sources_ptr: tl.tensor, rows: tl.tensor, end: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    if sources_ptr is not None:
        rows = tl.load(sources_ptr + rows, rows < end, 0)
    return rows.to(INDEX)


@triton.jit
def ragged_m_kernel(
    a_ptr: tl.tensor, sources_ptr: tl.tensor, tiles_ptr: tl.tensor, b_ptr: tl.tensor, bias_ptr: tl.tensor,
    h_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.tensor, K: tl.tensor,
    a_row_stride: tl.tensor, a_col_stride: tl.tensor,
    b_group_stride: tl.tensor, b_row_stride: tl.tensor, b_col_stride: tl.tensor,
    y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    EVEN_K: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`N` and `BLOCK_N` count the columns of `y`. Gate and up as `HALVES` get an accumulator each, so that
    every tile is a rectangle in memory."""
    HALVES: tl.constexpr = GATED and not INTERLEAVED
    SPAN: tl.constexpr = 2 if GATED and INTERLEAVED else 1
    n_row_tiles, offs_k = count_row_tiles(tiles_ptr), tl.arange(0, BLOCK_K).to(INDEX)
    for tile in range(tl.program_id(0), n_row_tiles * tl.cdiv(N, BLOCK_N), tl.num_programs(0)):
        group, start_m, end, start_n = locate_tile(tiles_ptr, tile, n_row_tiles, N, BLOCK_N, GROUP_M)
        offs_m, b_cols = (
            start_m + tl.arange(0, BLOCK_M),
            SPAN * start_n + tl.arange(0, SPAN * BLOCK_N)[None, :],
        )
        in_group, in_b = offs_m[:, None] < end, b_cols < SPAN * N
        a_offs = (
            _operand_rows(sources_ptr, offs_m, end, INDEX)[:, None] * a_row_stride
            + offs_k[None, :] * a_col_stride
        )
        b_offs = offs_k[:, None] * b_row_stride + b_cols.to(INDEX) * b_col_stride
        matrix_ptr = b_ptr + group.to(INDEX) * b_group_stride
        acc, up = tl.zeros([BLOCK_M, SPAN * BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start_k in range(0, K, BLOCK_K):
            a_mask, b_mask = in_group, in_b
            if not EVEN_K:
                a_mask = a_mask & (offs_k[None, :] < K - start_k)
                b_mask = b_mask & (offs_k[:, None] < K - start_k)
            a = tl.load(a_ptr + tl.cast(start_k, INDEX) * a_col_stride + a_offs, a_mask, 0.0)
            step_ptr = matrix_ptr + tl.cast(start_k, INDEX) * b_row_stride
            acc = accumulate(a, tl.load(step_ptr + b_offs, b_mask, 0.0), acc, PRECISION)
            if HALVES:
                up_ptr = step_ptr + tl.cast(N, INDEX) * b_col_stride
                up = accumulate(a, tl.load(up_ptr + b_offs, b_mask, 0.0), up, PRECISION)
        if bias_ptr is not None:
            acc += load_wide(bias_ptr + group * N * (1 + GATED) + b_cols, in_b)
            if HALVES:
                up += load_wide(bias_ptr + group * N * 2 + N + b_cols, in_b)
        rows, cols = offs_m.to(INDEX)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
        y = acc.to(y_ptr.dtype.element_ty)
        if GATED:
            if h_ptr is not None:
                tl.store(h_ptr + rows * (2 * N) + b_cols, y, in_group & in_b)
                if HALVES:
                    tl.store(h_ptr + N + rows * (2 * N) + b_cols, up, in_group & in_b)
            if HALVES:
                y = gate_forward(y, up.to(y.dtype), alpha, limit, up_offset, ACTIVATION)
            else:
                evens, odds = split_gate(y, True)
                y = gate_forward(evens, odds, alpha, limit, up_offset, ACTIVATION)
        tl.store(y_ptr + rows * y_row_stride + cols.to(INDEX) * y_col_stride, y, in_group & (cols < N))


@triton.jit
def ragged_k_kernel(
    a_ptr: tl.tensor, sources_ptr: tl.tensor, b_ptr: tl.tensor, bounds_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, M: tl.tensor, N: tl.tensor, a_row_stride: tl.tensor, a_col_stride: tl.tensor,
    b_row_stride: tl.tensor, b_col_stride: tl.tensor, Y_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums all of a group's rows, in order. The matrices of `y` are dense.

    In float32 the summation is blocked, because a group may have all the tokens.
    """
    BLOCKED: tl.constexpr = y_ptr.dtype.element_ty == tl.float32
    offs_k = tl.arange(0, BLOCK_K)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, start_m, start_n = swizzle_tile(tl.cast(tile, tl.int32), M, N, BLOCK_M, BLOCK_N, GROUP_M)
        start, end = tl.load(bounds_ptr + group), tl.load(bounds_ptr + group + 1)
        rows = (start_m + tl.arange(0, BLOCK_M)).to(INDEX)
        cols = (start_n + tl.arange(0, BLOCK_N)).to(INDEX)
        acc, earlier = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        # Sources are loaded a step ahead, or they would take half of the pipeline's stages.
        a_rows = _operand_rows(sources_ptr, start + offs_k, end, INDEX)
        for start_k in range(start, end, BLOCK_K):
            in_group = offs_k < end - start_k
            a_offs = a_rows[:, None] * a_row_stride + rows[None, :] * a_col_stride
            b_offs = (start_k + offs_k).to(INDEX)[:, None] * b_row_stride + cols[None, :] * b_col_stride
            a = tl.load(a_ptr + a_offs, in_group[:, None] & (rows[None, :] < M), 0.0)
            b = tl.load(b_ptr + b_offs, in_group[:, None] & (cols[None, :] < N), 0.0)
            a_rows = _operand_rows(sources_ptr, start_k + BLOCK_K + offs_k, end, INDEX)
            acc = accumulate(tl.trans(a), b, acc, PRECISION)
            if BLOCKED:  # noqa: SIM102 - Triton settles this one as it compiles
                if (start_k - start) // BLOCK_K % SUM_STEPS == SUM_STEPS - 1:
                    earlier, acc = earlier + acc, tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        if BLOCKED:
            acc += earlier
        matrix_ptr = y_ptr + group.to(INDEX) * M * N
        if Y_TRANSPOSED:
            y_mask = (cols[:, None] < N) & (rows[None, :] < M)
            tl.store(matrix_ptr + cols[:, None] * M + rows[None, :], tl.trans(acc), y_mask)
        else:
            tl.store(
                matrix_ptr + rows[:, None] * N + cols[None, :], acc, (rows[:, None] < M) & (cols[None, :] < N)
            )


def _precision(launch: Launch) -> str:
    is_fma_chain = launch.dtypes[0] == torch.float32 and launch.memory_model.has_threads
    return "tf32" if rounds_to_tf32(launch) else "stepwise" if is_fma_chain else "plain"


def _common_arguments(launch: Launch, gemm: RaggedM | RaggedK) -> dict[str, Any]:
    strides = {
        f"{name}_{axis}_stride": stride
        for name in "aby"
        for axis, stride in zip(("row", "col"), getattr(gemm, name).strides[-2:], strict=True)
    }
    return {**strides, "PRECISION": _precision(launch), "INDEX": index_type(*gemm.tensors)}


class Grouped(Schedule):
    """A subclass's `prepare` binds its GEMMs through `bind_ragged_m` and `bind_ragged_k`.

    The launch's sizes have `rows`, the ragged dim, and `experts`, the count of groups. No default config
    depends on `rows`: with few of them, the weights' traffic bounds even a tile that is mostly padding.
    """

    config_keys = powers_of_two("BLOCK_M", "BLOCK_N", "BLOCK_K") | {"GROUP_M": ConfigKey(most=1024)}

    def cannot(self, launch: Launch) -> str | None:
        return too_many_groups(launch)

    def configs(self, launch: Launch) -> list[Config]:
        model, itemsize = launch.memory_model, launch.dtypes[0].itemsize
        most = model.accumulator_elements(operands_in_registers=True) // (itemsize // 2)
        side = clamp_to_power_of_two(math.isqrt(most), 2 * launch.least_tile, _LARGEST_SIDE)
        block_k = 16 if _precision(launch) == "stepwise" else 128 // itemsize
        return [self.with_tile(launch, side, side, block_k)]

    def with_tile(self, launch: Launch, block_m: int, block_n: int, block_k: int) -> Config:
        meta = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "GROUP_M": 8}
        meta["PROGRAMS_PER_CORE"] = launch.memory_model.grid_cap
        if not launch.memory_model.has_threads:
            return Config(meta=meta)
        stage_bytes = (block_m + block_n) * block_k * launch.dtypes[0].itemsize
        stages = max(1, min(_MAX_STAGES, launch.profile.shared_bytes // stage_bytes))
        return Config(meta=meta, num_warps=8 if block_m * block_n >= 128 * 128 else 4, num_stages=stages)

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_M": _LARGEST_SIDE, "BLOCK_N": 2 * _LARGEST_SIDE, "BLOCK_K": 2 * _LARGEST_SIDE}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_M"], config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_K"] * launch.dtypes[0].itemsize
        accumulators = 2 if launch.dtypes[0] == torch.float32 else 1  # for the blocked summation
        return Footprint(
            held=4 * accumulators * launch.tile_elements(config), temporary=operands, loaded=operands
        )

    def block_n(self, launch: Launch, config: Config, gemm: RaggedM) -> int:
        """A tile's columns of `y`. The config's count those of the product."""
        block_n: int = config.meta["BLOCK_N"]
        return max(block_n // (1 + gemm.is_gated), launch.least_tile)

    def ragged_m_arguments(self, launch: Launch, config: Config, gemm: RaggedM) -> dict[str, Any]:
        k = gemm.b.shape[1]
        return {
            **{name: launch.scalars[name] if gemm.is_gated else None for name in GATE_SCALARS},
            "N": gemm.n,
            "K": k,
            "b_group_stride": gemm.b.strides[0],
            **_common_arguments(launch, gemm),
            "GATED": gemm.is_gated,
            "BLOCK_N": self.block_n(launch, config, gemm),
            "EVEN_K": k % config.meta["BLOCK_K"] == 0,
        }

    def ragged_m_grid(self, launch: Launch, config: Config, gemm: RaggedM) -> tuple[int, ...]:
        column_tiles = ceil_div(gemm.n, self.block_n(launch, config, gemm))
        return limited_grid(launch, config, most_tiles(launch, config.meta["BLOCK_M"]) * column_tiles)[0]

    def ragged_k_arguments(self, launch: Launch, config: Config, gemm: RaggedK) -> dict[str, Any]:
        groups, m, n = gemm.y.shape
        return {
            "n_tiles": groups * math.prod(map(ceil_div, (m, n), self.tile(launch, config))),
            "M": m,
            "N": n,
            "Y_TRANSPOSED": is_transposed(gemm.y),
            **_common_arguments(launch, gemm),
        }

    def bind_ragged_m(self, launch: Launch, config: Config, bind: Bind, gemm: RaggedM) -> Runner:
        arguments = self.ragged_m_arguments(launch, config, gemm)
        return bind(ragged_m_kernel, self.ragged_m_grid(launch, config, gemm), gemm.tensors, **arguments)

    def bind_ragged_k(self, launch: Launch, config: Config, bind: Bind, gemm: RaggedK) -> Runner:
        arguments = self.ragged_k_arguments(launch, config, gemm)
        grid, _ = limited_grid(launch, config, arguments["n_tiles"])
        return bind(ragged_k_kernel, grid, gemm.tensors, **arguments)
