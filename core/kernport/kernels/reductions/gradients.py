"""The backward of every reduction that has a kernel for it: one pass, after any folds that it needs."""

import math
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.reductions.combiners import Combiner, power, split_factor, term_of, unpack_counts
from kernport.kernels.reductions.layouts import Reading
from kernport.kernels.reductions.schedules import Reducing
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import (
    VARY_WITH_SIZE,
    bind_walk,
    load_operand,
    offsets_of,
    store_tile,
    tail_columns,
    tile_columns,
    tile_rows,
    walk_arguments,
    widen,
)
from kernport.records import Bind, Config, Launch, Runner, TensorInfo


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def _product_of_others(x: tl.tensor, product: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """From the results of `factors`."""
    own, own_zeros, own_infinities = split_factor(x)
    zeros, infinities = unpack_counts(counts)
    ordinary = tl.where(zeros > own_zeros, 0.0, product / own)
    return tl.where(infinities > own_infinities, ordinary * float("inf"), ordinary)


@triton.jit
def _gradient(
    x: tl.tensor, position: tl.tensor, dy: tl.tensor, a: tl.tensor, b: tl.tensor,
    order: tl.tensor, scale: tl.tensor, count: tl.tensor, RULE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`a` and `b` have one value for each result, as `_rule` says."""
    if RULE == "mean":
        dx = dy / count
    elif RULE == "position":
        dx = tl.where(position == a, dy, 0.0)
    elif RULE == "product":
        dx = dy * _product_of_others(x, a, b)
    elif RULE == "moments":
        dx = 2.0 * dy / scale * (x - a) + b / count
    elif RULE == "count":
        dx = tl.zeros(dy.shape, tl.float32)
    elif RULE == "sign":
        dx = dy * _sign(x)
    elif RULE == "length":
        dx = tl.where(a == 0, 0.0, x / a) * dy
    elif RULE == "power":
        # As in PyTorch, a zero gets a NaN too where its norm's power is no finite number.
        is_flat = (a == 0) | ((x == 0) & ((a < float("inf")) | ((a == a) & (order > 1.0))))
        dx = tl.where(is_flat, 0.0, _sign(x) * power(tl.abs(x) / a, order - 1.0) * dy)
    else:  # the elements that tie share it
        dx = dy / b.to(tl.float32) * term_of(x, a, RULE).to(tl.float32)
        if RULE == "magnitude_tie":
            dx *= _sign(x)
    return dx


@triton.jit(do_not_specialize=VARY_WITH_SIZE)
def spread_gradient(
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
                kept, kept_mask, position = rows, row_mask, cols
            else:
                kept, kept_mask, position = cols, col_mask, rows
            dy = widen(tl.load(dy_ptr + kept, kept_mask, 0))
            x, a, b = dy, dy, dy
            if x_ptr is not None:
                at = offsets_of(
                    rows, cols, rows0, rows1, cols0, cols1, x_r0, x_r1, x_r2, x_c0, x_c1, x_c2, VECTOR
                )
                x = widen(load_operand(x_ptr + at, row_mask, col_mask, x_r0, x_c0, ""))
            if a_ptr is not None:
                a = widen(tl.load(a_ptr + kept, kept_mask, 0))
            if RULE == "position":
                a = a.to(INDEX)
            if b_ptr is not None:
                b = widen(tl.load(b_ptr + kept, kept_mask, 0))
            dx = _gradient(x, position, dy, a, b, order, scale, count, RULE)
            at = offsets_of(
                rows, cols, rows0, rows1, cols0, cols1, dx_r0, dx_r1, dx_r2, dx_c0, dx_c1, dx_c2, VECTOR
            )
            store_tile(dx_ptr + at, dx, row_mask, col_mask)


_Source = str | Combiner | None
"""One of the call's tensors, or a fold of x. A fold with a second result gives `b` too."""


def _rule(launch: Launch) -> tuple[str, _Source, _Source]:
    op, order = launch.kernel.op, launch.scalars["order"]
    if op == "mean":
        return "mean", None, None
    if op == "prod":
        return "product", Combiner("factors"), None
    if op == "var_mean":
        return "moments", "y", "dsecond"
    if op == "vector_norm" and order in (0, 1, 2):
        return ("count", "sign", "length")[int(order)], "y", None
    if op == "vector_norm" and not math.isinf(order):
        # The power would magnify the rounding of a half-precision norm. That of one term is exact.
        is_rounded = launch.tensor("y").dtype.itemsize < 4 and launch.sizes["width"] > 1
        return "power", Combiner("add", "power", "root") if is_rounded else "y", None
    if not launch.tensors["x"]:
        return "position", "y", None
    tie = {"amax": "tie", "vector_norm": "magnitude_tie"}.get(op, "tie_or_nan")
    return tie, "y", Combiner("add", tie)


class Spread(Reducing):
    def elements(self, launch: Launch) -> int:
        return 2048

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        walk, scalars = self.walk(launch), launch.scalars
        rule, *sources = _rule(launch)
        found = [self._bind_source(launch, config, bind, source) for source in sources]
        infos, (find_a, find_b) = (
            [info for layouts, _ in found for info in layouts][:2],
            [f for _, f in found],
        )
        arguments = walk_arguments(launch, walk, "x", "dx", peels_tail=True) | {
            "order": float(scalars["order"]) if rule == "power" else 0.0,
            "scale": float(scalars["scale"]),
            "count": float(launch.sizes["width"]),
            "RULE": rule,
            "AXIS": int(Reading.of(launch).is_inner),
        }
        layouts = [launch.tensors["dy"], launch.tensors["x"], *infos, launch.tensors["dx"]]
        spread = bind_walk(launch, config, bind, spread_gradient, walk, layouts, arguments)
        names = list(launch.tensors)

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            spread(named["dy"], named["x"], *(*find_a(named), *find_b(named))[:2], named["dx"])

        return run

    def _bind_source(
        self, launch: Launch, config: Config, bind: Bind, source: _Source
    ) -> tuple[list[TensorInfo | None], Any]:
        """The layouts of what it gives, and the function that gives that from the call's tensors."""
        if not isinstance(source, Combiner):
            return [launch.tensors.get(source or "")], lambda named: [named.get(source)]
        layout = TensorInfo.dense([launch.sizes["rows"]], source.accumulator(launch))
        given = "y" if "tie" in source.term else ""
        layouts: list[TensorInfo | None] = [layout] * min(source.states, 2)
        absent = [None] * (3 - len(layouts))
        fold = self.bind_fold(launch, config, bind, source, launch.tensors.get(given), [*layouts, *absent])
        allocate = bind.allocator(layout)

        def find(named: Any) -> Any:
            folded = [allocate() for _ in layouts]
            fold(named["x"], named.get(given), *folded, *absent)
            return folded

        return layouts, find
