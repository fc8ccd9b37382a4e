"""The backward's passes between its GEMMs.

The gate's backward is no epilogue. It moves six values for each that the GEMM makes, and the tensor cores
would wait for all of them.
"""

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.experts.gate import GATE_SCALARS, gate_backward, gate_up_columns, split_gate
from kernport.kernels.experts.groups import bounds_layout
from kernport.kernels.experts.passes import SUM_STEPS, bind_pass, pass_tile
from kernport.kernels.experts.routing import row_vector
from kernport.kernels.tiles import block_columns, count_turns, pick_tile
from kernport.records import Bind, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div

_GATE_COLUMNS, _GATE_BYTES_PER_ELEMENT = 256, 128
_BIAS_COLUMNS = 64


@triton.jit(do_not_specialize=["n_tiles", "n_rows"])
def gate_backward_kernel(
    da_ptr: tl.tensor, h_ptr: tl.tensor, order_ptr: tl.tensor, bounds_ptr: tl.tensor, index_ptr: tl.tensor,
    weight_ptr: tl.tensor, dy_ptr: tl.tensor, bias_ptr: tl.tensor,
    a_ptr: tl.tensor, dh_ptr: tl.tensor, dweight_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_experts: tl.tensor, width: tl.tensor, hidden: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """`da` is `dy @ down`, and `a` gets the activation times the routing weight. Both stores may be in place.

    A routing weight's gradient is `dy . (activation @ down.T + bias)`, or `da . activation + dy . bias`. So
    the experts' outputs are never saved.
    """
    n_routed = tl.load(bounds_ptr + n_experts)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        rows = pick_tile(trip, n_tiles, True, INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        pairs, is_routed = tl.load(order_ptr + rows, rows < n_rows, 0), rows < n_routed
        weights = load_wide(weight_ptr + pairs, is_routed)
        terms = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for start in range(0, width, BLOCK_COLS):
            cols = start + tl.arange(0, BLOCK_COLS)[None, :]
            mask = is_routed & (cols < width)
            if INTERLEAVED:
                h_cols, in_h = gate_up_columns(start, width, BLOCK_COLS, True)
                h_offs = rows * (2 * width) + h_cols
                gate, up = split_gate(tl.load(h_ptr + h_offs, is_routed & in_h, 0.0), True)
            else:
                h_offs = rows * (2 * width) + cols
                gate, up = tl.load(h_ptr + h_offs, mask, 0.0), tl.load(h_ptr + width + h_offs, mask, 0.0)
            da = load_wide(da_ptr + rows * width + cols, mask)
            a, dgate, dup = gate_backward(da * weights, gate, up, alpha, limit, up_offset, ACTIVATION)
            terms += da * a
            if a_ptr is not None:
                tl.store(a_ptr + rows * width + cols, a * weights, mask)
            if dh_ptr is not None:
                if INTERLEAVED:
                    tl.store(dh_ptr + h_offs, tl.interleave(dgate, dup), is_routed & in_h)
                else:
                    tl.store(dh_ptr + h_offs, dgate, mask)
                    tl.store(dh_ptr + width + h_offs, dup, mask)
        if dweight_ptr is not None:
            if bias_ptr is not None:
                tokens = (pairs // TOP_K).to(INDEX)
                experts = tl.load(index_ptr + pairs, is_routed, 0).to(INDEX)
                for start in range(0, hidden, BLOCK_COLS):
                    cols = start + tl.arange(0, BLOCK_COLS)[None, :]
                    mask = is_routed & (cols < hidden)
                    dy = load_wide(dy_ptr + tokens * hidden + cols, mask)
                    terms += dy * load_wide(bias_ptr + experts * hidden + cols, mask)
            tl.store(dweight_ptr + pairs, tl.sum(terms, 1)[:, None], rows < n_rows)


@triton.jit
def bias_gradient_kernel(
    x_ptr: tl.tensor, order_ptr: tl.tensor, weight_ptr: tl.tensor, bounds_ptr: tl.tensor,
    dbias_ptr: tl.tensor, n_tiles: tl.tensor, width: tl.tensor, TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of each group's rows of `x`. With `order`, `x` has tokens, which are gathered and weighted."""
    n_blocks = tl.cdiv(width, BLOCK_COLS)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        group, cols = tile // n_blocks, block_columns(tile % n_blocks, BLOCK_COLS, INDEX)
        end, total = tl.load(bounds_ptr + group + 1), tl.zeros([BLOCK_COLS], tl.float32)
        for first in range(tl.load(bounds_ptr + group), end, SUM_STEPS * BLOCK_ROWS):
            sums = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
            for start in range(first, tl.minimum(first + SUM_STEPS * BLOCK_ROWS, end), BLOCK_ROWS):
                rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
                mask = (rows < end) & (cols < width)
                if order_ptr is None:
                    sums += load_wide(x_ptr + rows.to(INDEX) * width + cols, mask)
                else:
                    pairs = tl.load(order_ptr + rows, rows < end, 0)
                    values = load_wide(x_ptr + (pairs // TOP_K).to(INDEX) * width + cols, mask)
                    sums += values * load_wide(weight_ptr + pairs, rows < end)
            total += tl.sum(sums, 0)
        tl.store(dbias_ptr + group * width + cols, total[None, :], cols < width)


def bind_gate_backward(launch: Launch, bind: Bind, da: TensorInfo, dh: TensorInfo | None) -> Runner:
    """A function of `gate_backward_kernel`'s tensors. It stores `a` if the down weight needs a gradient."""
    given, (n_rows, width) = launch.tensors, da.shape
    tile = pass_tile(launch, min(width, _GATE_COLUMNS), _GATE_BYTES_PER_ELEMENT)
    tile["BLOCK_ROWS"] = max(1, tile["BLOCK_ROWS"] // 2)
    inputs = [da, given["h"], row_vector(launch), bounds_layout(launch)]
    inputs += [given[name] for name in ("index", "weight", "dy", "down_bias")]
    return bind_pass(
        launch,
        bind,
        gate_backward_kernel,
        ceil_div(n_rows, tile["BLOCK_ROWS"]),
        [*inputs, given["ddown"] and da, dh, given["dweight"]],
        n_rows=n_rows,
        n_experts=launch.sizes["experts"],
        width=width,
        hidden=launch.sizes["hidden"],
        **{name: launch.scalars[name] for name in GATE_SCALARS},
        **tile,
    )


def bind_bias_gradient(
    launch: Launch, bind: Bind, x: TensorInfo, dbias: TensorInfo, *, gathers: bool
) -> Runner:
    """A function of `x`, the order and the routing weights or two Nones, the bounds, and the result."""
    (n_groups, width), tile = dbias.shape, pass_tile(launch, _BIAS_COLUMNS)
    routing = [row_vector(launch), launch.tensor("weight")] if gathers else [None, None]
    tensors = [x, *routing, bounds_layout(launch), dbias]
    n_tiles = n_groups * ceil_div(width, tile["BLOCK_COLS"])
    return bind_pass(launch, bind, bias_gradient_kernel, n_tiles, tensors, width=width, **tile)
