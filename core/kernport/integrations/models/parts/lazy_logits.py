"""Logits for a caller who may or may not read them: a tensor without memory, computed at its first use.

It has its place in the autograd graph from the start, so wrappers such as FSDP hook it as they would real
logits. It is computed from copies of the head's tensors, so it is right after an optimizer's step too.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_map_only

from kernport.integrations.models.parts.heads import Operands
from kernport.integrations.models.parts.logits import Logits
from kernport.planning import tally

_METHODS_WITHOUT_VALUES = {
    "size", "dim", "numel", "stride", "is_contiguous", "element_size", "is_floating_point", "is_complex",
    "__len__", "__hash__", "__set__", "register_hook", "detach", "clone", "float", "to",
}  # fmt: skip
_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "grad"}
_COPIES = torch.ops.aten.detach.default, torch.ops.aten.clone.default, torch.ops.aten._to_copy.default


class LazyLogits(Tensor):
    compute: Callable[[], Tensor]
    """Gives the values, without a graph."""
    deferred: Logits | None
    """The same logits for a fused loss, unless they were cast to another dtype than float32."""
    read: Tensor | None
    """Once they are computed, the plain tensor that stands for them in every op."""

    @staticmethod
    def __new__(
        cls, shape: Any, dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor],
        deferred: Logits | None = None,
    ) -> "LazyLogits":  # fmt: skip
        lazy: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy.compute, lazy.deferred, lazy.read = compute, deferred, None
        return lazy

    def plain(self) -> Tensor:
        if self.read is None:
            # The first reader may be a metric under `no_grad`, and the next one a loss.
            with torch.inference_mode(False), torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
                self.read = _read(self)
        return self.read

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            is_lazy = getattr(function.__self__, "__name__", "") not in _PROPERTIES_WITH_VALUES
        else:
            is_lazy = name in _METHODS_WITHOUT_VALUES and getattr(args[0], "read", None) is None
        if not is_lazy:
            args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # A copy to another device is made to free this one's memory, so it cannot wait.
        if (
            function in _COPIES
            and (lazy := args[0]).read is None
            and kwargs.get("device") in (None, lazy.device)
        ):
            compute, dtype = lazy.compute, kwargs.get("dtype") or lazy.dtype
            deferred = lazy.deferred if dtype in (lazy.dtype, torch.float32) else None
            return cls(lazy.shape, dtype, lazy.device, lambda: compute().to(dtype), deferred)
        args, kwargs = tree_map_only(
            cls, lambda lazy: lazy.compute() if lazy.read is None else lazy.read, (args, kwargs)
        )
        return function(*args, **kwargs)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return lazy.compute()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits, *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.logits, (rows, weight, bias) = logits, operands

        def compute() -> Any:
            tally.count_fallback("the logits", "code reads them, so the head's product runs again")
            with torch.no_grad():
                return logits.replay(rows, Operands(weight, bias)).contiguous().detach()

        dtype = torch.float32 if logits.is_float32 else weight.dtype
        return LazyLogits(logits.shape, dtype, logits.device, compute, logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        needs, tape = ctx.needs_input_grad[1:], ctx.logits.tape
        if gradient is None or isinstance(gradient, LazyLogits):
            return None, *[None for _ in needs]
        operands = zip((tape.input, *tape.head), needs, strict=True)
        leaves: list[Any] = [each.detach().requires_grad_() if need else each for each, need in operands]
        with torch.enable_grad():
            logits = ctx.logits.replay(leaves[0], Operands(*leaves[1:]))
        found = iter(torch.autograd.grad(logits, [*compress(leaves, needs)], gradient))
        return None, *[next(found) if need else None for need in needs]


class _Depend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, lazy: LazyLogits) -> Tensor:
        ctx.layout = lazy.shape, lazy.dtype, lazy.device
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        shape, dtype, device = ctx.layout
        return gradient, LazyLogits(
            shape, dtype, device, lambda: torch.zeros(shape, dtype=dtype, device=device)
        )


_read: Any = _Read.apply
_defer: Any = _Defer.apply
_depend: Any = _Depend.apply


def lazy_logits(logits: Logits) -> Tensor:
    """Their tape's head is `Operands`."""
    lazy: Tensor = _defer(logits, logits.tape.input, *logits.tape.head)
    return lazy


def as_loss_of(lazy: LazyLogits, loss: Tensor) -> Tensor:
    """For a loss from `lazy.deferred`. Its backward then runs the hooks that wrappers have put on `lazy`."""
    tied: Tensor = _depend(loss, lazy)
    return tied
