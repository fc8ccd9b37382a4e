"""transformers' attention forward with only RoPE replaced, so masks, caches and backends are unchanged."""

import sys
import types
from typing import Any

import torch
from torch import Tensor

from kernport.dispatch.checkpointing import as_in_forward
from kernport.integrations.transformers.families import Family
from kernport.integrations.transformers.swapping import Forward, may_be_skipped
from kernport.nn.stock import NotStockError, is_stock_method, stock_function
from kernport.ops import rope

_THEIRS, _OURS = "apply_rotary_pos_emb", "_kernport_rotate"


def attention_forward(family: Family, cls: Any) -> Forward:
    original, base, modeling = cls.forward, family.base_of(cls), sys.modules[family.module]
    if original is not base.forward:
        raise NotStockError(f"it overrides the forward of {base.__name__}")
    if not is_stock_method(base, "forward"):
        raise NotStockError("other code has replaced its class's forward")
    patched, rotation = _with_our_rope(original), stock_function(modeling, _THEIRS)
    setattr(modeling, _OURS, _rotate)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_stock = cls.forward is original and rotation.holds() and not rotation_has_hooks(self, modeling)
        return (patched if as_in_forward(self, is_stock) else cls.forward)(self, *args, **kwargs)

    return forward


def rotation_has_hooks(attention: Any, modeling: types.ModuleType) -> bool:
    """The hub's decorator makes the function a module, and gives each attention its own too."""
    for rotation in getattr(modeling, _THEIRS, None), *attention.__dict__.get("_kernel_funcs", {}).values():
        if isinstance(rotation, torch.nn.Module) and not may_be_skipped(rotation):
            return True
    return False


def _with_our_rope(original: Any) -> Forward:
    """A copy of the forward and its decorators that calls our RoPE. Other globals resolve as before."""
    cells = getattr(original, "__closure__", None) or ()
    if hasattr(original, "__wrapped__") and not any(_holds_wrapped(cell, original) for cell in cells):
        raise NotStockError("its forward has a decorator that cannot be copied")
    names, closure = original.__code__.co_names, original.__closure__
    if hasattr(original, "__wrapped__"):
        inner = types.CellType(_with_our_rope(original.__wrapped__))
        closure = tuple(inner if _holds_wrapped(cell, original) else cell for cell in closure)
    elif _THEIRS in names:
        names = tuple(_OURS if name == _THEIRS else name for name in names)
    else:
        raise NotStockError(f"in this release of transformers, it does not call {_THEIRS}")
    # torch.compile tells functions apart by their code objects.
    code = original.__code__.replace(co_names=names)
    forward = types.FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    forward.__kwdefaults__ = original.__kwdefaults__
    return forward


def _holds_wrapped(cell: types.CellType, wrapper: Any) -> bool:
    try:
        return cell.cell_contents is wrapper.__wrapped__
    except ValueError:  # a variable that was never set
        return False


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    size = cos.shape[-1]
    if size >= q.shape[-1]:
        return rope(q, k, cos, sin)
    q_rot, k_rot = rope(q[..., :size], k[..., :size], cos, sin)  # Phi-3 may rotate only part of a head
    return torch.cat([q_rot, q[..., size:]], -1), torch.cat([k_rot, k[..., size:]], -1)
