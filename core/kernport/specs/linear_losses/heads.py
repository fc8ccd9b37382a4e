"""What the fused linear losses share: the LM head, and its gradients.

While it has a chunk's logits, the forward may compute the head's gradients *early*, for an upstream gradient
of 1 and a sum over the tokens. These four outputs are the `EarlyGradients`. The backward then only
scales them. With few tokens the forward holds its `logits` instead. Failing both, the backward recomputes
them.

The weight gradient is rounded to half precision at most one and a half times. Either it is accumulated in
float32, or it covers only the first half of the tokens. The `tail` then holds the logits' gradient for the
other half, in rows of `padded_width`, and the backward adds their wgrad GEMM before it rounds.
That of a float32 weight under autocast is never rounded.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import Problem, TensorInfo, Tensors
from kernport.specs.common import (
    NOTHING_KEPT,
    another_like,
    as_gradient_of,
    as_matrix,
    check_floating,
    check_result_dtype,
    dense_like,
    is_autocast,
    loss_dtype,
    widened,
)
from kernport.specs.rows import STATISTICS, flat
from kernport.tuning.sizes import padded_width

EARLY_SCHEMA = "Tensor? early_input, Tensor? early_weight, Tensor? early_bias, Tensor? tail"
NOT_EARLY = (False, False, False, False)
"""The option `early`: a flag each for the gradients of the input, weight and bias, and for the logits."""
_HELD_LOGITS = (False, False, False, True)

_PER_TOKEN_RESULTS = "logprobs", "entropy", "mean_logit", "dlogprobs", "dentropy", "dmean_logit"
_FEW_TOKENS = 512
# An early weight gradient costs two more passes over it, which only the GEMMs of so many tokens hide.
_MANY_TOKENS = 4096
_TAIL_TOKENS = 4
"""For each hidden unit."""


class Head(NamedTuple):
    """The operands of `linear`."""

    input: Tensor
    weight: Tensor
    bias: Any = None


class EarlyGradients(NamedTuple):
    """The fields have the names by which kernels know these tensors."""

    early_dx: Any = None
    early_dw: Any = None
    early_dbias: Any = None
    tail: Any = None


NO_EARLY_GRADIENTS = EarlyGradients()


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type) if is_autocast(tensor) else tensor.dtype


def casts_weight(input: Tensor, weight: Tensor) -> bool:
    """Whether a stage does autocast's cast itself, so that the weight's gradient needs none."""
    return input.dtype == torch.bfloat16 and weight.dtype == torch.float32


def as_operand(input: Tensor, weight: Tensor) -> Tensor:
    return weight.to(input.dtype) if casts_weight(input, weight) else weight


def check_head(
    op: str, input: Tensor, weight: Tensor, bias: Tensor | None = None, casts: bool = False
) -> None:
    check_floating(op, input=input, weight=weight, **({} if bias is None else {"bias": bias}))
    if input.dim() < 1 or weight.dim() != 2 or input.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"{op} expects an input [..., hidden] and a weight [classes, hidden], "
            f"but got {list(input.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{op} expects a bias [{weight.shape[0]}], but got {list(bias.shape)}")
    dtypes = [
        _autocast_dtype(tensor) for tensor in (input, input if casts else weight, bias) if tensor is not None
    ]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(f"{op} expects an input and its head to have one dtype, but got {dtypes}")


def check_target(op: str, input: Tensor, target: Tensor) -> None:
    if target.shape != input.shape[:-1]:
        # As in PyTorch, a wrong batch size is a ValueError.
        error = ValueError if target.dim() == input.dim() - 1 else RuntimeError
        raise error(
            f"{op} expects one target a token, {list(input.shape[:-1])}, but got {list(target.shape)}"
        )


def result_dtype(input: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return loss_dtype(input, input) if dtype is None else check_result_dtype(dtype)


def choose_early(head: Head, *others: Tensor | None, has_one_scale: bool = True) -> tuple[bool, ...]:
    """The option `early`. The `others` get no early gradient, and one scale must serve all tokens."""
    (input, weight, bias), tokens = head, count_tokens(head.input)
    if tokens <= _FEW_TOKENS:  # also without gradients: a second chunk would read the weight again
        return _HELD_LOGITS
    if not wants_gradient(*head, *others):
        return NOT_EARLY
    # In fp16 the gradients would underflow without the upstream loss scale.
    is_early = has_one_scale and input.dtype != torch.float16 and not wants_gradient(*others)
    has_small_logits = tokens < _MANY_TOKENS and tokens <= 2 * input.shape[-1]
    if has_small_logits and (wants_gradient(weight) or not is_early):
        return _HELD_LOGITS
    return (
        (wants_gradient(input), wants_gradient(weight), wants_gradient(bias), False)
        if is_early
        else NOT_EARLY
    )


def telling_counts(hidden: int) -> tuple[int, ...]:
    """A count of tokens for each set of kernels: with held logits, with a tail, and with neither."""
    return _FEW_TOKENS, _TAIL_TOKENS * hidden, _TAIL_TOKENS * hidden + _FEW_TOKENS


def held_logits(input: Tensor, weight: Tensor, early: Sequence[bool]) -> TensorInfo | None:
    return (
        TensorInfo.dense([count_tokens(input), padded_width(weight.shape[0])], input.dtype)
        if early[3]
        else None
    )


def held_reference(logits: Tensor, early: Sequence[bool]) -> Tensor | None:
    return _padded(as_matrix(logits.detach())) if early[3] else None


def _padded(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, padded_width(rows.shape[1]) - rows.shape[1]))


def count_tokens(input: Tensor) -> int:
    return math.prod(input.shape[:-1])


def _tail_rows(input: Tensor) -> int:
    """Half the tokens, as long as their logits take less memory than a float32 weight gradient."""
    tokens = count_tokens(input)
    return (tokens + 1) // 2 if input.dtype.itemsize == 2 and tokens <= _TAIL_TOKENS * input.shape[-1] else 0


def early_outputs(input: Tensor, weight: Tensor, early: Sequence[bool]) -> dict[str, TensorInfo | None]:
    has_dx, has_dw, has_dbias, _ = early
    classes, tail_rows = weight.shape[0], _tail_rows(input) if has_dw else 0
    dw_dtype = weight.dtype if tail_rows else torch.float32
    return EarlyGradients(
        early_dx=dense_like(input, has_dx),
        early_dw=TensorInfo.dense(weight.shape, dw_dtype) if has_dw else None,
        early_dbias=TensorInfo.dense([classes], torch.float32) if has_dbias else None,
        tail=TensorInfo.dense([tail_rows, padded_width(classes)], input.dtype) if tail_rows else None,
    )._asdict()


def early_reference(dlogits: Tensor, input: Tensor, weight: Tensor, early: Sequence[bool]) -> EarlyGradients:
    has_dx, has_dw, has_dbias, _ = early
    dlogits, x = as_matrix(dlogits).to(input.dtype), as_matrix(input)
    dx = (dlogits @ as_operand(input, weight)).view(input.shape) if has_dx else None
    tail_rows = _tail_rows(input) if has_dw else 0
    dw, done = None, x.shape[0] - tail_rows
    if tail_rows and weight.dtype == input.dtype:
        dw = dlogits[:done].T @ x[:done]
    elif has_dw:
        with torch.autocast(input.device.type if not input.is_meta else "cpu", enabled=False):
            dw = widened(dlogits[:done]).T @ widened(x[:done])
    tail = _padded(dlogits[done:]) if tail_rows else None
    return EarlyGradients(dx, dw, widened(dlogits).sum(0) if has_dbias else None, tail)


def covers(early: EarlyGradients, needs_dx: bool, needs_dw: bool, needs_dbias: bool = False) -> bool:
    """Whether the forward computed every gradient that is needed."""
    return not (
        (needs_dx and early.early_dx is None)
        or (needs_dw and early.early_dw is None)
        or (needs_dbias and early.early_dbias is None)
    )


def scale_early_gradients(scale: Tensor, early: EarlyGradients, head: Head, needs: Sequence[bool]) -> Tensors:
    """The head's gradients from the early ones: one for each of `needs`, which may omit the bias."""
    (dx, dw, dbias, tail), (_, needs_dw, *_) = early, needs
    if needs_dw and tail is not None:
        dw = dw + widened(tail[:, : dw.shape[0]]).T @ widened(as_matrix(head.input)[-tail.shape[0] :])
    return tuple(
        as_gradient_of(tensor, scale * widened(gradient)) if needed else None
        for tensor, gradient, needed in zip(head, (dx, dw, dbias), needs, strict=False)
    )


def head_gradients(dlogits: Tensor, head: Head, needs: Sequence[bool]) -> Tensors:
    """The same from the logits' gradient. Unlike the early gradients, these can be differentiated again."""
    dlogits = as_matrix(dlogits).to(head.input.dtype)
    formulas: list[Callable[[], Tensor]] = [
        lambda: (dlogits @ as_operand(*head[:2])).view(head.input.shape),
        lambda: dlogits.T @ as_matrix(head.input),
        lambda: dlogits.sum(0),
    ]
    return tuple(
        as_gradient_of(tensor, formula()) if needed else None
        for tensor, formula, needed in zip(head, formulas, needs, strict=False)
    )


def head_problem(
    inputs: Mapping[str, Tensor | None], outputs: Mapping[str, TensorInfo | None],
    extras: Collection[str] = (), **fields: Any,
) -> Problem:  # fmt: skip
    """The inputs include `x` and `w`. Weights keep their strides, which the GEMM handles.

    The call uses one of the `extras` if it has that tensor, or if that scalar is true.
    """
    present = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    weights = {name: TensorInfo.of(t) for name, t in present.items() if name.removeprefix("teacher_") == "w"}
    copied = [name for name, tensor in present.items() if name not in weights and not tensor.is_contiguous()]
    infos = {name: dense_like(t) if name in copied else TensorInfo.of(t) for name, t in present.items()}
    infos |= outputs
    classes, hidden = weights["w"].shape
    given = {**fields["scalars"], **dict.fromkeys(inputs), **infos}
    return Problem(
        sizes={"groups": 1, "rows": count_tokens(present["x"]), "width": classes, "hidden": hidden},
        tensors={name: weights.get(name) or flat(infos.get(name)) for name in (*inputs, *outputs)},
        outputs=tuple(outputs.values()),
        copied=tuple(copied),
        accumulators=(*STATISTICS, "early_dw", "early_dbias", *_PER_TOKEN_RESULTS),
        extras={name: bool(given[name]) for name in extras if name in given},
        **fields,
    )


def head_backward_problem(
    upstream: Mapping[str, Tensor | None],
    saved: Mapping[str, Tensor | None],
    early: EarlyGradients,
    needs: Sequence[bool],
    overwrite: bool,
    scalars: Mapping[str, Any],
    extras: Collection[str],
) -> Problem | str:
    """`needs` covers the leading `saved` tensors. `overwrite` lets a kernel overwrite the forward's own."""
    if saved["stats"] is None:
        return NOTHING_KEPT
    outputs = {
        f"d{name}": dense_like(saved[name], needed) for name, needed in zip(saved, needs, strict=False)
    }
    kept = early._asdict()
    reused = {
        name: f"early_{name}"
        for name, info in outputs.items()
        if overwrite and info and info.dtype == getattr(kept.get(f"early_{name}"), "dtype", None)
    }
    scalars = {**scalars, "OVERWRITE": overwrite}
    return head_problem({**upstream, **saved, **kept}, outputs, extras, reused=reused, scalars=scalars)


def example_head(hidden: Tensor, classes: int) -> Tensor:
    """A weight that gives the logits unit variance."""
    return another_like(hidden, classes, hidden.shape[-1], scale=max(hidden.shape[-1], 1) ** -0.5)


def example_call(
    hidden: Tensor, dim: int, classes: int = 32000, ignored: float = 0, **keywords: Any
) -> Tensors:
    """With targets, of which about the share `ignored` is -100."""
    target = torch.randint(classes, hidden.shape[:-1], device=hidden.device)
    if ignored:
        target = target.masked_fill(torch.rand(target.shape, device=hidden.device) < ignored, -100)
    return hidden, example_head(hidden, classes), target, keywords
