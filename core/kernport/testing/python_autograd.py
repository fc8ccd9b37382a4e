"""Two repairs that autograd's engine needs for a device that is written in Python."""

import ctypes
from typing import Any

import torch

_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises it after any call of Python's API
_PRIVATE_USE = torch._C._autograd.DeviceType.PrivateUse1
_hook_errors: list[BaseException] = []


def device_guard() -> Any:
    """When a hook raises, as a checkpoint's may, the engine calls the guard from a C++ destructor with the
    error still pending, which would abort the process. This guard sets the error aside for `_Engine`."""

    class Guard(torch._C._acc.DeviceGuard):
        __slots__ = ()  # a look-up in an instance's dict would trip over the error

        def type_(self) -> Any:
            try:
                _raise_pending_error()
            except BaseException as error:
                _hook_errors.append(error)
            return _PRIVATE_USE

    return Guard()


class _Engine(torch._C._ImperativeEngine):
    has_device_thread = True

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        uses_threads = self.has_device_thread and torch.autograd.is_multithreading_enabled()
        try:
            with torch.autograd.set_multithreading_enabled(uses_threads):
                return super().run_backward(*args, **kwargs)
        except SystemError:  # the engine failed, and found no error
            if not _hook_errors:
                raise
        raise _hook_errors.pop()


def repair_engine(leaf: torch.Tensor) -> None:
    """The first backward of a process starts a thread for each device that exists by then. If this one came
    too late, as a backward to `leaf` shows, its backward runs on the caller's thread."""
    engine = torch.autograd.Variable._execution_engine = _Engine()
    try:
        with torch.autograd.set_multithreading_enabled(True):
            torch.autograd.grad(leaf.requires_grad_(), leaf, leaf)
    except RuntimeError:
        engine.has_device_thread = False
