"""Finds a language model's head, and confirms that deferring its logits changes no loss and no gradient.

The forward runs on a copy whose head is narrow, and whose other layers are stubs.
"""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernport.errors import summarize
from kernport.integrations.models.parts.heads import why_logits_are_needed
from kernport.integrations.models.parts.loss import (
    LABELS,
    OWN_LOSS,
    Call,
    Deferring,
    is_transformers_model,
    loss_forward,
    stock_loss_finder,
    uses_loss_function,
)
from kernport.integrations.models.probing import Draws, agree, declared_shape, isolated, stand_in
from kernport.integrations.models.variants import Verdict
from kernport.nn.stock import NotStockError

_LOSSES = {"loss_function", "cross_entropy", "CrossEntropyLoss"}
_WIDTH, _TOKENS = 8, (2, 5)


def recognize_loss(model: Any) -> Verdict | None:
    """Its `forward` builds the replacement for a class."""
    cls = type(model)
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    if code is None or not {*LABELS} & {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}:
        return None
    children = (model._modules.get(name) for name in code.co_names)
    if not (
        _LOSSES & {*code.co_names} or any(isinstance(each, torch.nn.CrossEntropyLoss) for each in children)
    ):
        return None
    if not (name := _find_head(model)):
        return None
    path, reason = tuple(name.split(".")), why_logits_are_needed(model.get_submodule(name))
    try:
        if (loss_function := stock_loss_finder(cls)(model)) is None:
            raise NotStockError(OWN_LOSS)
        if reason and not uses_loss_function(cls):
            raise NotStockError(reason)
        output_class = isolated(_confirm, model, path, loss_function)
    except NotStockError as error:
        return Verdict(part="loss", reason=str(error))
    return Verdict(
        part="loss",
        op="cross_entropy" if reason else "linear_cross_entropy",
        forward=partial(loss_forward, path, output_class),
        reason=f"the logits are computed, because {reason}" if reason else "",
    )


def _find_head(model: Any) -> str | None:
    """A classifier's logits are small, and its users read them. So only a vocabulary's count."""
    modules = dict(model.named_modules())
    if is_transformers_model(type(model)):
        head = None
        with suppress(AttributeError, NotImplementedError):
            head = model.get_output_embeddings()
        return next(
            (name for name, each in modules.items() if each is head and hasattr(head, "out_features")), None
        )
    sizes = {each.num_embeddings for each in modules.values() if isinstance(each, torch.nn.Embedding)}
    heads = [name for name, each in modules.items() if getattr(each, "out_features", None) in sizes]
    return min(reversed(heads), key=lambda name: name.count("."), default=None)


def _confirm(model: Any, path: tuple[str, ...], loss_function: Any) -> Any:
    """It gives the class of the output, if that is one of transformers'."""
    draw, real_head = Draws(), model.get_submodule(".".join(path))
    classes, embeddings = real_head.out_features, draw(7, _WIDTH)
    head: Any = object.__new__(torch.nn.Linear)
    vars(head).update(vars(torch.nn.Module()), in_features=_WIDTH, out_features=classes)
    head._parameters.update(weight=draw(classes, _WIDTH), bias=draw(classes))
    forward, arguments = type(model).forward, _arguments(type(model).forward, classes)
    call = Call(loss_function)

    def run(module: Any) -> Any:
        with _same_draws():
            return forward(module, **arguments)

    try:
        small = _shrunk(model, path, head, embeddings, real_head.in_features)
        expected, output = run(small), run(Deferring(small, path, call))
    except Exception as error:
        raise NotStockError(f"its forward did not run in the probe: {summarize(error)}") from error
    if not call.tapes:
        raise NotStockError("its forward does not call its head")
    if reader := next((tape.reader for tape in call.tapes if tape.reader), None):
        raise NotStockError(f"its {reader} needs the logits")
    if not (_losses(output) and isinstance(output, Tensor | tuple | list | dict)):
        raise NotStockError("its output holds no loss that the probe can find")
    others = embeddings, head.weight, head.bias
    if not agree(lambda: _losses(expected), lambda: _losses(output), (), others):
        raise NotStockError("the probe's fused loss differs from its own")
    return type(output) if hasattr(output, "to_tuple") else None


def _losses(output: Any) -> tuple[Tensor, ...]:
    """The scalars that have a gradient."""
    values = tree_leaves(dict(output) if isinstance(output, dict) else output)
    return tuple(
        each for each in values if isinstance(each, Tensor) and each.requires_grad and not each.dim()
    )


def _arguments(forward: Any, classes: int) -> dict[str, Any]:
    """Token ids for the labels, the first parameter, and any other that has no default."""
    parameters = [
        each for each in inspect.signature(forward).parameters.values() if "VAR" not in each.kind.name
    ][1:]
    ids = torch.from_numpy(numpy.random.default_rng(0).integers(classes, size=_TOKENS))
    names = [each.name for each in parameters if each.default is each.empty or each.name in LABELS]
    extras = {each.name: False for each in parameters if each.name.startswith("output_")}  # a stub has none
    return extras | {name: ids.clone() for name in (parameters[0].name, *names)}


@contextmanager
def _same_draws() -> Iterator[None]:
    """A forward may have dropout. Each run gets the same numbers, and the caller loses none."""
    states = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        numpy.random.set_state(states[2])


class _Outputs:
    """Of a backbone: its last hidden state, and None for all else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]


def _shrunk(module: Any, path: tuple[str, ...] | None, head: Any, embeddings: Tensor, width: int) -> Any:
    """`path` is None off the way to the head, where a layer with parameters becomes a stub."""
    if path == ():
        return head
    children = {
        name: _shrunk(child, path[1:] if path and name == path[0] else None, head, embeddings, width)
        for name, child in module._modules.items()
        if child is not None
    }
    tensors = {
        name: _narrowed(each, width) if path else embeddings
        for name, each in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(each, Tensor)
    }
    copy = stand_in(module, **children, **tensors)
    copy.training = True
    if path is None and (children or tensors):
        vars(copy)["forward"] = partial(_stub, embeddings, is_transformers_model(type(module)))
    return copy


def _narrowed(tensor: Tensor, width: int) -> Tensor:
    shape = [_WIDTH if size == width else size for size in declared_shape(tensor)]
    return (
        Draws()(*shape[-1:]).expand(shape)
        if tensor.is_floating_point()
        else torch.zeros(shape, dtype=tensor.dtype)
    )


def _stub(embeddings: Tensor, is_backbone: bool, *args: Any, **kwargs: Any) -> Any:
    x = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    hidden = 3 * x.tanh() if x.is_floating_point() else embeddings[x % len(embeddings)]
    return _Outputs(hidden) if is_backbone else hidden
