"""Numeric probes: small CPU tensors that show whether two functions agree in values and gradients.

They stand in for the model's own tensors, which may be on the meta device, sharded or quantized.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from kernport.backends.discovery import REFERENCE
from kernport.backends.scope import Scope, entered
from kernport.integrations.models.backward import gradients
from kernport.planning.observation import observe
from kernport.records import as_tuple

T = TypeVar("T")

_TOLERANCE = 1e-5
"""Of a tensor's largest value. The two GELUs differ by some ten times as much."""


def isolated(function: Callable[..., T], *args: Any) -> T:
    """Runs it in a new thread, which has none of the caller's modes, autocast, hooks or default device."""

    outcome: Future[T] = Future()

    def run() -> None:
        try:
            with (
                entered(Scope(backend=REFERENCE).encode()),
                observe(),
            ):  # `kernport run` counts no observed call
                result = function(*args)
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    Thread(target=run).start()  # an executor takes no work once the main thread has ended
    return outcome.result()


class Draws:
    """Random tensors from a generator of its own. They come from NumPy, because ZeRO-3 recasts torch's."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = numpy.random.default_rng(seed)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = self._generator.standard_normal(shape, numpy.float32)
        return (scale * torch.from_numpy(values)).requires_grad_()


def stand_in(module: torch.nn.Module, **attributes: Any) -> Any:
    """A shallow copy without hooks, in which these parameters, buffers or children differ."""
    copy = object.__new__(type(module))
    # A forward may append to a list of its own.
    plain = {
        name: value.copy() if type(value) in (list, dict, set, deque, defaultdict) else value
        for name, value in vars(module).items()
        if name != "forward"
    }
    vars(copy).update(plain | vars(torch.nn.Module()), training=module.training)
    for table in "_parameters", "_buffers", "_modules":
        vars(copy)[table] = {name: attributes.get(name, each) for name, each in vars(module)[table].items()}
    vars(copy).update({name: value for name, value in attributes.items() if name in plain})
    return copy


def declared_shape(tensor: Tensor) -> Sequence[int]:
    """ZeRO-3 empties a parameter between its uses."""
    return (0,) if torch.nn.parameter.is_lazy(tensor) else getattr(tensor, "ds_shape", tensor.shape)


def agree(
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    inputs: Sequence[Tensor],
    others: Iterable[Tensor] = (),
) -> bool:
    """In results, and in the gradients of the inputs and of `others`. Neither may fail or change an input."""
    leaves = [each for each in (*inputs, *others) if each.requires_grad]
    copies = [[each.clone() for each in inputs] for _ in range(2)]
    try:
        expected, found = as_tuple(theirs(*copies[0])), as_tuple(ours(*copies[1]))
        if any(each._version for both in copies for each in both) or not _are_close(found, expected):
            return False
        draw = Draws(1)  # a norm's gradient along its own input is zero
        upstream = [draw(*each.shape) for each in expected]
        return _are_close(*(gradients(results, leaves, upstream) for results in (found, expected)))
    except Exception:
        return False


def _are_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        and (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max()
        for ours, theirs in zip(found, expected, strict=True)
    )
