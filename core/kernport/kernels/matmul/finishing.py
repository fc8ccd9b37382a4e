"""From a product's float32 sums to its result: scales, bias and saturation."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.records import Bind, Grid, Launch, Runner, TensorInfo

__all__ = ["bind_with_terms", "finish_sums"]

TERMS = ("bias", "a_scale", "b_scale")
"""The tensors that only `finish_sums` reads."""


@triton.jit
def _load_term(
    term_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    row_stride: tl.tensor, col_stride: tl.tensor, ALONG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A broadcast term is read once, and not once for each element."""
    if ALONG == "both":
        return load_wide(term_ptr + rows * row_stride + cols * col_stride, (rows < n_rows) & (cols < n_cols))
    elif ALONG == "rows":
        return load_wide(term_ptr + rows * row_stride, rows < n_rows)
    elif ALONG == "columns":
        return load_wide(term_ptr + cols * col_stride, cols < n_cols)
    else:
        return tl.load(term_ptr).to(tl.float32)


@triton.jit
def finish_sums(
    sums: tl.tensor, rows: tl.tensor, cols: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor,
    bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 result at `rows`, [n, 1], and `cols`, [1, n]. The pointers may be None.

    The other parameters have the names that `Tiled.arguments` gives them.
    """
    if a_scale_ptr is not None:
        sums *= _load_term(a_scale_ptr, rows, cols, n_rows, n_cols, 1, 0, A_SCALE)
        sums *= _load_term(b_scale_ptr, rows, cols, n_rows, n_cols, 0, 1, B_SCALE)
    if alpha is not None:
        sums *= alpha
    if bias_ptr is not None:
        sums += beta * _load_term(
            bias_ptr, rows, cols, n_rows, n_cols, bias_row_stride, bias_col_stride, BIAS
        )
    if LIMIT is not None:  # an fp8 result saturates, and a NaN stays
        sums = tl.where(sums > LIMIT, LIMIT, tl.where(sums < -LIMIT, -LIMIT, sums))
    return sums


def product_arguments(launch: Launch) -> dict[str, Any]:
    """The sizes, `INDEX`, and the scalars of `finish_sums`."""
    bias, a_scale, b_scale = layouts(launch, *TERMS)
    return {
        "n_rows": launch.sizes["rows"],
        "n_cols": launch.sizes["columns"],
        "depth": launch.sizes["depth"],
        "bias_row_stride": bias.strides[1] if bias else 0,
        "bias_col_stride": bias.strides[2] if bias else 0,
        "alpha": None if launch.scalars["alpha"] == 1 else launch.scalars["alpha"],
        "beta": launch.scalars["beta"],
        "BIAS": _varies_along(bias),
        "A_SCALE": _varies_along(a_scale),
        "B_SCALE": _varies_along(b_scale),
        "LIMIT": launch.scalars["limit"],
        "INDEX": tl.int64 if launch.needs_int64 else tl.int32,
    }


def bind_with_terms(
    launch: Launch, bind: Bind, function: Any, grid: Grid, matrices: Sequence[TensorInfo], /, **arguments: Any
) -> Runner:
    """A product's runner, from a Triton function whose tensors are `a`, `b`, `finish_sums`'s three, and `y`.

    `matrices` are `a`, `b` and `y` as the function is to get them, for example as descriptors.
    """
    a, b, y = matrices
    multiply = bind(function, grid, [a, b, *layouts(launch, *TERMS), y], **arguments)
    pick = picker(launch, "a", "b", *TERMS, "y")
    return lambda *tensors: multiply(*pick((*tensors, None)))


def layouts(launch: Launch, *names: str) -> list[TensorInfo | None]:
    return [launch.tensors[name] if _is_read(launch, name) else None for name in names]


def picker(launch: Launch, *names: str) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a runner's tensors and a last None to those that `layouts` describes."""
    order = list(launch.tensors)
    return itemgetter(*(order.index(name) if _is_read(launch, name) else -1 for name in names))


def _is_read(launch: Launch, name: str) -> bool:
    """With a `beta` of 0, not even a NaN in the bias reaches the result."""
    return name in launch.tensors and (name != "bias" or launch.scalars["beta"] != 0)


def _varies_along(term: TensorInfo | None) -> str:
    _, by_row, by_column = term.strides if term else (0, 0, 0)
    return ("neither", "columns", "rows", "both")[2 * bool(by_row) + bool(by_column)]
