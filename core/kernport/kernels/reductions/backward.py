"""The reductions' backward: one elementwise pass that writes dx, after any reduction that it needs."""

import math
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.reductions.combiners import Combiner, apply_map, power, split_factor, unpack_counts
from kernport.kernels.reductions.schedules import Reduction
from kernport.kernels.reductions.tiling import AccessPattern
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    bind_walk,
    load_operand,
    store_tile,
    strided_offsets,
    tail_columns,
    tile_columns,
    tile_rows,
    walk_arguments,
    widen,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.symbolic.numbers import as_float


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def _product_gradient(
    x: tl.tensor, dy: tl.tensor, product: tl.tensor, counts: tl.tensor, IS_WHOLE: tl.constexpr
) -> tl.tensor:
    """`dy` times the product of the other elements, from the outputs of `factors`."""
    own, own_zeros, own_infinities = split_factor(x, IS_WHOLE)
    zeros, infinities = unpack_counts(counts)
    others = tl.where(zeros > own_zeros, 0.0, product / own)
    dx = dy * tl.where(infinities > own_infinities, others * float("inf"), others)
    # In PyTorch, two zeros cancel any infinity or NaN, but only in a product without a dim.
    return tl.where(zeros > 1, 0.0, dx) if IS_WHOLE else dx


@triton.jit
def _gradient(
    x: tl.tensor, index: tl.tensor, dy: tl.tensor, a: tl.tensor, b: tl.tensor,
    order: tl.tensor, scale: tl.tensor, count: tl.tensor, RULE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`a` and `b` have one value per output of the forward. `_rule` says what they are."""
    if RULE == "mean":
        dx = dy / count
    elif RULE == "position":
        dx = tl.where(index == a, dy, 0.0)
    elif RULE == "product" or RULE == "whole_product":
        dx = _product_gradient(x, dy, a, b, RULE == "whole_product")
    elif RULE == "moments":
        dx = 2.0 * dy / scale * (x - a) + b / count
    elif RULE == "count":
        dx = tl.zeros(dy.shape, tl.float32)
    elif RULE == "sign":
        dx = dy * _sign(x)
    elif RULE == "length":
        dx = tl.where(a == 0, 0.0, x / a) * dy
    elif RULE == "power":
        # As in PyTorch, a zero also gets a NaN where the power of its norm is not finite.
        is_zero = (a == 0) | ((x == 0) & ((a < float("inf")) | ((a == a) & (order > 1.0))))
        dx = tl.where(is_zero, 0.0, _sign(x) * power(tl.abs(x) / a, order - 1.0) * dy)
    else:  # tied elements share the gradient
        dx = dy / b.to(tl.float32) * apply_map(x, a, RULE).to(tl.float32)
        if RULE == "magnitude_tie":
            dx *= _sign(x)
    return dx


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def reduce_backward(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, dx_ptr: tl.tensor,
    n_tiles: tl.tensor, n_blocks: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    order: tl.tensor, scale: tl.tensor, count: tl.tensor,
    rows0: tl.tensor, rows1: tl.tensor, cols0: tl.tensor, cols1: tl.tensor,
    x_r0: tl.tensor, x_r1: tl.tensor, x_r2: tl.tensor, x_c0: tl.tensor, x_c1: tl.tensor, x_c2: tl.tensor,
    dx_r0: tl.tensor, dx_r1: tl.tensor, dx_r2: tl.tensor,
    dx_c0: tl.tensor, dx_c1: tl.tensor, dx_c2: tl.tensor,
    RULE: tl.constexpr, AXIS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr, HAS_TAIL: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, True, INDEX)
        rows, row_mask = tile_rows(tile // n_blocks, n_rows, BLOCK_ROWS)
        for piece in tl.static_range(1 + HAS_TAIL):
            if piece == 0:
                cols, col_mask = tile_columns(tile % n_blocks, width, BLOCK_N, VECTOR)
            else:
                cols, col_mask = tail_columns(tile % n_blocks, width, VECTOR)
            if AXIS == 1:
                kept, kept_mask, index = rows, row_mask, cols
            else:
                kept, kept_mask, index = cols, col_mask, rows
            dy = widen(tl.load(dy_ptr + kept, kept_mask, 0))
            x, a, b = dy, dy, dy
            if x_ptr is not None:
                offsets = strided_offsets(
                    rows, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                )
                x = widen(load_operand(x_ptr + offsets, row_mask, col_mask, x_r0, x_c0, ""))
            if a_ptr is not None:
                a = widen(tl.load(a_ptr + kept, kept_mask, 0))
            if RULE == "position":
                a = a.to(INDEX)
            if b_ptr is not None:
                b = widen(tl.load(b_ptr + kept, kept_mask, 0))
            dx = _gradient(x, index, dy, a, b, order, scale, count, RULE)
            offsets = strided_offsets(
                rows, cols, rows0, rows1, cols0, cols1, dx_r0, dx_r1, dx_r2, dx_c0, dx_c1, dx_c2, VECTOR
            )
            store_tile(dx_ptr + offsets, dx, row_mask, col_mask)


_Source = str | Combiner | None
"""One of the call's tensors, or a reduction of x. A reduction with two outputs gives both `a` and `b`."""


def _rule(launch: Launch) -> tuple[str, _Source, _Source]:
    """The kernel's `RULE`, and the sources of its `a` and `b`."""
    op, order = launch.kernel.op, launch.scalars["order"]
    if op == "mean":
        return "mean", None, None
    if op == "prod" and launch.scalars["is_whole"]:
        return "whole_product", Combiner("whole_factors"), None
    if op == "prod":
        return "product", Combiner("factors"), None
    if op == "var_mean":
        return "moments", "y", "dsecond"
    if op == "vector_norm" and order in (0, 1, 2):
        return ("count", "sign", "length")[int(order)], "y", None
    if op == "vector_norm" and not math.isinf(order):
        # The power would magnify the rounding of an fp16 or bf16 norm. That of one element is exact.
        is_rounded = launch.tensor("y").dtype.itemsize < 4 and launch.sizes["width"] > 1
        return "power", Combiner("add", "power", "root") if is_rounded else "y", None
    if not launch.tensors["x"]:
        return "position", "y", None
    tie = {"amax": "tie", "vector_norm": "magnitude_tie"}.get(op, "tie_or_nan")
    return tie, "y", Combiner("add", tie)


class Spread(Reduction):
    def default_block(self, launch: Launch) -> int:
        return 2048

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, scalars = self.walk(launch), launch.scalars
        rule, a_source, b_source = _rule(launch)
        a_layouts, find_a = self._bind_source(launch, config, bind, a_source)
        b_layouts, find_b = self._bind_source(launch, config, bind, b_source)
        a_info, b_info, *_ = a_layouts + b_layouts
        arguments = walk_arguments(launch, walk, "x", "dx", peels_tail=True) | {
            "order": as_float(scalars["order"]) if rule == "power" else 0.0,
            "scale": as_float(scalars["scale"]),
            "count": as_float(launch.sizes["width"]),
            "RULE": rule,
            "AXIS": int(AccessPattern.of(launch).is_inner),
        }
        layouts = [launch.tensors["dy"], launch.tensors["x"], a_info, b_info, launch.tensors["dx"]]
        backward = bind_walk(launch, config, bind, reduce_backward, walk, layouts, arguments)
        names = list(launch.tensors)

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            a, b, *_ = find_a(named) + find_b(named)
            backward(named["dy"], named["x"], a, b, named["dx"])

        return run

    def _bind_source(
        self, launch: Launch, config: Config, bind: Bind, source: _Source
    ) -> tuple[list[TensorInfo | None], Any]:
        """The layouts of the source's tensors, and the function that gets them from the call's tensors."""
        if not isinstance(source, Combiner):
            return [launch.tensors.get(source or "")], lambda named: [named.get(source)]
        layout = TensorInfo.dense([launch.sizes["rows"]], source.acc_dtype(launch))
        given = "y" if "tie" in source.map else ""
        layouts: list[TensorInfo | None] = [layout] * min(source.n_accumulators, 2)
        absent = [None] * (3 - len(layouts))
        reduce = self.bind_reduce(
            launch, config, bind, source, launch.tensors.get(given), [*layouts, *absent]
        )
        allocate = bind.allocator(layout)

        def find(named: Any) -> Any:
            reduced = [allocate() for _ in layouts]
            reduce(named["x"], named.get(given), *reduced, *absent)
            return reduced

        return layouts, find
