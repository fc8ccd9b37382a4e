"""grouped_mm. A 2-D operand is ragged: `offs` has the end of each group's slice of it."""

from collections.abc import Sequence
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import (
    Benchmark,
    Formula,
    Lowering,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, another_like, check_floating, is_floating
from kernport.specs.experts import samples
from kernport.specs.matmul.matrices import bmm
from kernport.specs.precision import allows_tf32
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import Staged

_NAME = "grouped_mm"


def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product for each group, as `torch._grouped_mm`, in any layout. `offs` has the groups' int32 ends.

    They slice the rows of `input` [M, K] for `mat2` [groups, K, N], the columns of `mat2` [K, N] for `input`
    [groups, M, K], or K if both are 2-D, which gives [groups, M, N]. What lies past the last end is ignored,
    and is zero in the result. Without `offs`, both are 3-D and this is `bmm`.
    """
    _check(input, mat2, offs)
    _check_options(input, bias, out_dtype)
    y: Tensor = _forward(input, mat2, offs, False)[0]
    return y


def _check_options(input: Tensor, bias: Any, out_dtype: Any) -> None:
    if bias is not None:
        raise RuntimeError(f"{_NAME} takes no bias, as PyTorch's does not")
    if out_dtype not in (None, input.dtype):
        raise RuntimeError(f"{_NAME} expects out_dtype to be {input.dtype}, as input is, but got {out_dtype}")


def _check(a: Tensor, b: Tensor, offs: Any) -> None:
    check_floating(_NAME, input=a, mat2=b)
    if not (a.dim() in (2, 3) and b.dim() in (2, 3) and a.shape[-1] == b.shape[-2]):
        raise RuntimeError(
            f"{_NAME} expects [M, K] and [K, N], or stacks of them, "
            f"but got {list(a.shape)} and {list(b.shape)}"
        )
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"{_NAME} expects input and mat2 to have one dtype, but got {a.dtype} and {b.dtype}"
        )
    if (offs is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError(f"{_NAME} expects offs if an operand is 2-D, and only then")
    if not (offs is None or (isinstance(offs, Tensor) and offs.dim() == 1 and offs.dtype == torch.int32)):
        found = f"{offs.dtype} {list(offs.shape)}" if isinstance(offs, Tensor) else type(offs).__name__
        raise RuntimeError(f"{_NAME} expects offs to be a vector of int32, but got {found}")
    first, *others = [x.shape[0] for x in (a, b, offs) if x is not None and x.dim() != 2]
    if any(other != first for other in others):
        raise RuntimeError(f"{_NAME} expects one count of groups, but got {first} and {others[0]}")


def _ragged_size(a: Tensor, b: Tensor) -> int:
    return b.shape[1] if a.dim() == 3 else a.shape[0] if b.dim() == 3 else a.shape[1]


def _group_sizes(offs: Tensor, total: int) -> list[int]:
    """And last, the count of what is in no group."""
    ends = [total] * offs.shape[0] if offs.is_meta else offs.tolist()
    sizes = [end - start for start, end in pairwise([0, *ends, total])]
    if not offs.is_meta and min(sizes) < 0:
        raise IndexError(f"{_NAME} expects offs to rise from 0 to at most {total}, but got {ends}")
    return sizes


def _forward(a: Tensor, b: Tensor, offs: Tensor | None, tf32: bool) -> Tensors:
    _check(a, b, offs)
    # PyTorch's op ignores autocast.
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        y = torch.bmm(a, b) if offs is None else _by_groups(a, b, _group_sizes(offs, _ragged_size(a, b)))
    return y.contiguous(), a.new_ones((), dtype=torch.int32)


def _by_groups(a: Tensor, b: Tensor, sizes: list[int]) -> Tensor:
    if a.dim() == 3:
        return _by_groups(b.mT, a.mT, sizes).mT
    if len(sizes) == 1:  # no group, yet a result that has a gradient
        return a[None][:0] @ b if b.dim() == 2 else a[:, :0] @ b.sum(0)[:0]
    if b.dim() == 2:
        return torch.stack([*map(torch.mm, a.split(sizes, 1)[:-1], b.split(sizes)[:-1])])
    return F.pad(torch.cat([*map(torch.mm, a.split(sizes)[:-1], b.unbind())]), (0, 0, 0, sizes[-1]))


def _arguments(
    input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Staged:
    if not (is_floating(input, mat2) and isinstance(offs, Tensor)):
        return NOT_FLOATING
    _check_options(input, bias, out_dtype)
    return (input, mat2, offs), (allows_tf32(input, "matmul"),)


def _batched_too(spec: OpSpec[..., Any], function: Any) -> Any:
    @wraps(function)
    def grouped_mm(
        input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
    ) -> Any:
        if offs is not None:
            return function(input, mat2, offs, bias, out_dtype)
        _check(input, mat2, offs)
        _check_options(input, bias, out_dtype)
        return bmm(input, mat2, input.dtype)

    return grouped_mm


def _verify(inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[-1], f"{_NAME}: offs falls, or passes the end of its dim"):
        a, b, offs = inputs
        _group_sizes(offs, _ragged_size(a, b))


def _describe(input: Tensor, mat2: Tensor, offs: Tensor, tf32: bool) -> Problem | str:
    """The kernels see the ragged dim first. A ragged N is the transposed product's ragged M."""
    _check(input, mat2, offs)
    if _ragged_size(input, mat2) >= 2**30:
        return "the kernels take a ragged dim of less than 2^30"
    batch = offs.shape[:1] if input.dim() == mat2.dim() else ()
    a, b = TensorInfo.of(input), TensorInfo.of(mat2)
    y = TensorInfo.dense([*batch, input.shape[-2], mat2.shape[-1]], input.dtype)
    copied = () if offs.is_contiguous() else ("offs",)
    ends = TensorInfo.dense(offs.shape, offs.dtype) if copied else TensorInfo.of(offs)
    if input.dim() == 3:
        tensors = {"b": a.transposed, "a": b.transposed, "offs": ends, "y": y.transposed}
    else:
        tensors = {"a": a.transposed if batch else a, "b": b, "offs": ends, "y": y}
    return Problem(
        sizes={"rows": _ragged_size(input, mat2), "experts": offs.shape[0]},
        tensors=tensors | {"valid": VALID},
        outputs=(y, VALID),
        scalars={"allows_tf32": tf32},
        copied=copied,
        verify=_verify,
    )


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs_grad: Sequence[bool]
) -> tuple[Tensors, Options]:
    """Saves each operand only if the other needs a gradient."""
    (a, b, offs), (needs_a, needs_b, *_) = tensors, needs_grad
    transposed = tuple([x.dim() == 3 and x.stride(1) == 1 and x.stride(2) != 1 for x in (a, b)])
    return (a if needs_b else None, b if needs_a else None, offs), transposed


def _gradients(
    call: Any, needs_grad: Any, upstream: Tensor, a: Tensor, b: Tensor, offs: Tensor, *transposed: bool
) -> Tensors:
    """Each is another of the forms. A transposed stack gets a transposed gradient, which saves a copy."""

    def product(is_transposed: bool, left: Tensor, right: Tensor) -> Any:
        return (
            call(grouped_mm, right.mT, left.mT, offs).mT
            if is_transposed
            else call(grouped_mm, left, right, offs)
        )

    return (
        product(transposed[0], upstream, b.mT) if needs_grad[0] else None,
        product(transposed[1], a.mT, upstream) if needs_grad[1] else None,
    )


def _from_aten(*args: Any, **kwargs: Any) -> Any:
    return grouped_mm(*args, **kwargs)


def _example(input: Tensor, dim: int, columns: int = 0, groups: int = 8) -> tuple[Any, ...]:
    """A layer of experts, with rows that are dealt at random."""
    a = input.flatten(0, -2)
    dealt = torch.randint(groups, (len(a), 1), device=a.device) <= torch.arange(groups, device=a.device)
    return a, another_like(a, groups, columns or a.shape[1], a.shape[1]).mT, dealt.sum(0, dtype=torch.int32)


grouped_mm = define(
    OpSpec(
        name=_NAME,
        reference=_grouped_mm,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor mat2, Tensor offs, bool allows_tf32) -> (Tensor, Tensor)",
            reference=_forward,
            describe=_describe,
            reads_values=True,
        ),
        formula=Formula(save=_save, gradients=_gradients),
        results=1,
        wrap=_batched_too,
        kernels=kernel_family(
            _NAME, stages="forward", uses_dot=True, tiled="kernport.kernels.experts.grouped_mm:GroupedMM"
        ),
        lowerings=[Lowering(name="_grouped_mm", call=_from_aten)] * hasattr(torch, "_grouped_mm"),
        samples=samples.GROUPED_MM,
        error_samples=samples.GROUPED_MM_ERRORS,
        benchmarks=[Benchmark(shape=(65536, 2048), variant={"columns": 1536, "groups": 128})],
        small_shape=(8, 256),
        example=_example,
    )
)
