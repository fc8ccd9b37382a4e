"""Makes `torch.utils.checkpoint` recompute in its forward's scope, and along its forward's path.

It carries autocast and the random state over, and has no hook for other state. So importing this wraps both
of its variants.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import checkpoint

from kernport.backends.scope import current_token, entered

T = TypeVar("T")
_Choose = Callable[[int, Any], Any]

# torch 2.7 cannot be asked, so there only its own checkpoint is known.
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda ignores_tracing: None)


class _Thread(threading.local):
    choose: _Choose | None = None
    """Within a non-reentrant checkpoint: records a choice, or replays one."""
    frame: Callable[[], Any] = staticmethod(lambda: None)
    """A weak reference to that checkpoint's state."""


_thread = _Thread()


def as_in_forward(module: object, choice: T) -> T:
    """A module's choice between paths that save different tensors. A recomputation gets the forward's."""
    if is_dynamo_compiling() or _thread.choose is None or not torch.is_grad_enabled():
        return choice
    made: T = _thread.choose(id(module), choice)
    return made


def knowing_if_discarded(module: torch.nn.Module, call: Callable[[bool], T]) -> T:
    """Tells `call` whether its result will be dropped: a recomputation stops at the last saved tensor.

    PyTorch's ops save before they compute, and so skip that last product by themselves. A fused op saves
    after.
    """
    if is_dynamo_compiling() or (frame := _thread.frame()) is None or not torch.is_grad_enabled():
        return call(False)
    if saved_after := as_in_forward(module, list[int]()):
        return call(frame.early_stop and saved_after == [len(frame.weak_holders)])
    result = call(False)
    saved_after.append(len(frame.weak_holders))
    return result


def saved_tensors_are_hooked() -> bool:
    """As under any library's non-reentrant checkpoint, which matches saved tensors by their order."""
    return _thread.choose is not None or _top_hooks(True) is not None


def may_run_again() -> bool:
    """Whether this may be the forward of any library's checkpoint, or its recomputation."""
    # A reentrant one runs its forward inside an `autograd.Function`, which turns forward-mode AD off.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or torch._C._current_graph_task_id() != -1 or saved_tensors_are_hooked()


@contextmanager
def _choosing(choose: _Choose, frame: Callable[[], Any]) -> Iterator[None]:
    outer, _thread.choose, _thread.frame = (_thread.choose, _thread.frame), choose, frame
    try:
        yield
    finally:
        _thread.choose, _thread.frame = outer


def _in_this_scope(function: Callable[..., T]) -> Callable[..., T]:
    token = current_token()

    def run(*args: Any) -> T:
        if current_token() == token:
            return function(*args)
        with entered(token):
            return function(*args)

    return run


class _CheckpointHook(checkpoint._checkpoint_hook):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        held = weakref.ref(frame)  # which holds `replay`
        recompute, choices = _in_this_scope(frame.recompute_fn), defaultdict[int, list[Any]](list)

        def record(module: int, choice: Any) -> Any:
            choices[module].append(choice)
            return choice

        def replay(*args: Any) -> None:
            left = {module: iter(made) for module, made in choices.items()}
            with _choosing(
                lambda module, choice: next(left[module], choice) if module in left else choice, held
            ):
                recompute(*args)

        frame.recompute_fn, self._recording = replay, _choosing(record, held)

    def __enter__(self) -> None:
        super().__enter__()
        self._recording.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._recording.__exit__(None, None, None)
        super().__exit__(*exception)


_reentrant_forward: Callable[..., Any] = checkpoint.CheckpointFunction.forward


def _forward_in_this_scope(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    return _reentrant_forward(ctx, _in_this_scope(function), *args)


checkpoint._checkpoint_hook = _CheckpointHook  # type: ignore[misc]
checkpoint.CheckpointFunction.forward = staticmethod(_forward_in_this_scope)  # type: ignore[method-assign]
