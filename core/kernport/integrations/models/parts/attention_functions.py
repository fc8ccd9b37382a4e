"""Finds out what one of transformers' attention functions computes, beyond masked attention."""

import inspect
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.integrations.models.probing import Draws, agree, isolated
from kernport.ops import varlen_attention

_UNDERSTOOD = {
    "module",
    "query",
    "key",
    "value",
    "attention_mask",
    "scaling",
    "dropout",
    "softcap",
    "is_causal",
}
_HEADS, _KV_HEADS, _TOKENS, _HEAD_DIM, _SCALE, _SOFTCAP = 4, 2, 5, 8, 0.4, 1.5


class Form(NamedTuple):
    applies_softcap: bool | None
    """Whether it applies that keyword or ignores it. None if it does neither, as by raising."""
    has_sinks: bool
    """They are the module's `sinks`."""
    other_keywords: tuple[str, ...]
    """Those that it may read, and that the op lacks."""


class _Module:
    """All that a function may read of its module. Any other read fails the probe, also with a default."""

    training, is_causal, head_dim, num_key_value_groups = False, True, _HEAD_DIM, _HEADS // _KV_HEADS

    def __init__(self, sinks: Tensor) -> None:
        self.sinks = sinks

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)


@cache
def form_of(function: FunctionType, mask_dtype: torch.dtype) -> Form | None:
    """None if it is no form of `varlen_attention`."""
    agrees, code = partial(isolated, _agrees, function, mask_dtype), inspect.unwrap(function).__code__
    has_sinks = "sinks" in code.co_names
    if not agrees(has_sinks, None, None):
        return None
    applies = next((each for each in (True, False) if agrees(has_sinks, _SOFTCAP, each)), None)
    names = {*inspect.signature(function).parameters, *(each for each in code.co_consts if type(each) is str)}
    return Form(applies, has_sinks, tuple(sorted(filter(str.isidentifier, names - _UNDERSTOOD))))


def _agrees(
    function: Any, mask_dtype: torch.dtype, has_sinks: bool, softcap: float | None, applies: bool | None
) -> bool:
    draw = Draws()
    inputs = [draw(1, heads, _TOKENS, _HEAD_DIM, scale=2.0) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]
    sinks, mask = draw(_HEADS), torch.ones(1, 1, _TOKENS, _TOKENS, dtype=torch.bool).tril().triu(-2)
    if mask_dtype.is_floating_point:
        mask = torch.where(mask, 0, torch.finfo(mask_dtype).min).to(mask_dtype)
    keywords = {"scaling": _SCALE, "dropout": 0.0} | ({"softcap": softcap} if softcap else {})

    def ours(*tensors: Tensor) -> Tensor:
        query, key, value = (each[0].transpose(0, 1) for each in tensors)
        return varlen_attention(
            query, key, value, torch.tensor([0, _TOKENS]), is_causal=True, scale=_SCALE, window=3,
            softcap=softcap if applies else None, sinks=sinks if has_sinks else None,
        )[None]  # fmt: skip

    def theirs(*tensors: Tensor) -> Any:
        return function(_Module(sinks), *tensors, mask, **keywords)[0]

    return agree(theirs, ours, inputs, [sinks] * has_sinks)
