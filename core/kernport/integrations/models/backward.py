"""A probe's backward, without autograd's engine.

The engine's first run starts a thread for each accelerator and initializes its driver. A process that forks
after `patch` could then use neither autograd nor the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import as_tuple


@torch.no_grad()
def gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    """As `torch.autograd.grad`, with zeros for an unused leaf. One thread must have made the whole graph."""
    waiting: dict[Any, list[Any]] = {}
    found = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}

    def send(node: Any, index: int, gradient: Tensor | None) -> None:
        if node is not None and gradient is not None:
            layouts = node._input_metadata  # that of a result which is None has no dims
            if node not in waiting:
                waiting[node] = [
                    gradient.new_zeros(x.shape, dtype=x.dtype) if x.shape else None for x in layouts
                ]
            gradient, before = (
                gradient.sum_to_size(layouts[index].shape).to(layouts[index].dtype),
                waiting[node][index],
            )
            waiting[node][index] = gradient if before is None else before + gradient

    for result, gradient in zip(results, upstream, strict=True):
        send(result.grad_fn, result.output_nr, gradient)
    while waiting:
        node = max(waiting, key=lambda each: each._sequence_nr())  # the latest, so all its readers are done
        incoming = waiting.pop(node)
        if hasattr(node, "variable"):
            found[id(node.variable)] = found.get(id(node.variable), 0) + incoming[0]
            continue
        outgoing: Sequence[Any] = as_tuple(getattr(node, "apply", node)(*incoming))
        if hasattr(node, "apply"):  # a custom function has edges only for its tensors
            outgoing = [each for each, needed in zip(outgoing, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in node.next_functions if edge[0] is not None or not hasattr(node, "apply")]
        for (source, index), gradient in zip(edges, outgoing, strict=True):
            send(source, index, gradient)
    return [found[id(leaf)] for leaf in leaves]
