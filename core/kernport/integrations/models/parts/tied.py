"""A tied embedding adds its few rows into the head's gradient, in place.

Stock fills a second gradient of the whole weight with zeros, and adds the two. Here the look-up also gives an
alias of the weight, for the head to use. So the head's gradient arrives in the look-up's backward.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernport.backends import caches
from kernport.backends.scope import Scope, current_token
from kernport.dispatch.checkpointing import may_run_again
from kernport.dispatch.interception import has_only_reference, is_eager, wants_gradient
from kernport.integrations.models.parts.heads import Operands
from kernport.nn.inspection import is_plain_linear
from kernport.ops import index_put
from kernport.planning.foresight import foresee
from kernport.records import TensorInfo
from kernport.specs.catalog import built_in

_INDEX_PUT = built_in[index_put.__name__]
_ADDS_ROWS_IN_PLACE = (0,), True, True, True
_TELLING_COUNT = 2048
"""So many tokens take every kernel that any count does."""
_embeddings: WeakKeyDictionary[torch.nn.Module, list[list[str]]] = WeakKeyDictionary()
"""The paths to each model's. A stale list costs only speed."""


class Tie(TorchFunctionMode):
    """It is on only within the embedding's forward, which may be a subclass's, such as one that scales."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight, self._thread = weight, threading.get_ident()
        self._alias: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs := kwargs or {}))
        if function is F.embedding and len(args) == 2 and self._takes(*args, **kwargs):
            padding = kwargs.get("padding_idx")
            padding = -1 if padding is None else padding % len(self._weight)
            output, self._alias = _look_up(self._weight, args[0], padding, [output.detach()])
        return output

    def _takes(self, ids: Tensor, weight: Tensor, **options: Any) -> bool:
        return (
            weight is self._weight
            and (self._alias is None and threading.get_ident() == self._thread)
            and not (options.get("scale_grad_by_freq") or options.get("sparse"))
            and (is_eager((ids,)) and wants_gradient(weight) and not may_run_again())
        )

    def head_for(self, head: Any) -> Any:
        if self._alias is not None and is_plain_linear(head) and head.weight is self._weight:
            return Operands(self._alias, head.bias)
        return head


@contextmanager
def tying(embedding: Any) -> Iterator[Tie]:
    """For one forward of its model."""
    tie = Tie(embedding.weight)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with tie:
            return type(embedding).forward(embedding, *args, **kwargs)

    vars(embedding)["forward"] = forward
    try:
        yield tie
    finally:
        vars(embedding).pop("forward", None)


def tied_embedding(model: torch.nn.Module, path: tuple[str, ...]) -> Any:
    """The one that trains with the weight of the head, to which `path` leads, or None."""
    weight: Any = _at(model, [*path, "weight"])
    if weight is None or type(weight) is not torch.nn.Parameter or not wants_gradient(weight):
        return None
    if has_only_reference("index_put", weight.device, current_token()):
        return None
    if (paths := _embeddings.get(model)) is None:
        found = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Embedding)]
        paths = _embeddings[model] = [name.split(".") for name in found]
    for embedding in (_at(model, each) for each in paths):
        if getattr(embedding, "weight", None) is weight and "forward" not in vars(embedding):
            return embedding
    return None


def _at(module: Any, path: list[str]) -> Any:
    return reduce(lambda parent, name: getattr(parent, name, None), path, module)


def _foresee(weight: TensorInfo, index_dtype: torch.dtype, device: torch.device, token: str) -> bool:
    drows = torch.empty(_TELLING_COUNT, weight.shape[1], dtype=weight.dtype, device="meta")
    tensors = weight.empty("meta"), drows, drows.new_empty(_TELLING_COUNT, dtype=index_dtype)
    foresee(
        _INDEX_PUT.spec, _INDEX_PUT.spec.forward, Scope.decode(token), device, tensors, _ADDS_ROWS_IN_PLACE
    )
    return True


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int, rows: list[Tensor]) -> Any:
        """The rows come in a list, so that autograd does not take the result for a view of an input."""
        ctx.set_materialize_grads(False)
        # Not saved, because the head's gradient alone must not free them.
        ctx.ids, ctx.padding, ctx.classes = ids.flatten().clone(), padding, len(weight)
        ctx.token = current_token()
        caches.answer(
            _foresee, TensorInfo.dense(weight.shape, weight.dtype), ids.dtype, ids.device, ctx.token
        )
        return rows[0], weight.detach()

    @staticmethod
    def backward(ctx: Any, drows: Tensor | None, dweight: Tensor | None) -> Any:
        if drows is None:
            return dweight, None, None, None
        drows = drows.reshape(len(ctx.ids), drows.shape[-1])
        if dweight is None or torch.is_grad_enabled() or not is_eager((drows, dweight)):
            dense = torch.ops.aten.embedding_dense_backward(drows, ctx.ids, ctx.classes, ctx.padding, False)
            return dense if dweight is None else dense + dweight, None, None, None
        if ctx.padding >= 0:
            drows = drows.masked_fill(ctx.ids[:, None] == ctx.padding, 0)
        tensors = dweight, drows, ctx.ids
        total, _ = _INDEX_PUT.run_stage(_INDEX_PUT.spec.forward, ctx.token, tensors, _ADDS_ROWS_IN_PLACE)
        return total, None, None, None


_look_up: Any = _LookUp.apply
