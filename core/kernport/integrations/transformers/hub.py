"""transformers' hub kernels, which `from_pretrained`, `train()` and `eval()` put on modules as their forward.

They compute what the stock code does, so ours may take their place.
"""

import sys
from typing import Any

from kernport.dispatch.interception import constant_while_tracing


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
