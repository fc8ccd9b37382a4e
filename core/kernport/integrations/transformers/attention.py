"""An attention's own code with another rotation, so that masks, caches and backends stay transformers'."""

import inspect
import types
from typing import Any

import torch
from torch import Tensor

from kernport.integrations.transformers.families import Family
from kernport.integrations.transformers.layers import Forward
from kernport.ops import rope

_ROTATE = "apply_rotary_pos_emb"


def why_rotation_stays(forward: Any) -> str | None:
    while hasattr(forward, "__wrapped__"):
        if not any(_holds_wrapped(cell, forward) for cell in getattr(forward, "__closure__", None) or ()):
            return "its forward has a decorator that cannot be copied"
        forward = forward.__wrapped__
    if not inspect.isfunction(forward) or _ROTATE not in forward.__code__.co_names:
        return f"in this release of transformers, it does not call {_ROTATE}"
    return None


def attention_forward(family: Family, original: Any) -> Forward:
    """A copy of the forward and its decorators, in which one global name differs."""
    names, closure = original.__globals__, original.__closure__
    if hasattr(original, "__wrapped__"):
        inner = types.CellType(attention_forward(family, original.__wrapped__))
        closure = tuple(inner if _holds_wrapped(cell, original) else cell for cell in closure)
    else:
        names = {**names, _ROTATE: _rotate}
        del names["__name__"]  # or torch.compile would look the names up in the real module
    # torch.compile tells functions apart by their code objects.
    forward = types.FunctionType(original.__code__.replace(), names, None, original.__defaults__, closure)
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
    q_front, k_front = rope(q[..., :size], k[..., :size], cos, sin)  # Phi-3 may rotate only part of a head
    return torch.cat([q_front, q[..., size:]], -1), torch.cat([k_front, k[..., size:]], -1)
