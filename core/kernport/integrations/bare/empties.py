"""Calls that read no element, or write none. No kernel takes them."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from kernport.integrations.bare.basics import DEVICE_OPS
from kernport.integrations.bare.overloads import name_of, out_names


def stand_ins(values: Any, device: str) -> Any:
    """The arguments with an uninitialized tensor on `device` for each one that is not on the host."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        return torch.device(device) if isinstance(value, torch.device) else value

    return tree_map(stand_in, values)


def _on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and not value.is_cpu]


def without_data(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result, or `NotImplemented` if the call has elements to read and to write."""
    if op.namespace != "aten" or op.is_view or torch.Tag.inplace_view in op.tags or name_of(op) in DEVICE_OPS:
        return NotImplemented
    inputs = _on_device((args, [value for name, value in kwargs.items() if name not in out_names(op)]))
    if inputs and all(tensor.numel() for tensor in inputs):
        return NotImplemented
    given = _on_device((args, kwargs))
    # With no element to read, the CPU's kernel gives only a constant, such as the empty sum, or an error.
    is_constant = bool(inputs) and not any(tensor.numel() for tensor in inputs)
    other_args, other_kwargs = others = stand_ins((args, kwargs), "cpu" if is_constant else "meta")
    try:
        results = op(*other_args, **other_kwargs)
    except Exception:
        if is_constant:
            raise
        return NotImplemented  # a later route may yet take it
    if not is_constant and (results is None or any(_has_values(each) for each in tree_leaves(results))):
        return NotImplemented
    device = given[0].device if given else kwargs.get("device")
    pairs = zip(tree_leaves(others), tree_leaves((args, kwargs)), strict=True)
    originals = {id(other): value for other, value in pairs if isinstance(value, Tensor)}

    def moved(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if (target := originals.get(id(result))) is None:
            target = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        elif target.shape != result.shape:
            target.resize_(result.shape)
        return target.copy_(result) if result.numel() else target

    return tree_map(moved, results)


def _has_values(result: Any) -> bool:
    return not isinstance(result, Tensor) or result.numel() > 0
