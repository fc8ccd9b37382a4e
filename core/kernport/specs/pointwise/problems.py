"""A pointwise call's dtypes, shape and errors, and from those the problem that its kernel gets."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo, dtype_name
from kernport.records.pointwise import Operand, PointwiseCall, Signature
from kernport.specs.pointwise.definition import POSITION, Pointwise
from kernport.specs.pointwise.layouts import expanded_strides, result_layout, walk_along
from kernport.specs.pointwise.overlap import check_no_self_overlap
from kernport.specs.pointwise.promotion import casts_of, check_cast, common_dtype, compute_dtype
from kernport.specs.pointwise.staging import Argument, Call, unstaged
from kernport.specs.walks import REAL_DTYPES, broadcast_shape, is_representable
from kernport.symbolic.numbers import as_float, as_int, pinned


class Result(NamedTuple):
    common: torch.dtype
    layout: TensorInfo


def result_of(op: Pointwise, call: Call) -> Result:
    named = zip(op.signature.parameters, call.arguments, strict=True)
    operands = {name: each for name, each in named if each.dtype and name not in op.parameters}
    common = common_dtype([each for name, each in operands.items() if name not in op.conditions])
    promotion = op.promotion(*call.values) if callable(op.promotion) else op.promotion
    if promotion == "float" and not (common.is_floating_point or common.is_complex):
        common = call.default
    tensors = [each.value for each in operands.values() if each.place is not None]
    shape, dtype = (
        _broadcast([tensor.shape for tensor in tensors]),
        torch.bool if promotion == "bool" else common,
    )
    return Result(common, result_layout(tensors, shape, dtype, has_numbers=len(tensors) < len(operands)))


def _broadcast(shapes: Sequence[Sequence[int]]) -> Sequence[int]:
    """It raises PyTorch's error."""
    if all(tuple(shape) == tuple(shapes[0]) for shape in shapes):
        return tuple(shapes[0]) if shapes else ()
    if (shape := broadcast_shape(*shapes)) is None:
        stand_ins = [torch.empty((), device="cpu").expand(each) for each in shapes]
        return tuple(torch.broadcast_tensors(*stand_ins)[0].shape)
    return shape


def check_fits(tensor: Tensor, result: TensorInfo) -> None:
    """That the result can be written to it."""
    check_cast(result.dtype, tensor.dtype)
    if tuple(tensor.shape) != result.shape:
        raise RuntimeError(
            f"output with shape {list(tensor.shape)} doesn't match the broadcast shape {list(result.shape)}"
        )
    check_no_self_overlap(tensor)


def describe(op: Pointwise, *arguments: Any) -> Problem | str:
    tensors, calls, outputs = arguments[:-3], list[PointwiseCall](), list[TensorInfo]()
    first = 0
    for call in unstaged(tensors, *arguments[-3:]):
        result = result_of(op, call)
        _check(op, call, result)
        dtypes = result.common, *(tensor.dtype for tensor in call.tensors)
        if others := [dtype for dtype in dtypes if dtype not in REAL_DTYPES]:
            return f"it does not take {dtype_name(others[0])}"
        made = [] if call.outs else [result.layout] * op.n_results
        places = [*range(first, first + len(call.tensors))]
        places += [len(tensors) + len(outputs) + at for at in range(len(made))]
        calls.append(_planned(op, call, result, made, tuple(places)))
        outputs += made
        first += len(call.tensors)
    walk = max((call.walk for call in calls), key=lambda walk: walk.n_rows * walk.width)
    return Problem(
        sizes=walk.sizes,
        tensors={f"x{at}": TensorInfo.of(tensor) for at, tensor in enumerate(tensors)}
        | {f"y{at}": layout for at, layout in enumerate(outputs)},
        outputs=tuple(outputs),
        scalars={"walk": walk, "calls": tuple(calls)},
    )


def _check(op: Pointwise, call: Call, result: Result) -> None:
    shape = result.layout.shape
    for name, each in zip(op.signature.parameters, call.arguments, strict=True):
        is_tensor = name in op.parameters and each.rank == 2
        if is_tensor and tuple(_broadcast([shape, each.value.shape])) != shape:
            raise RuntimeError(
                f"output with shape {list(shape)} doesn't match {name}'s shape {list(each.value.shape)}"
            )
    if op.reference:
        _ask_pytorch(op, tuple(_like(each, result.common) for each in call.arguments))
    for place in call.outs:
        check_fits(call.tensors[place], result.layout)


def _like(argument: Argument, common: torch.dtype) -> tuple[Any, ...]:
    """All that PyTorch's checks look at, and nothing that changes from step to step."""
    value = argument.value
    if argument.rank:
        return Tensor, argument.dtype, argument.rank - 1
    kind = value.__class__
    if argument.dtype and is_representable(common, value):
        # The sign counts: integers have no negative powers, and an in-place leaky_relu no negative slope.
        return kind, kind(-2 if value < 0 else 2)
    return kind, pinned(value)


@lru_cache(maxsize=4096)
def _ask_pytorch(op: Pointwise, arguments: tuple[tuple[Any, ...], ...]) -> None:
    """Runs the reference on stand-ins of one element, so that it raises for whatever PyTorch refuses."""
    assert op.reference
    values = [
        torch.ones([1] * facts[1], dtype=facts[0], device="cpu") if kind is Tensor else facts[0]
        for kind, *facts in arguments
    ]
    op.reference(**dict(zip(op.signature.parameters, values, strict=True)))


def _planned(
    op: Pointwise, call: Call, result: Result, made: Sequence[TensorInfo], places: tuple[int, ...]
) -> PointwiseCall:
    common, shape = result.common, result.layout.shape
    compute = compute_dtype(common) if op.widens else common
    operands, scalars = [], list[int | float]()

    def scalar(value: Any, casts: tuple[torch.dtype, ...]) -> Operand:
        scalars.append(_as_argument(value, casts[0]))
        return Operand(source="scalar", which=len(scalars) - 1, casts=casts)

    for name, each in zip(op.signature.parameters, call.arguments, strict=True):
        casts = casts_of(each, common, compute, rounds_scalars=op.rounds_scalars)
        casts = (torch.bool,) if name in op.conditions else casts
        if each.place is not None:
            operands.append(Operand(source="tensor", which=each.place, casts=casts))
        else:
            operands.append(scalar(each.value, casts) if each.dtype else _constant(each.value))
    strides = {f"t{at}": expanded_strides(tensor, shape) for at, tensor in enumerate(call.tensors)}
    strides |= {f"t{len(call.tensors) + at}": layout.strides for at, layout in enumerate(made)}
    for extra in op.extras(common, *call.values):
        if extra is POSITION:
            strides["position"] = TensorInfo.dense(shape, common).strides
            operands.append(Operand(source="position", casts=(compute,)))
        else:
            operands.append(scalar(extra, (compute,)) if isinstance(extra, float) else _constant(extra))
    signature = Signature(
        formula=op.formula,
        operands=tuple(operands),
        dtypes=tuple(tensor.dtype for tensor in (*call.tensors, *made)),
        results=call.outs or tuple(range(len(call.tensors), len(places))),
        result_dtype=result.layout.dtype,
        widens=op.widens,
    )
    walk = walk_along(f"t{signature.results[0]}", shape, strides)
    return PointwiseCall(signature=signature, tensors=places, scalars=tuple(scalars), walk=walk)


def _constant(value: Any) -> Operand:
    return Operand(source="constant", which=repr(value))


def _as_argument(value: Any, dtype: torch.dtype) -> int | float:
    """A float32 or an int64, which the kernel casts to `dtype`."""
    if dtype.is_floating_point:
        return as_float(value)
    if dtype == torch.bool:
        return int(value != 0)
    if isinstance(value, float) and not -math.inf < value < math.inf:
        raise RuntimeError(f"value cannot be converted to type {dtype_name(dtype)} without overflow")
    return as_int(value) - (2**64 if value >= 2**63 else 0)
