"""Each token's sum over its experts' rows, as a gather. A scatter from the GEMM would take atomics."""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.experts.groups import bounds_layout
from kernport.kernels.experts.passes import bind_pass, pass_tile
from kernport.kernels.experts.routing import row_vector
from kernport.kernels.tiles import block_columns, count_turns, pick_tile
from kernport.records import Bind, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div

_MAX_UNROLL = 11


@triton.jit(do_not_specialize=["n_tiles", "n_tokens"])
def combine_kernel(
    rows_ptr: tl.tensor, positions_ptr: tl.tensor, bounds_ptr: tl.tensor, weight_ptr: tl.tensor,
    y_ptr: tl.tensor, n_tiles: tl.tensor, n_tokens: tl.tensor, n_experts: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, UNROLL: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Nothing has written a skipped pair's row, so it is left out and not multiplied by zero."""
    n_blocks, n_routed = tl.cdiv(width, BLOCK_COLS), tl.load(bounds_ptr + n_experts)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        tokens = tile // n_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        cols = block_columns(tile % n_blocks, BLOCK_COLS, INDEX)
        mask, total = (tokens < n_tokens) & (cols < width), tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for first in range(0, TOP_K, UNROLL):
            for slot in tl.static_range(UNROLL):
                pairs = tokens * TOP_K + first + slot
                rows = tl.load(positions_ptr + pairs, tokens < n_tokens, 0).to(INDEX)
                values = load_wide(rows_ptr + tl.where(rows < n_routed, rows, 0) * width + cols, mask)
                if weight_ptr is not None:
                    values *= load_wide(weight_ptr + pairs, tokens < n_tokens)
                total += tl.where(rows < n_routed, values, 0.0)
        tl.store(y_ptr + tokens * width + cols, total, mask)


def bind_combine(
    launch: Launch, bind: Bind, rows: TensorInfo, weight: TensorInfo | None, y: TensorInfo
) -> Runner:
    """A function of `combine_kernel`'s tensors. The backward has no `weight`."""
    (n_tokens, width), tile = y.shape, pass_tile(launch, min(y.shape[1], 1024))
    n_tiles = ceil_div(n_tokens, tile["BLOCK_ROWS"]) * ceil_div(width, tile["BLOCK_COLS"])
    tensors = [rows, row_vector(launch), bounds_layout(launch), weight, y]
    sizes = {"n_tokens": n_tokens, "n_experts": launch.sizes["experts"], "width": width}
    # Threads keep an unrolled loop's loads in flight together. A scratchpad would need a buffer for each.
    most = _MAX_UNROLL if launch.memory_model.has_threads else 1
    unroll = max(count for count in range(1, most + 1) if launch.sizes["top_k"] % count == 0)
    return bind_pass(launch, bind, combine_kernel, n_tiles, tensors, **sizes, **tile, UNROLL=unroll)
