"""moe_experts for decoding: with a token or two, few experts are shared, so each pair is its own GEMV.

That needs no sort, and the second launch sums over a token's experts. Both only stream the weights.
"""

import math
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.blocks import load_wide
from kernport.kernels.experts.gate import GATE_SCALARS, gate_forward, gate_up_columns, split_gate
from kernport.kernels.experts.passes import index_type
from kernport.records import Bind, Config, Footprint, Grid, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, next_power_of_two

_MAX_PAIRS = 64
_EXPERTS_PER_PAIR = 4


@triton.jit
def _row_dots(
    w_ptrs: tl.tensor, x_ptrs: tl.tensor, mask: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Of the rows that start at `w_ptrs` [rows, 1] and at `x_ptrs`, which broadcast to them."""
    offs_k, terms = tl.arange(0, BLOCK_K)[None, :], tl.zeros([w_ptrs.shape[0], BLOCK_K], tl.float32)
    for start_k in tl.range(0, K, BLOCK_K, loop_unroll_factor=4):
        in_row = offs_k < K - start_k
        w = load_wide(w_ptrs + start_k + offs_k, mask & in_row)
        terms += w * load_wide(x_ptrs + start_k + offs_k, in_row)
    return tl.sum(terms, 1)


@triton.jit
def gate_gemv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, index_ptr: tl.tensor, y_ptr: tl.tensor,
    n_experts: tl.tensor, N: tl.tensor, K: tl.constexpr,
    x_stride: tl.tensor, w_group_stride: tl.tensor, w_row_stride: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    start_n, pair = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    expert = tl.load(index_ptr + pair)
    rows, mask = gate_up_columns(start_n, N, BLOCK_N, INTERLEAVED)
    mask &= (expert >= 0) & (expert < n_experts)
    w_ptrs = w_ptr + expert.to(INDEX) * w_group_stride + tl.trans(rows).to(INDEX) * w_row_stride
    h = _row_dots(w_ptrs, x_ptr + (pair // TOP_K).to(INDEX) * x_stride, tl.trans(mask), K, BLOCK_K)[None, :]
    if bias_ptr is not None:
        h += load_wide(bias_ptr + expert * 2 * N + rows, mask)
    gate, up = split_gate(h.to(y_ptr.dtype.element_ty), INTERLEAVED)
    cols = start_n + tl.arange(0, BLOCK_N)[None, :]
    tl.store(y_ptr + pair * N + cols, gate_forward(gate, up, alpha, limit, up_offset, ACTIVATION), cols < N)


@triton.jit(do_not_specialize=["n_pairs"])
def down_gemv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, bias_ptr: tl.tensor, index_ptr: tl.tensor, weight_ptr: tl.tensor,
    y_ptr: tl.tensor, valid_ptr: tl.tensor, n_pairs: tl.tensor, n_experts: tl.tensor, N: tl.tensor,
    K: tl.constexpr, w_group_stride: tl.tensor, w_row_stride: tl.tensor, TOP_K: tl.constexpr,
    SLOTS: tl.constexpr, MAX_PAIRS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has `BLOCK_N` rows of each of the token's experts, so all their loads are in flight together."""
    start_n, token, offs = tl.program_id(0) * BLOCK_N, tl.program_id(1), tl.arange(0, SLOTS * BLOCK_N)
    slots, rows = offs % SLOTS, start_n + offs // SLOTS
    pairs = token * TOP_K + tl.minimum(slots, TOP_K - 1)
    experts = tl.load(index_ptr + pairs)
    mask = (slots < TOP_K) & (experts >= 0) & (experts < n_experts) & (rows < N)
    w_ptrs = w_ptr + experts.to(INDEX) * w_group_stride + rows.to(INDEX) * w_row_stride
    outputs = _row_dots(w_ptrs[:, None], x_ptr + pairs[:, None] * K, mask[:, None], K, BLOCK_K)
    if bias_ptr is not None:
        outputs += load_wide(bias_ptr + experts * N + rows, mask)
    outputs = tl.where(mask, outputs * load_wide(weight_ptr + pairs, mask), 0.0)
    cols = start_n + tl.arange(0, BLOCK_N)
    tl.store(y_ptr + token * N + cols, tl.sum(tl.reshape(outputs, BLOCK_N, SLOTS), 1), cols < N)
    if start_n + token == 0:
        index = tl.load(index_ptr + tl.arange(0, MAX_PAIRS), tl.arange(0, MAX_PAIRS) < n_pairs, 0)
        tl.store(valid_ptr, tl.min(((index >= 0) & (index <= n_experts)).to(tl.int32), 0))


class Gemv(Schedule):
    """`BLOCK_N` counts a tile's rows of weights: of gate and up together, or of all of a token's experts."""

    config_keys = powers_of_two("BLOCK_N", "BLOCK_K", "BLOCK_K_DOWN")

    def cannot(self, launch: Launch) -> str | None:
        pairs, experts, top_k = (launch.sizes[name] for name in ("rows", "experts", "top_k"))
        if launch.tensors["h"]:
            return "it saves nothing for a backward"
        if pairs > min(_MAX_PAIRS, max(top_k, experts // _EXPERTS_PER_PAIR)):
            return "so many tokens share experts, whose weights it would read again"
        if any(launch.tensor(name).strides[-1] != 1 for name in ("x", "gate_up", "down")):
            return "it needs contiguous rows"
        return None

    def configs(self, launch: Launch) -> list[Config]:
        block_k = min(1024, next_power_of_two(launch.sizes["hidden"]))
        return [Config(meta={"BLOCK_N": 8, "BLOCK_K": block_k, "BLOCK_K_DOWN": 256}, num_warps=4)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        return "a tile needs a row each of gate and up" if config.meta["BLOCK_N"] < 2 else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_K": launch.sizes["hidden"], "BLOCK_K_DOWN": launch.sizes["width"]}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        """The larger of the two launches'."""
        meta, slots = config.meta, next_power_of_two(launch.sizes["top_k"])
        tiles = (meta["BLOCK_N"], meta["BLOCK_K"]), (max(meta["BLOCK_N"], slots), meta["BLOCK_K_DOWN"])
        return max(tiles, key=math.prod)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return Footprint(held=4 * launch.tile_elements(config), temporary=4 * launch.tile_elements(config))

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        given, sizes, n_rows = launch.tensors, launch.sizes, config.meta["BLOCK_N"]
        x, gate_up, down, index, y = (launch.tensor(name) for name in ("x", "gate_up", "down", "index", "y"))
        activated = TensorInfo.dense([sizes["rows"], sizes["width"]], x.dtype)
        slots = next_power_of_two(sizes["top_k"])

        def common(w: TensorInfo, n: int, block_n: int, n_vectors: int) -> tuple[Grid, dict[str, Any]]:
            scalars = {"n_experts": sizes["experts"], "N": n, "K": w.shape[2], "TOP_K": sizes["top_k"]}
            scalars |= {"w_group_stride": w.strides[0], "w_row_stride": w.strides[1], "BLOCK_N": block_n}
            return (ceil_div(n, block_n), n_vectors), {**scalars, "INDEX": index_type(x, w)}

        grid, scalars = common(gate_up, sizes["width"], n_rows // 2, sizes["rows"])
        scalars |= {name: launch.scalars[name] for name in GATE_SCALARS}
        tensors = [x, gate_up, given["gate_up_bias"], index, activated]
        project_up = bind(gate_gemv_kernel, grid, tensors, x_stride=x.strides[0], **scalars)
        grid, scalars = common(down, sizes["hidden"], max(1, n_rows // slots), y.shape[0])
        scalars |= {"SLOTS": slots, "MAX_PAIRS": _MAX_PAIRS, "BLOCK_K": config.meta["BLOCK_K_DOWN"]}
        tensors = [activated, down, given["down_bias"], index, given["weight"], y, given["valid"]]
        project_down = bind(down_gemv_kernel, grid, tensors, n_pairs=sizes["rows"], **scalars)
        new_activated = bind.allocator(activated)

        def run(
            x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weight: Tensor,
            gate_up_bias: Any, down_bias: Any, y: Tensor, h: None, valid: Tensor,
        ) -> None:  # fmt: skip
            activated = new_activated()
            project_up(x, gate_up, gate_up_bias, index, activated)
            project_down(activated, down, down_bias, index, weight, y, valid)

        return run
