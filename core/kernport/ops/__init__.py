"""The ops, with PyTorch's names, signatures and results. Plugins' ops appear here too."""

from collections.abc import Callable
from typing import Any

from kernport.errors import UnknownNameError
from kernport.ops.catalog import find_operator
from kernport.ops.softmaxes import log_softmax, softmax

__all__ = ["log_softmax", "softmax"]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):  # tools probe modules for such names, which should not load the plugins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        function = find_operator(name).function
    except UnknownNameError as error:
        raise AttributeError(str(error)) from None
    globals()[name] = function
    return function
