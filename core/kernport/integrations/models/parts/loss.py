"""A language model's loss without its logits. The model's own forward runs, with a head that defers them."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.parts.heads import why_logits_are_needed
from kernport.integrations.models.parts.logits import Logits, Tape, values_of
from kernport.integrations.models.parts.outputs import without_logits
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
        # accelerate's wrapper for mixed precision goes on calling this after `unpatch`.
        if labels is None or not is_swapped(self):
            return cls.forward(self, *args, **kwargs)
        loss_function = as_in_forward(self, stock_loss(self) if cls.forward is original else None)
        if loss_function is None:
            return left_to(cls.forward, cls.__name__, OWN_LOSS)(self, *args, **kwargs)
        if return_logits is None:
            return_logits = not (self.training and torch.is_grad_enabled())
        tapes: list[Tape] = []
        output = original(
            Deferring(self, () if return_logits else path, loss_function, tapes), *args, **kwargs
        )
        for tape in tapes:
            if tape.reader:
                left_to(original, cls.__name__, f"its {tape.reader} needs the logits")
        return finished(output, output_class, fused_class) if tapes else output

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


class Deferring:
    """Stands for a module on the path to the head, as its forward's `self`. The model stays as it is."""

    _kernport: tuple[Any, ...] = None, (), None, None
    """torch.compile inspects an instance that was never initialized."""

    def __init__(self, module: Any, path: tuple[str, ...], loss_function: Any, tapes: list[Tape]) -> None:
        object.__setattr__(self, "_kernport", (module, path, loss_function, tapes))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `super()` and `isinstance`."""
        return Deferring if self._kernport[0] is None else type(self._kernport[0])

    def __getattr__(self, name: str) -> Any:
        module, path, loss_function, tapes = self._kernport
        if name == "loss_function" and loss_function is not F.cross_entropy:
            return partial(_with_our_cross_entropy, loss_function)
        value = getattr(module, name)
        if not path or name != path[0]:
            return value
        if len(path) == 1:
            reason = why_logits_are_needed(value)
        else:
            reason = None if may_be_skipped(value) else f"its {name} has hooks"
        if reason := as_in_forward(value, reason):
            return left_to(value, "linear_cross_entropy", reason)
        return Deferring(value, path[1:], loss_function, tapes)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kernport[0], name, values_of(value, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, _, tapes = self._kernport
        if path:
            return type(module).forward(self, *args, **kwargs)
        if len(args) != 1 or kwargs or not isinstance(module, torch.nn.Linear):
            return module(*args, **kwargs)
        tapes.append(Tape(module, args[0]))
        return Logits(tapes[-1], args[0])


def _with_our_cross_entropy(loss_function: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
    """Logits that exist already still need no float32 copy."""
    return loss_function(
        Logits(Tape(None, logits), logits) if isinstance(logits, Tensor) else logits, *args, **kwargs
    )


def finished(output: Any, output_class: Any, fused_class: Any) -> Any:
    """With None for the logits that nothing has read."""
    if isinstance(output, Logits):
        return output.value
    if type(output) in (tuple, list):
        return type(output)([finished(each, output_class, fused_class) for each in output])
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*finished([*output], output_class, fused_class))
    if not isinstance(output, dict):
        return output
    for key, each in [*output.items()]:
        if (done := finished(each, output_class, fused_class)) is not each:
            output[key] = done
    if not (type(output) is output_class and output.get("logits", True) is None):
        return output
    fused = fused_class(
        **{key: each for key, each in output.items() if key in fused_class.__dataclass_fields__}
    )
    for key, each in output.items():  # the forward may have added further ones
        fused[key] = each
    return fused
