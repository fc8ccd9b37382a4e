"""An in-place or `out=` form from a functional one: compute, then copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from kernport.integrations.bare.overloads import name_of, out_names
from kernport.integrations.overrides import tensors_among
from kernport.records import as_tuple
from kernport.specs.pointwise.forms import resized
from kernport.specs.pointwise.overlap import safe_to_read
from kernport.specs.pointwise.promotion import check_cast

Call = Callable[..., Any]


def derived(form: OpOverload, functional: OpOverload, call: Call) -> Call:
    """`call` computes `functional`, or returns `NotImplemented`."""
    names, keywords = out_names(form), {a.name for a in functional._schema.arguments if a.kwarg_only}
    casts = torch.Tag.pointwise in functional.tags or name_of(functional).startswith(("cat", "_foreach_"))
    returns = bool(form._schema.returns)

    def compute(first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(first, Tensor):
            for tensor in tensors_among(args):
                safe_to_read(tensor, first)  # only for PyTorch's error: all is read before the copy
        # A factory or a reduction takes these from the tensor that it writes.
        for option in keywords & {"dtype", "device"}:
            if kwargs.get(option) is None:
                kwargs[option] = getattr(first, option)
        return call(*args, **kwargs)

    def in_place(*args: Any, **kwargs: Any) -> Any:
        if (result := compute(args[0], args, kwargs)) is NotImplemented:
            return result
        for target, values in _pairs(args[0], result):
            if target.shape != values.shape:
                raise RuntimeError(
                    f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                    f"{list(values.shape)}"
                )
            _write(target, values, casts=True)
        return args[0] if returns else None

    def to_out(*args: Any, **kwargs: Any) -> Any:
        outs = tuple([kwargs.pop(name) for name in names])
        if (results := compute(outs[0], args, kwargs)) is NotImplemented:
            return results
        for out, result in zip(outs, as_tuple(results), strict=True):
            for target, values in _pairs(out, result):
                _write(resized(target, values.shape), values, casts=casts)
        return None if not returns else outs if len(outs) > 1 else outs[0]

    return to_out if names else in_place


def _pairs(target: Any, values: Any) -> list[tuple[Tensor, Tensor]]:
    if values is None:
        return []
    return [(target, values)] if isinstance(target, Tensor) else list(zip(target, values, strict=True))


def _write(target: Tensor, values: Tensor, *, casts: bool) -> None:
    if target.device != values.device:
        raise RuntimeError(
            f"Expected out tensor to have device {values.device}, but got {target.device} instead"
        )
    if target.dtype != values.dtype:
        if not casts:
            raise RuntimeError(
                f"Expected out tensor to have dtype {values.dtype}, but got {target.dtype} instead"
            )
        check_cast(values.dtype, target.dtype)
    target.copy_(values)
