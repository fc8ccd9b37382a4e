"""The GEMM epilogue, from the fp32 accumulator to the output: scales, alpha, bias and saturation."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.records import Bind, Grid, Launch, Runner, TensorInfo

EPILOGUE_INPUTS = ("bias", "a_scale", "b_scale")
"""The tensors that only the epilogue reads."""


@triton.jit
def _load_broadcast(
    ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, M: tl.tensor, N: tl.tensor,
    row_stride: tl.tensor, col_stride: tl.tensor, ALONG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a bias or scale only along the axes on which it varies, not once per output element."""
    if ALONG == "both":
        return load_wide(ptr + rows * row_stride + cols * col_stride, (rows < M) & (cols < N))
    elif ALONG == "rows":
        return load_wide(ptr + rows * row_stride, rows < M)
    elif ALONG == "columns":
        return load_wide(ptr + cols * col_stride, cols < N)
    else:
        return tl.load(ptr).to(tl.float32)


@triton.jit
def epilogue(
    acc: tl.tensor, rows: tl.tensor, cols: tl.tensor, M: tl.tensor, N: tl.tensor,
    bias_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 output at `rows` [n, 1] and `cols` [1, n]. The pointers may be None.

    The other parameters have the names that `matmul_arguments` gives them.
    """
    if a_scale_ptr is not None:
        acc *= _load_broadcast(a_scale_ptr, rows, cols, M, N, 1, 0, A_SCALE)
        acc *= _load_broadcast(b_scale_ptr, rows, cols, M, N, 0, 1, B_SCALE)
    if alpha is not None:
        acc *= alpha
    if bias_ptr is not None:
        acc += beta * _load_broadcast(bias_ptr, rows, cols, M, N, bias_row_stride, bias_col_stride, BIAS)
    if LIMIT is not None:  # fp8 output saturates, and NaN propagates
        acc = tl.where(acc > LIMIT, LIMIT, tl.where(acc < -LIMIT, -LIMIT, acc))
    return acc


def matmul_arguments(launch: Launch) -> dict[str, Any]:
    """The GEMM's sizes, `INDEX`, and the epilogue's scalars."""
    bias, a_scale, b_scale = layouts(launch, *EPILOGUE_INPUTS)
    return {
        "M": launch.sizes["rows"],
        "N": launch.sizes["columns"],
        "K": launch.sizes["depth"],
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


def bind_with_epilogue(
    launch: Launch, bind: Bind, function: Any, grid: Grid, matrices: Sequence[TensorInfo], /, **arguments: Any
) -> Runner:
    """Binds a Triton function whose tensors are `a`, `b`, the `EPILOGUE_INPUTS` and `y`.

    `matrices` are the layouts in which it takes `a`, `b` and `y`, for example TMA descriptors.
    """
    a, b, y = matrices
    matmul = bind(function, grid, [a, b, *layouts(launch, *EPILOGUE_INPUTS), y], **arguments)
    select = tensor_getter(launch, "a", "b", *EPILOGUE_INPUTS, "y")
    return lambda *tensors: matmul(*select((*tensors, None)))


def layouts(launch: Launch, *names: str) -> list[TensorInfo | None]:
    return [launch.tensors[name] if _is_read(launch, name) else None for name in names]


def tensor_getter(launch: Launch, *names: str) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Selects the tensors that `layouts` describes, from a runner's tensors with None appended."""
    order = list(launch.tensors)
    return itemgetter(*(order.index(name) if _is_read(launch, name) else -1 for name in names))


def _is_read(launch: Launch, name: str) -> bool:
    """With a `beta` of 0, not even a NaN in the bias reaches the result."""
    return name in launch.tensors and (name != "bias" or launch.scalars["beta"] != 0)


def _varies_along(info: TensorInfo | None) -> str:
    _, by_row, by_column = info.strides if info else (0, 0, 0)
    return ("neither", "columns", "rows", "both")[2 * bool(by_row) + bool(by_column)]
