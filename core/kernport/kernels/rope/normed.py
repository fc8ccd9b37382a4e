"""A QK norm and RoPE in one pass: each element is read once and written once.

A tile is [tokens, heads, a whole head's pairs]. The backward is persistent, as the norms' is: each program
accumulates `dweight` on chip, and a second launch reduces those partials.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.norms.formulas import compute_rstd
from kernport.kernels.partial_sums import bind_reduce_columns
from kernport.kernels.rope.blocks import head_offsets, load_pairs, store_pairs
from kernport.kernels.rows import all_tensors, elements_that_fit, index_type, limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

_TILE_PAIRS = 1024
_MAX_HEADS = 8
_BACKWARD_PROGRAMS_PER_CORE = 4
_VARY_WITH_SIZE = ["n_tiles", "token_blocks", "n_tokens"]


@triton.jit
def _locate(
    tile: tl.tensor, token_blocks: tl.tensor, HEADS: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    heads = tile % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
    tokens = tile // HEAD_BLOCKS % token_blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None, None]
    return tile // HEAD_BLOCKS // token_blocks, heads, tokens


@triton.jit
def _load_table(
    ptr: tl.tensor, batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor, n_tokens: tl.tensor,
    batch_stride: tl.tensor, token_stride: tl.tensor,
    HALF: tl.constexpr, BLOCK_N: tl.constexpr, BROADCAST: tl.constexpr, VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    ptrs = ptr + head_offsets(batch, 0, tokens, batch_stride, 0, token_stride, VECTOR)
    if BROADCAST:  # as in blocks.py
        ptrs = ptrs + 0 * heads
    first, second = load_pairs(ptrs, tokens < n_tokens, 0, HALF, BLOCK_N, "halves")
    return first, second


@triton.jit
def _load_scale(
    weight_ptr: tl.tensor, offset: tl.tensor, HALF: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cols = tl.arange(0, BLOCK_N)[None, None, :]
    first, second = (
        load_wide(weight_ptr + cols, cols < HALF),
        load_wide(weight_ptr + cols + HALF, cols < HALF),
    )
    return first + offset, second + offset


@triton.jit
def _standardize(x1: tl.tensor, x2: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, ...]:
    rstd = compute_rstd(tl.sum(x1 * x1 + x2 * x2, 2, keep_dims=True), 2 * HALF, eps)
    return x1 * rstd, x2 * rstd, rstd


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def normed_rotary_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, token_blocks: tl.tensor, n_tokens: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    x_batch_stride: tl.tensor, x_head_stride: tl.tensor, x_token_stride: tl.tensor,
    y_batch_stride: tl.tensor, y_head_stride: tl.tensor, y_token_stride: tl.tensor,
    cos_batch_stride: tl.tensor, cos_token_stride: tl.tensor,
    sin_batch_stride: tl.tensor, sin_token_stride: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr, BROADCAST: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        batch, heads, tokens = _locate(tile, token_blocks, HEADS, BLOCK_TOKENS, BLOCK_HEADS)
        mask = (tokens < n_tokens) & (heads < HEADS)
        src = head_offsets(batch, heads, tokens, x_batch_stride, x_head_stride, x_token_stride, VECTOR)
        x1, x2 = load_pairs(x_ptr + src, mask, 0, HALF, BLOCK_N, "halves")
        cos1, cos2 = _load_table(
            cos_ptr, batch, heads, tokens, n_tokens, cos_batch_stride, cos_token_stride,
            HALF, BLOCK_N, BROADCAST, VECTOR,
        )  # fmt: skip
        sin1, sin2 = _load_table(
            sin_ptr, batch, heads, tokens, n_tokens, sin_batch_stride, sin_token_stride,
            HALF, BLOCK_N, BROADCAST, VECTOR,
        )  # fmt: skip
        scale1, scale2 = _load_scale(weight_ptr, offset, HALF, BLOCK_N)
        x1, x2, _ = _standardize(x1, x2, eps, HALF)
        x1, x2 = x1 * scale1, x2 * scale2
        dst = head_offsets(batch, heads, tokens, y_batch_stride, y_head_stride, y_token_stride, VECTOR)
        store_pairs(
            y_ptr + dst, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, mask, 0, HALF, BLOCK_N, "halves"
        )


@triton.jit(do_not_specialize=_VARY_WITH_SIZE)
def normed_rotary_backward(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    dx_ptr: tl.tensor, partials_ptr: tl.tensor,
    n_tiles: tl.tensor, token_blocks: tl.tensor, n_tokens: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    dy_batch_stride: tl.tensor, dy_head_stride: tl.tensor, dy_token_stride: tl.tensor,
    x_batch_stride: tl.tensor, x_head_stride: tl.tensor, x_token_stride: tl.tensor,
    dx_batch_stride: tl.tensor, dx_head_stride: tl.tensor, dx_token_stride: tl.tensor,
    cos_batch_stride: tl.tensor, cos_token_stride: tl.tensor,
    sin_batch_stride: tl.tensor, sin_token_stride: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr, BROADCAST: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    scale1, scale2 = _load_scale(weight_ptr, offset, HALF, BLOCK_N)
    dweight1 = tl.zeros([BLOCK_TOKENS, BLOCK_HEADS, BLOCK_N], tl.float32)
    dweight2 = tl.zeros([BLOCK_TOKENS, BLOCK_HEADS, BLOCK_N], tl.float32)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        batch, heads, tokens = _locate(tile, token_blocks, HEADS, BLOCK_TOKENS, BLOCK_HEADS)
        mask = (tokens < n_tokens) & (heads < HEADS)
        src = head_offsets(batch, heads, tokens, dy_batch_stride, dy_head_stride, dy_token_stride, VECTOR)
        dy1, dy2 = load_pairs(dy_ptr + src, mask, 0, HALF, BLOCK_N, "halves")
        src = head_offsets(batch, heads, tokens, x_batch_stride, x_head_stride, x_token_stride, VECTOR)
        x1, x2 = load_pairs(x_ptr + src, mask, 0, HALF, BLOCK_N, "halves")
        cos1, cos2 = _load_table(
            cos_ptr, batch, heads, tokens, n_tokens, cos_batch_stride, cos_token_stride,
            HALF, BLOCK_N, BROADCAST, VECTOR,
        )  # fmt: skip
        sin1, sin2 = _load_table(
            sin_ptr, batch, heads, tokens, n_tokens, sin_batch_stride, sin_token_stride,
            HALF, BLOCK_N, BROADCAST, VECTOR,
        )  # fmt: skip
        dy1, dy2 = dy1 * cos1 + dy2 * sin2, dy2 * cos2 - dy1 * sin1
        x1, x2, rstd = _standardize(x1, x2, eps, HALF)
        if partials_ptr is not None:  # with an eps of 0, a lane past the end is NaN
            dweight1 += tl.where(mask, dy1 * x1, 0.0)
            dweight2 += tl.where(mask, dy2 * x2, 0.0)
        dy1, dy2 = dy1 * scale1, dy2 * scale2
        mean = tl.sum(dy1 * x1 + dy2 * x2, 2, keep_dims=True) / (2 * HALF)
        dst = head_offsets(batch, heads, tokens, dx_batch_stride, dx_head_stride, dx_token_stride, VECTOR)
        store_pairs(
            dx_ptr + dst, (dy1 - x1 * mean) * rstd, (dy2 - x2 * mean) * rstd, mask, 0, HALF, BLOCK_N, "halves"
        )
    if partials_ptr is not None:
        cols = tl.arange(0, BLOCK_N)
        ptrs = partials_ptr + tl.program_id(0).to(INDEX) * (2 * HALF) + cols
        tl.store(ptrs, tl.sum(tl.sum(dweight1, 0), 0), cols < HALF)
        tl.store(ptrs + HALF, tl.sum(tl.sum(dweight2, 0), 0), cols < HALF)


class Normed(Schedule):
    config_keys = powers_of_two("BLOCK_TOKENS", "BLOCK_HEADS")

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.fits_on_chip(self._one_head(launch)) else "a head does not fit on chip"

    def _one_head(self, launch: Launch) -> Config:
        per_core = (
            launch.memory_model.programs(1, _BACKWARD_PROGRAMS_PER_CORE) if launch.kernel.backward else 0
        )
        return Config(meta={"BLOCK_TOKENS": 1, "BLOCK_HEADS": 1, "PROGRAMS_PER_CORE": per_core})

    def configs(self, launch: Launch) -> list[Config]:
        one = self._one_head(launch)
        count = elements_that_fit(launch, one, max(1, _TILE_PAIRS // next_power_of_two(launch.sizes["half"])))
        heads = min(count, _MAX_HEADS, next_power_of_two(launch.sizes["heads"]))
        return [one.with_meta(BLOCK_TOKENS=count // heads, BLOCK_HEADS=heads)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        sizes = launch.sizes
        tokens = min(sizes["tokens"], ceil_div(sizes["batch"] * sizes["tokens"], launch.profile.cores))
        return {"BLOCK_HEADS": sizes["heads"], "BLOCK_TOKENS": tokens}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        pairs = next_power_of_two(launch.sizes["half"])
        return config.meta["BLOCK_TOKENS"], config.meta["BLOCK_HEADS"], 2, pairs

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, passes = launch.tile_elements(config), 2 + launch.kernel.backward
        tables = 2 * elements // config.meta["BLOCK_HEADS"]
        moved = passes * launch.dtypes[0].itemsize * elements + launch.tensor("cos").dtype.itemsize * tables
        held = 4 * ((3 if launch.kernel.backward else 1) * elements + tables)
        return Footprint(held=held, temporary=8 * passes * elements, loaded=moved)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (block_tokens, block_heads, _, block_n) = launch.sizes, self.tile(launch, config)
        token_blocks = ceil_div(sizes["tokens"], block_tokens)
        n_tiles = sizes["batch"] * token_blocks * ceil_div(sizes["heads"], block_heads)
        grid, loop_args = limited_grid(launch, config, n_tiles)
        strides = {
            f"{name}_{axis}_stride": stride
            for name, info in launch.tensors.items()
            if info and len(info.shape) == 4
            for axis, stride in zip(("batch", "head", "token"), info.strides, strict=False)
        }
        arguments = {**loop_args, **strides, **launch.scalars, "token_blocks": token_blocks}
        arguments |= {"n_tokens": sizes["tokens"], "HEADS": sizes["heads"], "HALF": sizes["half"]}
        arguments |= {"BLOCK_N": block_n, "BROADCAST": launch.memory_model.has_threads}
        arguments |= {"VECTOR": gcd(8, *strides.values()), "INDEX": index_type(launch)}
        if not launch.kernel.backward:
            return bind(normed_rotary_forward, grid, all_tensors(launch), **arguments)
        *others, dweight = all_tensors(launch)
        layout = dweight and TensorInfo.dense([grid[0], 1, 2 * sizes["half"]], torch.float32)
        backward = bind(normed_rotary_backward, grid, [*others, layout], **arguments)
        if not (layout and dweight):
            return backward
        reduce, allocate = (
            bind_reduce_columns(launch, config, bind, layout, [dweight]),
            bind.allocator(layout),
        )

        def run(*tensors: Any) -> None:
            backward(*tensors[:-1], partials := allocate())
            reduce(partials, tensors[-1], None)

        return run
