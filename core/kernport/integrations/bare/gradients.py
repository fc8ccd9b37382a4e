"""A backward op that PyTorch does not decompose, as autograd's derivative of the forward's decomposition."""

from typing import Any

import torch
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.overloads import find_overload, name_of
from kernport.records import as_tuple


def by_autograd(op: OpOverload) -> Call | None:
    """None unless the backward takes, under the same names, all that the forward does."""
    stem = name_of(op).removesuffix("_backward")
    forward = find_overload(stem) if op.namespace == "aten" and stem != name_of(op) else None
    if forward not in decomposition_table or torch.Tag.nondeterministic_seeded in forward.tags:
        return None
    names, needed = ([argument.name for argument in each._schema.arguments] for each in (op, forward))
    # A resampling is linear, so its backward gets only the input's size.
    if not set(needed) <= {*names, *needed[:1] * ("input_size" in names)}:
        return None
    defaults = {each.name: each.default_value for each in op._schema.arguments}

    def call(*args: Any, **kwargs: Any) -> Any:
        named, upstream = defaults | dict(zip(names, args, strict=False)) | kwargs, args[0]
        if "input_size" in named:
            named[needed[0]] = upstream.new_zeros(named["input_size"])
        values: list[Any] = [named[name] for name in needed]
        with (
            torch.inference_mode(False),
            _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
            _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        ):
            values = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
            inputs = [value.requires_grad_() for value in values[: len(op._schema.returns)]]
            output = as_tuple(decomposition_table[forward](*values))[0]
            gradients = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
        return gradients if len(gradients) > 1 else gradients[0]

    return call
