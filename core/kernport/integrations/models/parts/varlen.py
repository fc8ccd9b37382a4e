"""Packed, padded and windowed attention, through transformers' attention and mask interfaces.

Both take the implementation's name from a config. An attention module gets a view of its config that names
ours, and `masks` gives one to the module that builds the masks. The sides need not agree: a lazy mask is
stock's to any other code, and any other mask goes to stock's function.
"""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernport.dispatch.checkpointing import as_in_forward
from kernport.dispatch.interception import has_subclass, is_eager
from kernport.dispatch.operator import foresee_call
from kernport.integrations.models.calls import left_to
from kernport.integrations.models.parts.attention_functions import form_of
from kernport.integrations.models.parts.config_views import ConfigView
from kernport.integrations.models.parts.lazy_masks import MASKING, LazyMask
from kernport.integrations.models.parts.masks import (
    EAGER,
    MAY_SEE_NOTHING,
    NOT_FOR_USERS,
    OURS,
    SDPA,
    make_mask,
)
from kernport.nn.inspection import ZERO_3_HOOKS
from kernport.nn.stock import NotStockError, Stock, global_paths, home_of, stock_function
from kernport.ops import varlen_attention
from kernport.records import FLOAT_DTYPES
from kernport.specs.attention.problems import MAX_HEAD_DIM
from kernport.specs.common import is_autocast

MODELING, INTERFACE = "transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"
_PLANNED_SHAPES = 2
"""A batch's, and that of an epoch's last. cuDNN takes some 100 ms to plan each, and our kernels take any."""
_IGNORE_WEIGHTS = "transformers.utils.output_capturing", "torch.distributed.fsdp", *ZERO_3_HOOKS
"""The homes of the forward hooks that do not read an attention's weights unasked."""


class AttentionView(ConfigView):
    """It names ours while the config has the implementation that was probed, and that code is unchanged."""

    def __init__(self, config: Any, name: str, owner: Any) -> None:
        super().__init__(config, name, owner)
        interface, masking = getattr(import_module(MODELING), INTERFACE), import_module(MASKING)
        interface[OURS] = _attention_forward
        masking.AttentionMaskInterface.register(OURS, make_mask)
        vars(self).update(_name=name, _interface=interface, _refusal="", _shapes=(set(), set()))
        # Masks of the kinds that a third shape will bring, so that their kernels compile before it.
        vars(self).update(_foreseen=set(), _upcoming=[], _met=set())
        try:
            function, stock = _stock_attention(interface, name, owner)
            if not (form := form_of(function, torch.bool if name == SDPA else torch.float32)):
                raise NotStockError(f"varlen_attention gives other values than its {function.__name__}")
            stock_mask = stock_function(masking, f"{name}_mask")
            vars(self).update(_function=function, _stock=stock, _stock_mask=stock_mask, _form=form)
        except NotStockError as error:
            vars(self)["_refusal"] = str(error)

    @property
    def _attn_implementation(self) -> Any:
        name = self._config._attn_implementation
        if name != self._name or self._refusal or not self._stock.holds():
            return name
        is_stock = name not in self._interface if name == EAGER else self._interface[name] is self._function
        return OURS if is_stock else name

    def _leaves_to_sdpa(self, rows: int, length: int) -> bool:
        """A shape always gets one answer, so a repeated call rounds alike. Evaluation has its own count."""
        shapes = self._shapes[torch.is_grad_enabled()]
        if len(shapes) < _PLANNED_SHAPES:
            shapes.add((rows, length))
        return (rows, length) in shapes

    def _meet(self, cause: str) -> None:
        self._met.add((cause, torch.is_grad_enabled()))

    def _expects(self, cause: str, rows: int, length: int) -> bool:
        """Whether the kernels took such a mask before. They are right without it too, so no sync need ask."""
        trains = torch.is_grad_enabled()
        return (cause, trains) in self._met and (rows, length) not in self._shapes[trains]


def _stock_attention(interface: Any, name: str, owner: Any) -> tuple[Any, Stock]:
    """The function that a module of this class would call."""
    forward = inspect.unwrap(owner.forward)
    home, names = sys.modules.get(home_of(forward)), [path[0] for path in global_paths(forward.__code__)]
    defaults = [each for each in names if EAGER in each]
    if name == SDPA:
        home, defaults = import_module("transformers.integrations.sdpa_attention"), ["sdpa_attention_forward"]
    function = getattr(home, defaults[0], None) if len(defaults) == 1 else None
    if home is None or function is None or interface.get(name, function) is not function:
        raise NotStockError(f"its {name!r} implementation is not transformers' plain one")
    return function, Stock((*stock_function(home, defaults[0]).lookups, (owner, "forward", owner.forward)))


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *others: Any,
    **keywords: Any,
) -> Any:
    view, mask = module.config, attention_mask
    if not isinstance(view, AttentionView):
        raise TypeError(NOT_FOR_USERS)
    while not is_compiling() and view._upcoming and is_eager((query, key, value)):
        upcoming = view._upcoming.pop()
        if not _why_not_this_call(module, query, key, value, upcoming, keywords):
            _call(partial(foresee_call, varlen_attention), module, (query, key, value), upcoming, keywords)
    if type(mask) is not LazyMask:
        return view._function(module, query, key, value, mask, *others, **keywords)
    reason = (
        "it has further arguments"
        if others
        else _why_not_this_call(module, query, key, value, mask, keywords)
    )
    if reason := as_in_forward(view, reason):
        theirs = left_to(view._function, type(module).__name__, reason)
        return theirs(module, query, key, value, mask.for_attention(), *others, **keywords)
    output = _call(varlen_attention, module, (query, key, value), mask, keywords)
    return output.unflatten(0, (mask.rows, mask.length)), None


def _call(op: Any, module: Any, heads: Sequence[Tensor], mask: LazyMask, keywords: dict[str, Any]) -> Any:
    form = module.config._form
    return op(
        *(each.transpose(1, 2).flatten(0, 1) for each in heads), mask.cu_seqlens,
        is_causal=mask.is_causal, scale=keywords.get("scaling"), window=mask.window,
        softcap=keywords.get("softcap") if form.applies_softcap else None,
        sinks=module.sinks if form.has_sinks else None, key_mask=mask.key_mask,
    )  # fmt: skip


def _why_not_this_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: LazyMask, keywords: dict[str, Any]
) -> str:
    view, tensors = module.config, (query, key, value)
    if mask.dense is not None:
        return "its mask was built for other code"
    is_causal = getattr(module, "is_causal", True) if (given := keywords.get("is_causal")) is None else given
    if is_causal != mask.is_causal and not mask.stock_has_one():
        return f"without a mask it is {'' if is_causal else 'not '}causal"
    if keywords.get("dropout"):
        return "it has dropout"
    for name in (*view._form.other_keywords, *["softcap"] * (view._form.applies_softcap is None)):
        if (given := keywords.get(name)) is not None and given is not False:
            return f"it has {name}"
    if view._name == EAGER:
        hooks = *module._forward_hooks.values(), *torch.nn.modules.module._global_forward_hooks.values()
        is_hooked = not all(getattr(hook, "__module__", "").startswith(_IGNORE_WEIGHTS) for hook in hooks)
        if is_hooked or keywords.get("output_attentions"):
            return "other code may read its attention weights"
        if keywords.get("scaling") is None:
            return "it has no scaling"
        if mask.key_mask is not None and not (view._form.has_sinks and module.sinks is not None):
            return MAY_SEE_NOTHING
    if has_subclass((*tensors, module.sinks if view._form.has_sinks else None)):
        return "a tensor is sharded"
    for each in tensors:
        if each.dim() != 4 or (each.shape[0], each.shape[2]) != (mask.rows, mask.length):
            return "its tokens are not the mask's"
        if each.shape[3] > MAX_HEAD_DIM or each.device != mask.cu_seqlens.device:
            return "no kernel has its head size, or it is on another device than the mask"
        if each.dtype not in FLOAT_DTYPES or not (each.dtype == query.dtype or is_autocast(each)):
            return "no kernel has its dtypes"
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        return "its heads form no groups"
    return ""
