"""The tensors that an op changes in place, such as running statistics.

Autograd takes no registered op that mutates. So that op changes copies and returns them after its results,
and the traced call copies them back.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from kernport.records import OpSpec, Tensors


class Updates:
    def __init__(self, spec: OpSpec[..., Any]) -> None:
        if not spec.results:
            raise ValueError(f"{spec.name} has `updates`, so it must count its `results`")
        names = [argument.name for argument in torch._C.parse_schema(f"op{spec.forward.schema}").arguments]
        self.positions, self._keeps_versions = tuple(map(names.index, spec.updates)), spec.keeps_versions

    def functional_schema(self, schema: str) -> str:
        return f"{schema.removesuffix(')')}{', Tensor?' * len(self.positions)})"

    def on_copies(self, run: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        """The outputs, and then the new values."""
        copies = {at: None if tensors[at] is None else tensors[at].clone() for at in self.positions}
        return *run(tuple(copies.get(at, tensor) for at, tensor in enumerate(tensors))), *copies.values()

    def copy_back(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        """It gives the stage's own outputs."""
        count = len(outputs) - len(self.positions)
        for at, values in zip(self.positions, outputs[count:], strict=True):
            if (tensor := tensors[at]) is not None:
                # A compiler finds a mutation by the version, and counts it for PyTorch's op too.
                hides = self._keeps_versions and not is_compiling() and not tensor.is_inference()
                with _unsafe_preserve_version_counter(tensor) if hides else nullcontext():
                    tensor.copy_(values)
        return outputs[:count]

    def counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A kernel writes through pointers, which no version counter sees."""
        if self._keeps_versions:
            return run

        def counted(*tensors: Any) -> Any:
            increment_version([tensors[at] for at in self.positions if tensors[at] is not None])
            return run(*tensors)

        return counted


class ListUpdates(Updates):
    """For the lists that make up a stage's last `Tensor[]`. A tracer gets the reference, not their copies."""

    def __init__(self, spec: OpSpec[..., Any]) -> None:
        if spec.forward.traceable:
            raise ValueError(f"{spec.name} updates lists, so its forward must not be `traceable`")
        self.positions, self._start = (), spec.forward.schema.partition("Tensor[]")[0].count(",")

    def functional_schema(self, schema: str) -> str:
        return schema

    def on_copies(self, run: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
        return run((*tensors[: self._start], *(tensor.clone() for tensor in tensors[self._start :])))

    def counting(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*tensors: Any) -> Any:
            increment_version(tensors[self._start :])
            return run(*tensors)

        return counted


def updates_of(spec: OpSpec[..., Any]) -> Updates | None:
    if not spec.updates:
        return None
    return ListUpdates(spec) if "Tensor[]" in spec.forward.schema and not spec.results else Updates(spec)
