"""Keeps a reference plain PyTorch while `enable()` sends ATen's ops to the kernels."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    bypasses = False


thread = _Thread()


def bypassing(function: Callable[P, R]) -> Callable[P, R]:
    def bypass(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling() or thread.bypasses:
            return function(*args, **kwargs)
        thread.bypasses = True
        try:
            return function(*args, **kwargs)
        finally:
            thread.bypasses = False

    # torch.compile counts recompiles per code object, so ops must not share one.
    bypass.__code__ = bypass.__code__.replace()
    return functools.wraps(function)(bypass)
