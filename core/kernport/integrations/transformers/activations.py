"""Identifies an MLP's activation, if a kernel may replace it."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from kernport.integrations.transformers.swapping import may_be_skipped
from kernport.nn.stock import NotStockError, Stock, is_stock_method, stock_forward

gelu = torch._C._nn.gelu
"""`torch.nn.functional.gelu`, even if that has been monkey-patched."""

_NAMES = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}
_PYTHON_GELUS = "_gelu_python", "_gelu_tanh_python"


class _Known(NamedTuple):
    name: str
    stock: Stock
    python_gelu: Any
    """The class's method that an instance may hold in place of PyTorch's GELU."""


_known: dict[type, _Known] = {}


def learn_activations() -> None:
    """Runs at patch time, because torch.compile cannot trace it."""
    for (module, class_name), name in _NAMES.items():
        cls: Any = getattr(sys.modules[module], class_name, None)
        if isinstance(cls, type) and cls.__module__ == module and cls not in _known:
            methods = [each for each in _PYTHON_GELUS if each in vars(cls) and is_stock_method(cls, each)]
            with suppress(NotStockError):
                _known[cls] = _Known(
                    name, stock_forward(cls, cls), vars(cls)[methods[0]] if methods else None
                )


def require_activation(module: Any, is_gated: bool) -> str:
    """As `find_activation`, but it raises `NotStockError` with the reason."""
    learn_activations()
    if name := find_activation(module, is_gated):
        return name
    name = _NAMES.get((type(module).__module__, type(module).__name__))
    if name is None or not (is_gated or name == "gelu_tanh"):
        raise NotStockError(f"no kernel has the activation {type(module).__name__}")
    raise NotStockError("its activation has hooks, or other code has changed it")


def find_activation(module: Any, is_gated: bool) -> str | None:
    """Without a gate, only the tanh GELU is worth replacing."""
    known = _known.get(type(module))
    if known is None or not (is_gated or known.name == "gelu_tanh"):
        return None
    is_stock = known.stock.holds(module) and may_be_skipped(module) and _holds_stock_function(module, known)
    return known.name if is_stock else None


def _holds_stock_function(module: Any, known: _Known) -> bool:
    """transformers' GELUs keep what they call in `act`."""
    if "act" not in module.__dict__ and "act" not in module._modules:
        return True
    function = module.act
    if isinstance(function, partial):
        is_tanh = function.func is gelu and function.keywords == {"approximate": "tanh"}
        return is_tanh and known.name == "gelu_tanh"
    if function is gelu:
        return known.name == "gelu"
    return known.python_gelu is not None and getattr(function, "__func__", None) is known.python_gelu
