"""masked_fill, masked_select and triu."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernport.records import (
    AtenOp,
    Backward,
    Benchmark,
    Formula,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.indexing import lowerings
from kernport.specs.indexing import shape_samples as samples
from kernport.specs.indexing.compaction import compaction_problem, expansion_problem
from kernport.specs.reductions.sums import sum as sum_over
from kernport.specs.walks import (
    IRREGULAR,
    REAL_DTYPES,
    SQUARE,
    Staged,
    as_integer,
    as_scalar_tensor,
    broadcast_shape,
    by_position,
    copy_problem,
    refused,
)


def _masked_fill(input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """A copy with `value` wherever `mask` is set, as `torch.masked_fill`. The two broadcast."""
    return torch.masked_fill(input, mask, value)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` is set, in order, as `torch.masked_select`. The two broadcast."""
    return torch.masked_select(input, mask)


def _triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below `diagonal`, as `torch.triu`."""
    return torch.triu(input, diagonal)


def _fill_arguments(input: Tensor, mask: Tensor, value: Any) -> Staged:
    value = as_scalar_tensor(input, value)
    return ((input, mask, value), ()) if value is not None and isinstance(mask, Tensor) else IRREGULAR


def _select_arguments(input: Tensor, mask: Tensor) -> Staged:
    return ((input, mask), ()) if isinstance(input, Tensor) and isinstance(mask, Tensor) else IRREGULAR


def _triu_arguments(input: Tensor, diagonal: int = 0) -> Staged:
    offset = as_integer(diagonal)
    return ((input,), (offset,)) if isinstance(input, Tensor) and offset is not None else IRREGULAR


def _describe_fill(input: Tensor, mask: Tensor, value: Tensor) -> Problem | str:
    shape = broadcast_shape(input.shape, mask.shape)
    if shape is None or mask.dtype != torch.bool:
        return refused(_masked_fill, input, mask, value)
    return copy_problem({"x": input, "mask": mask, "value": value}, shape)


def _describe_select(input: Tensor, mask: Tensor) -> Problem | str:
    shape = broadcast_shape(input.shape, mask.shape)
    if shape is None or mask.dtype != torch.bool:
        return refused(_masked_select, input, mask)
    return compaction_problem({"x": input, "mask": mask}, shape, partial(_selection, input.dtype))


def _selection(dtype: torch.dtype, count: int) -> TensorInfo:
    return TensorInfo.dense([count], dtype)


def _describe_triu(input: Tensor, diagonal: int) -> Problem | str:
    if input.dim() < 2:
        return refused(_triu, input, diagonal)
    rows, width = input.shape[-2:]
    column_minus_row = (*[0] * (input.dim() - 2), -1, 1)
    return copy_problem(
        {"x": input}, input.shape, {"mask": column_minus_row}, diagonal=max(-rows, min(diagonal, width))
    )


def _save_fill(tensors: Tensors, *_: Any) -> tuple[Tensors, Options]:
    _input, mask, _value = tensors
    return (mask,), ()


def _fill_gradients(call: Any, needs_grad: Any, upstream: Tensor, mask: Tensor) -> Tensors:
    needs_input, _, needs_value, *_ = needs_grad
    dinput = call(masked_fill, upstream, mask, 0) if needs_input else None
    dvalue = call(sum_over, call(masked_fill, upstream, ~mask, 0)) if needs_value else None
    return dinput, None, dvalue


def _save_select(tensors: Tensors, *_: Any) -> tuple[Tensors, Options]:
    input, mask = tensors
    return (mask,), (tuple(broadcast_shape(input.shape, mask.shape) or ()),)


def _triu_gradients(call: Any, _: Any, upstream: Tensor, diagonal: int) -> Tensors:
    return (call(triu, upstream, diagonal),)


def _random_mask(tensor: Tensor) -> Tensor:
    return torch.rand(tensor.shape, device=tensor.device) < 0.5


masked_fill = define(
    OpSpec(
        name="masked_fill",
        reference=_masked_fill,
        arguments=_fill_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor mask, Tensor value) -> Tensor",
            # `torch.masked_fill` would sync with the device to read the value.
            reference=lambda input, mask, value: torch.where(mask, value, input).contiguous(),
            describe=_describe_fill,
        ),
        formula=Formula(save=_save_fill, gradients=_fill_gradients),
        kernels=kernel_family(
            "masked_fill", stages="forward", dtypes=REAL_DTYPES, copy="kernport.kernels.indexing.copies:Fill"
        ),
        aten=[
            AtenOp(name=f"masked_fill.{overload}", arguments=by_position("input", "mask", "value"))
            for overload in ("Scalar", "Tensor")
        ],
        lowerings=lowerings.MASKED_FILL,
        samples=samples.MASKED_FILL,
        error_samples=samples.MASKED_FILL_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, mask, value: (2 * input.nbytes + mask.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, _random_mask(tensor), 0.0),
    )
)
masked_select = define(
    OpSpec(
        name="masked_select",
        reference=_masked_select,
        arguments=_select_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor mask) -> Tensor",
            reference=_masked_select,
            describe=_describe_select,
            traceable=False,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor mask, SymInt[] shape) -> Tensor",
            reference=lambda upstream, mask, shape: upstream.new_zeros(shape).masked_scatter(mask, upstream),
            describe=expansion_problem,
            save=_save_select,
        ),
        kernels=[
            *kernel_family(
                "masked_select",
                stages="forward",
                dtypes=REAL_DTYPES,
                compaction="kernport.kernels.indexing.compaction:Compaction",
            ),
            *kernel_family(
                "masked_select", stages="backward", expansion="kernport.kernels.indexing.compaction:Expansion"
            ),
        ],
        aten=[AtenOp(name="masked_select", arguments=by_position("input", "mask"))],
        samples=samples.MASKED_SELECT,
        error_samples=samples.MASKED_SELECT_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input, mask: (input.nbytes * 3 // 2 + mask.nbytes,) * 2,
        example=lambda tensor, dim: (tensor, _random_mask(tensor)),
    )
)
triu = define(
    OpSpec(
        name="triu",
        reference=_triu,
        arguments=_triu_arguments,
        forward=Stage(
            schema="(Tensor input, SymInt diagonal) -> Tensor",
            reference=lambda input, diagonal: torch.triu(input, diagonal).contiguous(),
            describe=_describe_triu,
        ),
        formula=Formula(save=lambda tensors, options, *_: ((), options), gradients=_triu_gradients),
        kernels=kernel_family(
            "triu", stages="forward", dtypes=REAL_DTYPES, copy="kernport.kernels.indexing.copies:Triangle"
        ),
        aten=[AtenOp(name="triu", arguments=by_position("input", "diagonal"))],
        samples=samples.TRIU,
        error_samples=samples.TRIU_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE)],
        traffic=lambda input: (input.nbytes * 3 // 2,) * 2,
    )
)
