"""The kernels of ATen's composite ops, which autograd sees only as their parts."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import forward_ad

from kernport.backends.scope import Scope, current_token
from kernport.dispatch.checkpointing import saved_tensors_are_hooked
from kernport.dispatch.execution import has_kernel
from kernport.dispatch.interception import is_eager, is_watched, wants_gradient
from kernport.dispatch.operator import Operator
from kernport.errors import NoKernelError
from kernport.integrations.bare.forms import Call
from kernport.integrations.overrides import tensors_among
from kernport.records import AtenOp, bypass


@lru_cache(maxsize=256)
def _lenient(token: str) -> str:
    """A stage that has no kernel then runs its reference, whose ops are served in their turn."""
    return replace(Scope.decode(token), strict=False).encode()


def composite_kernel(operator: Operator[..., Any], aten: AtenOp, original: Call, *, records: bool) -> Call:
    """It runs the op if a kernel takes the call, and else PyTorch's composite."""
    spec = operator.spec

    def run_op(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_among((*args, *kwargs.values()))
        # A mode should see ATen's ops. But a checkpoint must save the same tensors when the mode is gone.
        if not (is_eager(tensors) or (saved_tensors_are_hooked() and is_watched(tensors))):
            return NotImplemented
        named, token = aten.arguments(*args, **kwargs), _lenient(current_token())
        if named is None or isinstance(staged := spec.arguments(**named), str):
            return NotImplemented
        try:
            takes = has_kernel(spec, token, *staged)
        except NoKernelError:
            return NotImplemented
        return operator.call_staged(token, *staged) if takes else NotImplemented

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not bypass.thread.bypasses:
            with torch.set_grad_enabled(records and torch.is_grad_enabled()):
                if (result := run_op(args, kwargs)) is not NotImplemented:
                    return result
        return original(keyset, *args, **kwargs)

    return kernel


def above_lowering(op: OpOverload, original: Call) -> Call:
    """A lowering has no backward, so a composite's parts serve the calls that need one."""

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0 or wants_gradient(*tensors_among((*args, *kwargs.values()))):
            return original(keyset, *args, **kwargs)
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **kwargs)

    return kernel
