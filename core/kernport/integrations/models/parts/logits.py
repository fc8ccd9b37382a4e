"""Logits that are not computed unless something reads them.

A model's own code scales, caps, slices and reshapes these as it would a tensor, and they note what it did.
`cross_entropy` of them is then one fused op on the head's input. Any other use computes them, step by step as
the code asked, so the result is right whatever the code does.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernport.backends import caches
from kernport.backends.scope import current_token
from kernport.dispatch.interception import is_eager, wants_gradient
from kernport.dispatch.operator import foresee_call
from kernport.integrations.models.parts.heads import through_head
from kernport.ops import cross_entropy, linear_cross_entropy
from kernport.specs.common import is_autocast
from kernport.specs.linear_losses.heads import telling_counts

_OPERATORS = (
    "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv pow rpow ipow matmul rmatmul "
    "neg abs lt le gt ge eq ne getitem setitem len iter bool float int"
)


class Tape:
    """All that derives from one call of the head. Without a head, `input` is the logits themselves."""

    def __init__(self, head: Any, input: Tensor) -> None:
        self.head, self.input = head, input
        self.classes = input.shape[-1] if head is None else head.out_features
        self.steps: list[Any] = []
        """They name their inputs by position: a cycle with the logits would hold a step's activations."""
        self.values: list[Any] = []
        self.reader: str | None = None
        """The op that needed the values."""
        self.max_targets: int | None = None
        self._autocast, self._has_grad = _autocast_dtype(input), torch.is_grad_enabled()

    def autocast(self) -> AbstractContextManager[Any]:
        """As it was where the code called the head."""
        if _autocast_dtype(self.input) == self._autocast:
            return nullcontext()
        return torch.autocast(self.input.device.type, self._autocast, enabled=self._autocast is not None)

    def compute(self, reader: str) -> None:
        """All of them, in order, because the reader may change one in place."""
        if self.reader is not None:
            return
        if self._has_grad and not (is_dynamo_compiling() or torch._C._is_fwd_grad_enabled()):
            raise RuntimeError("an autograd.Function reads the logits, so use patch(model, loss=False)")
        self.reader = reader
        with torch.set_grad_enabled(self._has_grad), self.autocast():
            self.values = _replayed(self.input if self.head is None else self.head(self.input), self.steps)


def _replayed(first: Tensor, steps: list[Any]) -> list[Any]:
    values = [first]
    for position, name, args, kwargs in steps:
        values.append(getattr(values[position], name)(*args, **kwargs))
    return values


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else None


class Logits:
    """They are `scale * head(rows)`, or with a `cap`, that times the tanh of it."""

    def __init__(self, tape: Tape, rows: Tensor, step: Any = None) -> None:
        self.tape, self.rows = tape, rows
        self.scale: float = step[0].scale if step else 1.0
        self.cap: float | None = step[0].cap if step else None
        self.is_float32: bool = step[0].is_float32 if step else False
        if step:
            tape.steps.append((step[0].position, *step[1:]))
        self.position: int = len(tape.steps)

    @property
    def value(self) -> Any:
        """None until something has read them."""
        return self.tape.values[self.position] if self.tape.values else None

    def replay(self, input: Tensor, head: Any) -> Any:
        """Their values, had the code given this input to this head. The tape stays unread."""
        with self.tape.autocast():
            return _replayed(head(input), self.tape.steps[: self.position])[-1]

    @property
    def shape(self) -> Any:
        return (
            self.value.shape if self.tape.reader else torch.Size([*self.rows.shape[:-1], self.tape.classes])
        )

    @property
    def device(self) -> torch.device:
        return (self.value if self.tape.reader else self.rows).device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _DEFERRED:
            return partial(self.apply_method, name)
        self.tape.compute(name)
        return getattr(self.value, name)

    def apply_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if (
            self.tape.reader is None
            and name in _DEFERRED
            and not any(isinstance(each, Logits) for each in args)
        ):
            derived = _DEFERRED[name](self, (self, name, args, kwargs), *args, **kwargs)
            if derived is not None:
                return derived
        return getattr(values_of(self, name), name)(*values_of(args, name), **values_of(kwargs, name))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].apply_method("tanh")
        name = function.__name__
        return function(*values_of(args, name), **values_of(kwargs, name))

    __hash__ = object.__hash__


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.apply_method(name, *args)


for _name in _OPERATORS.split():
    setattr(Logits, f"__{_name}__", _operator(f"__{_name}__"))


def values_of(value: Any, reader: str) -> Any:
    if isinstance(value, Logits):
        value.tape.compute(reader.strip("_"))
        return value.value
    if type(value) in (tuple, list):
        return type(value)([values_of(each, reader) for each in value])
    return {key: values_of(each, reader) for key, each in value.items()} if type(value) is dict else value


def _scaled(inverts: bool, logits: Logits, step: Any, factor: Any = None, **others: Any) -> Logits | None:
    if type(factor) not in (int, float) or not 0 < factor < math.inf or others or logits.tape.head is None:
        return None
    derived, factor = Logits(logits.tape, logits.rows, step), 1 / factor if inverts else factor
    if derived.cap is None:
        derived.scale = derived.scale * factor
    else:
        derived.cap = derived.cap * factor
    return derived


def _capped(logits: Logits, step: Any) -> Logits | None:
    if logits.cap is not None or logits.tape.head is None:
        return None
    derived = Logits(logits.tape, logits.rows, step)
    derived.cap = 1.0
    return derived


def _cast(logits: Logits, step: Any, *args: Any, **kwargs: Any) -> Logits | None:
    targets = [torch.float32] if step[1] == "float" else [*args, *kwargs.values()]
    if not all(
        each is torch.float32 or (isinstance(each, torch.device) and each == logits.device)
        for each in targets
    ):
        return None
    derived = Logits(logits.tape, logits.rows, step)
    derived.is_float32 = logits.is_float32 or any(each is torch.float32 for each in targets)
    return derived


def _reshaped(logits: Logits, step: Any, *shape: Any, **others: Any) -> Logits | None:
    if others or not shape:
        return None
    *leading, last = shape[0] if isinstance(shape[0], tuple | list) else shape
    rows = logits.rows
    if not leading or not (
        last == logits.tape.classes or (last == -1 and math.prod(leading) == math.prod(rows.shape[:-1]))
    ):
        return None
    return Logits(logits.tape, rows.reshape(*leading, rows.shape[-1]), step)


def _flattened(logits: Logits, step: Any, start_dim: int = 0, end_dim: int = -1) -> Logits | None:
    if end_dim in (-1, logits.ndim - 1):
        return None
    return Logits(logits.tape, logits.rows.flatten(start_dim, end_dim), step)


def _indexed(logits: Logits, step: Any, index: Any) -> Logits | None:
    """Only an index that leaves the classes whole commutes with the head."""
    used, index = 0, index if isinstance(index, tuple) else (index,)
    for each in index:
        if isinstance(each, Tensor):
            used += each.dim() if each.dtype in (torch.bool, torch.uint8) else 1
        elif each is ...:
            used += logits.ndim
        elif isinstance(each, slice) or type(each) is int:
            used += 1
        else:
            return None
    last = index[-1] if index else ...
    is_whole = last is ... or (isinstance(last, slice) and last.start is last.stop is last.step is None)
    return Logits(logits.tape, logits.rows[index], step) if used < logits.ndim or is_whole else None


_DEFERRED: dict[str, Callable[..., Logits | None]] = {
    **dict.fromkeys(("__mul__", "__rmul__", "mul"), partial(_scaled, False)),
    **dict.fromkeys(("__truediv__", "div"), partial(_scaled, True)),
    **dict.fromkeys(("float", "to", "contiguous"), _cast),
    **dict.fromkeys(("view", "reshape"), _reshaped),
    "tanh": _capped,
    "flatten": _flattened,
    "__getitem__": _indexed,
}


def _cross_entropy(
    input: Any, target: Any, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor | None:  # fmt: skip
    if not (isinstance(input, Logits) and input.tape.reader is None and input.ndim == 2):
        return None
    if (
        not isinstance(target, Tensor)
        or target.is_floating_point()
        or not (size_average is None and reduce is None)
    ):
        return None
    settings: dict[str, Any] = {
        "weight": weight, "ignore_index": ignore_index, "reduction": reduction,
        "label_smoothing": label_smoothing, "dtype": torch.float32 if input.is_float32 else None,
    }  # fmt: skip
    if input.tape.head is None:
        return cross_entropy(input.rows, target, **settings)
    # cap * tanh(scale * x) is the softcap of scale * cap * x.
    scale = input.scale if input.cap is None else input.scale * input.cap
    settings["max_targets"] = input.tape.max_targets
    with input.tape.autocast():
        fused = partial(_fused_loss, target, scale, input.cap, settings)
        loss: Tensor = through_head(input.tape.head, input.rows, fused)[0]
    return loss


def _fused_loss(
    target: Tensor, scale: float, softcap: float | None, settings: dict[str, Any],
    rows: Tensor, weight: Tensor, bias: Tensor | None,
) -> tuple[Tensor]:  # fmt: skip
    if abs(scale - 1) > 1e-12:  # the head is linear, and its input is far smaller than the logits
        rows, bias = rows * scale, None if bias is None else bias * scale
    target, settings = target.to(rows.device), settings | {"linear_bias": bias, "softcap": softcap}
    loss = linear_cross_entropy(rows, weight, target, **settings)
    if is_eager((rows, weight, bias, target)) and len(rows):
        _foresee_other_counts(rows, weight, target, settings)
    return (loss,)


def _foresee_other_counts(rows: Tensor, weight: Tensor, target: Tensor, settings: dict[str, Any]) -> None:
    """A later batch may have far more targets or far fewer, and must not wait for their kernels."""
    kind = rows.dtype, weight.dtype, weight.shape, weight.device, wants_gradient(rows), wants_gradient(weight)
    if (question := (_foresee_other_counts, *kind, current_token())) not in caches.answers:
        caches.keep(caches.answers, question, True)
        for count in telling_counts(rows.shape[1]):
            many, targets = rows[0].expand(count, -1), target[0].expand(count)
            foresee_call(linear_cross_entropy, many, weight, targets, **settings)
