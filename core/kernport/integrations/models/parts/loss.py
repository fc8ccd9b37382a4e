"""A language model's loss without its logits. The model's own forward runs, with a head that defers them."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.checkpointing import as_in_forward
from kernport.dispatch.interception import is_intercepted
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.parts.adapters import has_low_rank
from kernport.integrations.models.parts.counting import TargetCount, count_ahead
from kernport.integrations.models.parts.heads import as_operands, why_logits_are_needed
from kernport.integrations.models.parts.lazy_logits import lazy_logits
from kernport.integrations.models.parts.logits import Logits, Tape, values_of
from kernport.integrations.models.parts.outputs import without_logits
from kernport.integrations.models.parts.reading import reading_of
from kernport.integrations.models.parts.tied import Tie, tied_embedding, tying
from kernport.integrations.models.swapping import Forward, is_swapped, may_be_skipped
from kernport.nn.stock import NotStockError, has_stock_decorators, home_of, stock_function

LABELS = "labels", "targets", "target"
OWN_LOSS = "it has a loss function of its own"


def loss_forward(path: tuple[str, ...], output_class: Any, cls: Any) -> Forward:
    """`path` leads to the head. `output_class` is that of the forward's result, if it is a `ModelOutput`."""
    original, stock_loss = cls.forward, stock_loss_finder(cls)
    if not has_stock_decorators(original):
        raise NotStockError("other code has replaced its class's forward")
    names = list(inspect.signature(original).parameters)[1:]
    name = next(each for each in LABELS if each in names)
    position, fused_class = names.index(name), output_class and without_logits(output_class)

    def forward(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get(name)
        reading = reading_of(self)
        # accelerate's wrapper for mixed precision goes on calling this after `unpatch`.
        if (labels is None and not reading.without_labels) or not is_swapped(self):
            return cls.forward(self, *args, **kwargs)
        loss_function = as_in_forward(self, stock_loss(self) if cls.forward is original else None)
        if loss_function is None:
            return left_to(cls.forward, cls.__name__, OWN_LOSS)(self, *args, **kwargs)
        is_lazy = return_logits is None and reading.may_read
        if return_logits is None:
            is_deferred = reading.in_evaluation or (self.training and torch.is_grad_enabled())
            return_logits = not is_deferred or (is_lazy and is_intercepted())  # no tracer takes lazy logits
        targets = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
        uses_count = not return_logits and loss_function is not F.cross_entropy
        call = Call(loss_function, is_lazy, count_ahead(targets) if uses_count else None)
        deferring = Deferring(self, () if return_logits else path, call)
        if return_logits or is_intercepted() or (embedding := tied_embedding(self, path)) is None:
            output = original(deferring, *args, **kwargs)
        else:
            with tying(embedding) as call.tie:
                output = original(deferring, *args, **kwargs)
        for tape in call.tapes:
            if tape.reader:
                left_to(original, cls.__name__, f"its {tape.reader} needs the logits")
        return finished(output, output_class, fused_class, is_lazy) if call.tapes else output

    return forward


def stock_loss_finder(cls: Any) -> Callable[[Any], Any]:
    """From a model to its loss function, or to None if other code has changed that."""
    stock_functional, functional = stock_function(F, "cross_entropy"), F.cross_entropy
    if not uses_loss_function(cls):
        return lambda model: functional if stock_functional.holds() else None
    losses = sys.modules["transformers.loss.loss_utils"]
    stock, causal_loss = stock_function(losses, "ForCausalLMLoss"), losses.ForCausalLMLoss
    getter = getattr(cls.loss_function, "fget", None)
    stock_property = cls.loss_function if home_of(getter) == "transformers.modeling_utils" else None

    def find(model: Any) -> Any:
        # Without a `loss_type`, as in GPT-2, that property logs a warning, which breaks a compiled graph.
        if model.loss_type is None and type(model).loss_function is stock_property:
            function = getattr(model, "_loss_function", losses.LOSS_MAPPING["ForCausalLM"])
        else:
            function = model.loss_function
        return function if function is causal_loss and stock.holds() else None

    return find


def uses_loss_function(cls: Any) -> bool:
    """transformers' extension point for a loss."""
    return is_transformers_model(cls) and "loss_function" in inspect.unwrap(cls.forward).__code__.co_names


def is_transformers_model(cls: type) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in cls.__mro__)


class Call:
    """One run of a model's forward."""

    def __init__(self, loss_function: Any, is_lazy: bool = False, count: TargetCount | None = None) -> None:
        self.loss_function, self.is_lazy, self.count = loss_function, is_lazy, count
        self.tapes: list[Tape] = []
        self.tie: Tie | None = None

    def defer(self, head: Any, rows: Tensor) -> Logits:
        is_copied = self.is_lazy or has_low_rank(head)  # an adapter's dropout must draw now
        if self.tie is not None:
            head = self.tie.head_for(head)
        if is_copied:
            head, rows = as_operands(head, rows)
        self.tapes.append(Tape(head, rows))
        return Logits(self.tapes[-1], rows)

    def causal_loss(self, logits: Any, labels: Any = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' own function, which shifts the labels and so counts no more of them."""
        if isinstance(logits, Tensor):  # logits that exist already still need no float32 copy
            logits = Logits(Tape(None, logits), logits)
        elif self.count and isinstance(logits, Logits) and len(args) <= 2:
            targets = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
            logits.tape.max_targets = self.count.bound_for(targets, kwargs.get("ignore_index", -100))
        loss = self.loss_function(logits, labels, *args, **kwargs)
        if isinstance(logits, Logits):
            logits.tape.max_targets = None
        return loss


class Deferring:
    """Stands for a module on the path to the head, as its forward's `self`. The model stays as it is."""

    _kernport: tuple[Any, ...] = None, (), None
    """torch.compile inspects an instance that was never initialized."""

    def __init__(self, module: Any, path: tuple[str, ...], call: Call) -> None:
        object.__setattr__(self, "_kernport", (module, path, call))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `super()` and `isinstance`."""
        return Deferring if self._kernport[0] is None else type(self._kernport[0])

    def __getattr__(self, name: str) -> Any:
        module, path, call = self._kernport
        if name == "loss_function" and call.loss_function is not F.cross_entropy:
            return call.causal_loss
        value = getattr(module, name)
        if not path or name != path[0]:
            return value
        if len(path) == 1:
            reason = why_logits_are_needed(value)
        else:
            reason = None if may_be_skipped(value) else f"its {name} has hooks"
        if reason := as_in_forward(value, reason):
            return left_to(value, "linear_cross_entropy", reason)
        return Deferring(value, path[1:], call)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kernport[0], name, values_of(value, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, call = self._kernport
        if path:
            return type(module).forward(self, *args, **kwargs)
        return module(*args, **kwargs) if len(args) != 1 or kwargs else call.defer(module, args[0])


def finished(output: Any, output_class: Any, fused_class: Any, is_lazy: bool) -> Any:
    """With None or a lazy tensor for the logits that nothing has read."""
    if isinstance(output, Logits):
        return lazy_logits(output) if is_lazy and not output.tape.reader else output.value
    if type(output) in (tuple, list):
        return type(output)([finished(each, output_class, fused_class, is_lazy) for each in output])
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*finished([*output], output_class, fused_class, is_lazy))
    if not isinstance(output, dict):
        return output
    for key, each in [*output.items()]:
        if (done := finished(each, output_class, fused_class, is_lazy)) is not each:
            output[key] = done
    if not (type(output) is output_class and output.get("logits", True) is None):
        return output
    fused = fused_class(
        **{key: each for key, each in output.items() if key in fused_class.__dataclass_fields__}
    )
    for key, each in output.items():  # the forward may have added further ones
        fused[key] = each
    return fused
