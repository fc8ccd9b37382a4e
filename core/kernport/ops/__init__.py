"""The ops, with PyTorch's names, signatures and results. Plugins' ops appear here too."""

from collections.abc import Callable
from typing import Any

from kernport.errors import UnknownNameError
from kernport.ops.catalog import find_operator
from kernport.ops.class_losses import cross_entropy
from kernport.ops.divergences import jsd, kl_div
from kernport.ops.gated import geglu, swiglu
from kernport.ops.linear_class_losses import linear_cross_entropy
from kernport.ops.linear_divergences import linear_jsd
from kernport.ops.norms import add_rms_norm, layer_norm, rms_norm
from kernport.ops.rotary import rope
from kernport.ops.softmaxes import log_softmax, softmax

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "geglu",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "log_softmax",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):  # tools probe modules for such names, which should not load the plugins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        function = find_operator(name).function
    except UnknownNameError as error:
        raise AttributeError(str(error)) from None
    globals()[name] = function
    return function
