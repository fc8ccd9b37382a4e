"""transformers' hub kernels, which `from_pretrained`, `train()` and `eval()` put on modules as their forward.

They compute what the stock code does, so ours may take their place.
"""

import inspect
import sys
from typing import Any

import torch

from kernport.dispatch.interception import constant_while_tracing
from kernport.nn.stock import home_of

_wrapped: dict[type, tuple[Any, Any]] = {}


class _Absent:
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError("a patched module takes no hub kernel")


def opt_out(cls: type) -> dict[str, Any]:
    """The members that make the hub skip a subclass. Its older releases have no condition."""
    if hasattr(cls, "kernel_condition"):
        return {"kernel_condition": staticmethod(lambda module: False)}
    return {"kernel_layer_name": _Absent()} if hasattr(cls, "kernel_layer_name") else {}


@constant_while_tracing
def is_hub_forward(function: Any) -> bool:
    if "kernels" not in sys.modules or not (
        decorate := vars(sys.modules["kernels"]).get("use_kernel_forward_from_hub")
    ):
        return False
    return any(layer.forward is function for layer in decorate.__globals__["_CACHED_LAYER"].values())


def function_of(value: Any) -> Any:
    """The function that the hub's decorator has turned into this module, or else the value itself."""
    if not isinstance(value, torch.nn.Module):
        return value
    cls = type(value)
    if (
        cls not in _wrapped
        and not torch.compiler.is_dynamo_compiling()
        and home_of(cls.forward).startswith("kernels.")
    ):
        _wrapped[cls] = cls.forward, inspect.getclosurevars(cls.forward).nonlocals.get("func", value)
    forward, function = _wrapped.get(cls, (None, value))
    return function if cls.forward is forward else value
