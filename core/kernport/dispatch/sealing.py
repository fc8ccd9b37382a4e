"""Makes an op show saved-tensor hooks its arguments alone, whether a kernel or the library runs it.

Each of those saves other tensors, and a checkpoint may recompute with the other one. So the op's own graph
is kept aside, for as long as a saved ticket lives. A checkpoint drops the forward's ticket and hands the
backward that of the recomputation, so nothing runs a third time. After hooks that copy, the op runs again.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kernport.dispatch.checkpointing import saved_tensors_are_hooked
from kernport.dispatch.execution import Run
from kernport.records import Tensors, as_tuple


class _Graph(NamedTuple):
    inputs: Tensors
    results: Any


_graphs: WeakKeyDictionary[torch.UntypedStorage, _Graph] = WeakKeyDictionary()
"""By a ticket's storage, which autograd's aliases of it share."""


def sealed(run: Run, updated: Collection[int]) -> Run:
    """`run` is differentiable, and changes the tensors at the `updated` positions in place."""

    def run_sealed(*tensors: Any) -> Any:
        return _apply(run, updated, *tensors) if saved_tensors_are_hooked() else run(*tensors)

    return run_sealed


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _check(kept: tuple[Tensor, int]) -> Tensor:
    """Under hooks, autograd leaves this to them."""
    tensor, version = kept
    if tensor._version != version:
        raise RuntimeError("a tensor that the backward needs has been modified by an inplace operation")
    return tensor


def _record(run: Run, tensors: Sequence[Any], needs_grad: Sequence[bool], *, is_attached: bool) -> _Graph:
    # Each input is a node of its own, because one tensor may be given twice.
    with torch.enable_grad(), saved_tensors_hooks(_keep, _check):
        inputs = tuple(
            (tensor.view_as(tensor) if is_attached else tensor.detach().requires_grad_())
            if needed
            else tensor
            for tensor, needed in zip(tensors, needs_grad, strict=True)
        )
        return _Graph(inputs, run(*inputs))


class KernportSealed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, updated: Collection[int], *tensors: Any) -> Any:
        saved = [x.clone() if at in updated and x is not None else x for at, x in enumerate(tensors)]
        ticket, ctx.run = torch.empty(0, device="cpu"), run
        graph = _record(run, tensors, ctx.needs_input_grad[2:], is_attached=False)
        _graphs[ticket.untyped_storage()] = graph
        ctx.save_for_backward(ticket, *saved)
        results = tuple(result.detach() for result in as_tuple(graph.results))
        return results if isinstance(graph.results, tuple) else results[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensors:
        (ticket, *tensors), needs_grad = ctx.saved_tensors, ctx.needs_input_grad[2:]
        creates_graph = torch.is_grad_enabled()
        graph = None if creates_graph else _graphs.get(ticket.untyped_storage())
        inputs, results = graph or _record(ctx.run, tensors, needs_grad, is_attached=creates_graph)
        leaves = [tensor for tensor, needed in zip(inputs, needs_grad, strict=True) if needed]
        gradients = iter(
            torch.autograd.grad(
                results, leaves, upstream, retain_graph=True, create_graph=creates_graph, allow_unused=True
            )
        )
        return None, None, *(next(gradients) if needed else None for needed in needs_grad)


_apply: Callable[..., Any] = KernportSealed.apply
