"""What the losses that are fused with an output head share.

A forward may compute gradients *early*, for an upstream gradient of 1 and a sum over the tokens, while it has
the logits. Its last four outputs are those of the input, the weight and the bias, and the `tail`. The
backward then only scales them. Without them it computes the logits again.

The weight's gradient is rounded to half precision at most one and a half times. Either it is kept in float32,
or it covers only the first half of the tokens: the `tail` is then the logits' gradient for the rest, with
rows of `padded_width`, and the backward adds its product before it rounds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import Problem, TensorInfo, Tensors
from kernport.specs.common import (
    NOTHING_KEPT,
    another_like,
    as_gradient_of,
    as_matrix,
    check_floating,
    dense_like,
    is_autocast,
    wants_gradient,
    widened,
)
from kernport.specs.rows import STATISTICS, flat
from kernport.tuning.sizes import padded_width

EARLY_SCHEMA = "Tensor? early_input, Tensor? early_weight, Tensor? early_bias, Tensor? tail"
LATE = (False, False, False)

_EARLY_NAMES = ("early_dx", "early_dw", "early_dbias", "tail")
# Up to here, products wait for the weight to arrive, and a fourth costs less than a pass over its gradient.
_FEW_TOKENS = 512


def autocast_head(*tensors: Any) -> Tensors:
    """As autocast treats the arguments of `linear`."""
    return tuple(t.to(torch.get_autocast_dtype(t.device.type)) if is_autocast(t) else t for t in tensors)


def check_head(op: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    check_floating(op, input=input, weight=weight, **({} if bias is None else {"bias": bias}))
    if input.dim() < 1 or weight.dim() != 2 or input.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"{op} expects an input [..., hidden] and a weight [classes, hidden], "
            f"but got {list(input.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{op} expects a bias [{weight.shape[0]}], but got {list(bias.shape)}")
    dtypes = [tensor.dtype for tensor in autocast_head(input, weight, bias) if tensor is not None]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(f"{op} expects an input and its head to have one dtype, but got {dtypes}")


def choose_early(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[bool, ...]:
    """float16 waits for the backward, because without the upstream loss scale its gradients underflow."""
    if input.dtype == torch.float16 or _count_tokens(input) <= _FEW_TOKENS:
        return LATE
    return wants_gradient(input), wants_gradient(weight), wants_gradient(bias)


def _count_tokens(input: Tensor) -> int:
    return math.prod(input.shape[:-1])


def _tail_rows(input: Tensor) -> int:
    """Half the tokens, as long as their logits are smaller than a float32 gradient of the weight."""
    tokens = _count_tokens(input)
    return (tokens + 1) // 2 if input.dtype.itemsize == 2 and tokens <= 4 * input.shape[-1] else 0


def early_outputs(input: Tensor, weight: Tensor, early: Sequence[bool]) -> dict[str, TensorInfo | None]:
    classes, tail_rows = weight.shape[0], _tail_rows(input) if early[1] else 0
    layouts = (
        dense_like(input, early[0]),
        TensorInfo.dense(weight.shape, weight.dtype if tail_rows else torch.float32) if early[1] else None,
        TensorInfo.dense([classes], torch.float32) if early[2] else None,
        TensorInfo.dense([tail_rows, padded_width(classes)], input.dtype) if tail_rows else None,
    )
    return dict(zip(_EARLY_NAMES, layouts, strict=True))


def early_reference(gradient: Tensor, input: Tensor, weight: Tensor, early: Sequence[bool]) -> Tensors:
    """`gradient` is that of the logits."""
    rows, x = as_matrix(gradient).to(input.dtype), as_matrix(input)
    dx = (rows @ weight).view(input.shape) if early[0] else None
    dw = tail = None
    if early[1] and (tail_rows := _tail_rows(input)):
        dw = rows[:-tail_rows].T @ x[:-tail_rows]
        tail = torch.nn.functional.pad(
            rows[-tail_rows:], (0, padded_width(weight.shape[0]) - weight.shape[0])
        )
    elif early[1]:
        with torch.autocast(input.device.type if not input.is_meta else "cpu", enabled=False):
            dw = widened(rows).T @ widened(x)
    return dx, dw, widened(rows).sum(0) if early[2] else None, tail


def can_finish(early: Tensors, needs: Sequence[bool]) -> bool:
    """Whether the forward computed every gradient that is needed."""
    return all(kept is not None for kept, needed in zip(early, needs, strict=False) if needed)


def finished_reference(
    scale: Tensor, early: Tensors, head: Tensors, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the head's input, weight and bias, from the early ones."""
    dx, dw, dbias, tail = early
    if needs[1] and tail is not None:
        dw = dw + widened(tail[:, : dw.shape[0]]).T @ widened(as_matrix(head[0])[-tail.shape[0] :])
    return tuple(
        as_gradient_of(tensor, scale * widened(gradient)) if needed else None
        for tensor, gradient, needed in zip(head, (dx, dw, dbias), needs, strict=False)
    )


def head_gradients(gradient: Tensor, head: Tensors, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The same from the logits' gradient. This is the differentiable way."""
    input, weight = head[:2]
    rows = as_matrix(gradient).to(input.dtype)
    formulas: list[Callable[[], Tensor]] = [
        lambda: (rows @ weight).view(input.shape),
        lambda: rows.T @ as_matrix(input),
        lambda: rows.sum(0),
    ]
    return tuple(
        as_gradient_of(tensor, formula()) if needed else None
        for tensor, formula, needed in zip(head, formulas, needs, strict=False)
    )


def head_problem(
    inputs: Mapping[str, Tensor | None], outputs: Mapping[str, TensorInfo | None], **fields: Any
) -> Problem:
    """The inputs include `x` and `w`. Weights keep their strides, which are the matrix product's affair."""
    present = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    weights = {name: TensorInfo.of(t) for name, t in present.items() if name.removeprefix("teacher_") == "w"}
    copied = [name for name, tensor in present.items() if name not in weights and not tensor.is_contiguous()]
    infos = {name: dense_like(t) if name in copied else TensorInfo.of(t) for name, t in present.items()}
    infos |= outputs
    classes, hidden = weights["w"].shape
    return Problem(
        sizes={"groups": 1, "rows": _count_tokens(present["x"]), "width": classes, "hidden": hidden},
        tensors={name: weights.get(name) or flat(infos.get(name)) for name in (*inputs, *outputs)},
        outputs=tuple(outputs.values()),
        copied=tuple(copied),
        accumulators=(*STATISTICS, "early_dw", "early_dbias"),
        **fields,
    )


def head_backward_problem(
    upstream: Tensor,
    saved: Mapping[str, Tensor | None],
    early: Tensors,
    needs: Sequence[bool],
    overwrite: bool,
    scalars: Mapping[str, Any],
) -> Problem | str:
    """`needs` is for the first of the `saved`. With `overwrite`, early gradients are scaled in place."""
    if saved["stats"] is None:
        return NOTHING_KEPT
    outputs = {
        f"d{name}": dense_like(saved[name], needed) for name, needed in zip(saved, needs, strict=False)
    }
    kept = dict(zip(_EARLY_NAMES, early, strict=True))
    reused = {
        name: f"early_{name}"
        for name, info in outputs.items()
        if overwrite and info and info.dtype == getattr(kept.get(f"early_{name}"), "dtype", None)
    }
    return head_problem({"upstream": upstream, **saved, **kept}, outputs, reused=reused, scalars=scalars)


def example_head(hidden: Tensor, classes: int) -> Tensor:
    """A weight that gives the logits unit variance."""
    return another_like(hidden, classes, hidden.shape[-1], scale=max(hidden.shape[-1], 1) ** -0.5)
