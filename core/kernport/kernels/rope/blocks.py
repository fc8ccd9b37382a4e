"""RoPE for q and k in one launch: each element is read once and written once.

A tile is [tokens, heads, a block of pairs], so its heads share one load of cos and sin. `READS`, `WRITES` and
`TABLES` say where a pair's elements lie: in the two "halves", "interleaved", or in one entry "per_pair". The
backward is the same kernel with the `TRANSPOSED` rotation.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.rows import all_tensors, elements_that_fit, index_type, limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, gcd, next_power_of_two

_TILE_PAIRS = 1024
_MAX_HEADS = 8


@triton.jit
def head_offsets(
    batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor, VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return (
        batch * known_multiple(batch_stride, VECTOR)
        + heads * known_multiple(head_stride, VECTOR)
        + tokens * known_multiple(token_stride, VECTOR)
    )


@triton.jit
def load_pairs(
    head_ptrs: tl.tensor, mask: tl.tensor, start: tl.tensor,
    HALF: tl.constexpr, BLOCK_N: tl.constexpr, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first and the second elements of `BLOCK_N` pairs, from the pair `start` on."""
    if LAYOUT == "interleaved":  # one vector load, where strided ones would fetch each element alone
        cols = 2 * start + tl.arange(0, 2 * BLOCK_N)[None, None, :]
        both = load_wide(head_ptrs + cols, mask & (cols < 2 * HALF))
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], BLOCK_N, 2)))
    else:
        cols = start + tl.arange(0, BLOCK_N)[None, None, :]
        first = load_wide(head_ptrs + cols, mask & (cols < HALF))
        second = first if LAYOUT == "per_pair" else load_wide(head_ptrs + cols + HALF, mask & (cols < HALF))
    return first, second


@triton.jit
def store_pairs(
    head_ptrs: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, start: tl.tensor,
    HALF: tl.constexpr, BLOCK_N: tl.constexpr, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    if LAYOUT == "interleaved":
        cols = 2 * start + tl.arange(0, 2 * BLOCK_N)[None, None, :]
        both = tl.reshape(tl.join(first, second), (first.shape[0], first.shape[1], 2 * BLOCK_N))
        tl.store(head_ptrs + cols, both, mask & (cols < 2 * HALF))
    else:
        cols = start + tl.arange(0, BLOCK_N)[None, None, :]
        tl.store(head_ptrs + cols, first, mask & (cols < HALF))
        tl.store(head_ptrs + cols + HALF, second, mask & (cols < HALF))


@triton.jit
def _rotate(
    x_ptrs: tl.tensor, out_ptrs: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    table_mask: tl.tensor, start: tl.tensor, HALF: tl.constexpr, HEAD_DIM: tl.constexpr,
    READS: tl.constexpr, WRITES: tl.constexpr, TABLES: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The pointers are to the start of each head."""
    x1, x2 = load_pairs(x_ptrs, mask, start, HALF, BLOCK_N, READS)
    cos1, cos2 = load_pairs(cos, table_mask, start, HALF, BLOCK_N, TABLES)
    sin1, sin2 = load_pairs(sin, table_mask, start, HALF, BLOCK_N, TABLES)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    store_pairs(out_ptrs, x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, mask, start, HALF, BLOCK_N, WRITES)
    if HEAD_DIM > 2 * HALF:  # a head's column blocks take turns at copying the part that is not rotated
        STEP: tl.constexpr = (HALF + BLOCK_N - 1) // BLOCK_N * 2 * BLOCK_N
        for turn in range((HEAD_DIM - 2 * HALF + STEP - 1) // STEP):
            cols = 2 * HALF + turn * STEP + 2 * start + tl.arange(0, 2 * BLOCK_N)[None, None, :]
            is_inside = mask & (cols < HEAD_DIM)
            tl.store(out_ptrs + cols, tl.load(x_ptrs + cols, is_inside), is_inside)


@triton.jit(do_not_specialize=["n_tiles", "token_blocks", "n_tokens"])
def rotary(
    q_ptr: tl.tensor, k_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    q_out_ptr: tl.tensor, k_out_ptr: tl.tensor,
    n_tiles: tl.tensor, token_blocks: tl.tensor, n_tokens: tl.tensor,
    q_batch_stride: tl.tensor, q_head_stride: tl.tensor, q_token_stride: tl.tensor,
    k_batch_stride: tl.tensor, k_head_stride: tl.tensor, k_token_stride: tl.tensor,
    cos_batch_stride: tl.tensor, cos_token_stride: tl.tensor,
    sin_batch_stride: tl.tensor, sin_token_stride: tl.tensor,
    q_out_batch_stride: tl.tensor, q_out_head_stride: tl.tensor, q_out_token_stride: tl.tensor,
    k_out_batch_stride: tl.tensor, k_out_head_stride: tl.tensor, k_out_token_stride: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_DIM: tl.constexpr,
    READS: tl.constexpr, WRITES: tl.constexpr, TABLES: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_N: tl.constexpr,
    BROADCAST_TABLES: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    COLUMN_BLOCKS: tl.constexpr = (HALF + BLOCK_N - 1) // BLOCK_N
    Q_BLOCKS: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    HEAD_BLOCKS: tl.constexpr = Q_BLOCKS + (K_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, TRANSPOSED, INDEX)
        start = tile % COLUMN_BLOCKS * BLOCK_N
        head_block, token_tile = tile // COLUMN_BLOCKS % HEAD_BLOCKS, tile // (COLUMN_BLOCKS * HEAD_BLOCKS)
        batch = token_tile // token_blocks
        tokens = token_tile % token_blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None, None]
        heads = head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
        table_mask = tokens < n_tokens
        cos = cos_ptr + head_offsets(batch, 0, tokens, cos_batch_stride, 0, cos_token_stride, VECTOR)
        sin = sin_ptr + head_offsets(batch, 0, tokens, sin_batch_stride, 0, sin_token_stride, VECTOR)
        if BROADCAST_TABLES:  # each thread loads its own entries, so none go through shared memory
            cos, sin = cos + 0 * heads, sin + 0 * heads
        if head_block < Q_BLOCKS:
            src = head_offsets(batch, heads, tokens, q_batch_stride, q_head_stride, q_token_stride, VECTOR)
            dst = head_offsets(
                batch, heads, tokens, q_out_batch_stride, q_out_head_stride, q_out_token_stride, VECTOR
            )
            mask = table_mask & (heads < Q_HEADS)
            _rotate(
                q_ptr + src, q_out_ptr + dst, mask, cos, sin, table_mask, start,
                HALF, HEAD_DIM, READS, WRITES, TABLES, TRANSPOSED, BLOCK_N,
            )  # fmt: skip
        elif K_HEADS > 0:
            # Not derived from `heads`: some compilers cannot bound an axis by a difference of tiles.
            heads = (head_block - Q_BLOCKS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
            src = head_offsets(batch, heads, tokens, k_batch_stride, k_head_stride, k_token_stride, VECTOR)
            dst = head_offsets(
                batch, heads, tokens, k_out_batch_stride, k_out_head_stride, k_out_token_stride, VECTOR
            )
            mask = table_mask & (heads < K_HEADS)
            _rotate(
                k_ptr + src, k_out_ptr + dst, mask, cos, sin, table_mask, start,
                HALF, HEAD_DIM, READS, WRITES, TABLES, TRANSPOSED, BLOCK_N,
            )  # fmt: skip


def _shared_heads(launch: Launch) -> int:
    return launch.sizes["k_heads"] or launch.sizes["q_heads"]


class Rotary(Schedule):
    config_keys = powers_of_two("BLOCK_TOKENS", "BLOCK_HEADS", "BLOCK_N")

    def configs(self, launch: Launch) -> list[Config]:
        sizes = launch.sizes
        one = Config(meta={"BLOCK_TOKENS": 1, "BLOCK_HEADS": 1, "BLOCK_N": 1, "PROGRAMS_PER_CORE": 0})
        pairs = elements_that_fit(launch, one, _TILE_PAIRS)
        block_n = min(pairs, next_power_of_two(sizes["half"]))
        fewest_heads = min(sizes["q_heads"], _shared_heads(launch))
        heads = min(pairs // block_n, _MAX_HEADS, next_power_of_two(fewest_heads))
        return [one.with_meta(BLOCK_TOKENS=pairs // (block_n * heads), BLOCK_HEADS=heads, BLOCK_N=block_n)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        sizes = launch.sizes
        tokens = min(sizes["tokens"], ceil_div(sizes["batch"] * sizes["tokens"], launch.profile.cores))
        return {"BLOCK_N": sizes["half"], "BLOCK_HEADS": _shared_heads(launch), "BLOCK_TOKENS": tokens}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_TOKENS"], config.meta["BLOCK_HEADS"], 2, config.meta["BLOCK_N"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements = launch.tile_elements(config)
        tables = 2 * elements // config.meta["BLOCK_HEADS"]
        moved = (
            2 * launch.tensor("q").dtype.itemsize * elements + launch.tensor("cos").dtype.itemsize * tables
        )
        return Footprint(held=4 * (elements + tables), temporary=6 * elements, loaded=moved)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes = launch.sizes
        block_tokens, block_heads, _, block_n = self.tile(launch, config)
        token_blocks = ceil_div(sizes["tokens"], block_tokens)
        head_blocks = ceil_div(sizes["q_heads"], block_heads) + ceil_div(sizes["k_heads"], block_heads)
        n_tiles = sizes["batch"] * token_blocks * head_blocks * ceil_div(sizes["half"], block_n)
        grid, loop_args = limited_grid(launch, config, n_tiles)
        strides = {
            f"{name}_{axis}_stride": stride
            for name, info in launch.tensors.items()
            for axis, stride in zip(
                ("batch", "head", "token"), info.strides if info else (0, 0, 0), strict=False
            )
        }
        return bind(
            rotary,
            grid,
            all_tensors(launch),
            **loop_args,
            **strides,
            token_blocks=token_blocks,
            n_tokens=sizes["tokens"],
            Q_HEADS=sizes["q_heads"],
            K_HEADS=sizes["k_heads"],
            **launch.scalars,
            HALF=sizes["half"],
            HEAD_DIM=launch.tensor("q").shape[-1],
            TRANSPOSED=launch.kernel.backward,
            BROADCAST_TABLES=launch.memory_model.has_threads,
            VECTOR=gcd(8, *strides.values()),
            INDEX=index_type(launch),
        )
