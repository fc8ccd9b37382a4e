"""Makes each recorded call on a bare device, where kernels are planned but not launched.

Usage: python -m kernport.coverage.replay CALLS OUTPUT BACKEND DEVICE
"""

import pickle
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernport.backends.scope import current_token
from kernport.coverage.calls import Call, Need, Server, Tally, TensorArgument
from kernport.errors import KernportError, MissingOpError, summarize
from kernport.integrations.aten import enable
from kernport.integrations.bare import Route, route_of
from kernport.integrations.bare.overloads import find_overload
from kernport.planning.observation import Observation, observing
from kernport.planning.plan import Plan
from kernport.records import dtype_name
from kernport.registry import use_backend
from kernport.testing import bare_device

# ATen wants these on the host, wherever the other arguments are.
_HOST_ARGUMENTS = {"batch_sizes", "lengths", "scalars"}


def needs_of(calls: Mapping[Call, Tally], backend: str, known_device: str) -> list[Need]:
    device, needs = bare_device(known_device), dict[Any, Need]()
    dry_run = Observation(is_dry=True)
    # The observation would not reach the backward's own thread.
    with (
        enable(),
        use_backend(backend),
        observing(dry_run) as plans,
        torch.autograd.set_multithreading_enabled(False),
    ):
        for call, tally in calls.items():
            found = _need_of(call, tally, device, plans)
            need = needs.setdefault((found.op, found.backward, found.served_by, found.missing), found)
            need.count += tally.count
            need.ops |= found.ops
            need.reason = need.reason or found.reason
            need.dtypes |= _dtypes_of(call)
    return list(needs.values())


def _dtypes_of(call: Call) -> set[str]:
    values = tree_leaves((call.args, call.kwargs))
    dtypes = (x.dtype if isinstance(x, TensorArgument) else x for x in values)
    return {dtype_name(dtype) for dtype in dtypes if isinstance(dtype, torch.dtype)}


def _need_of(call: Call, tally: Tally, device: torch.device, plans: list[Plan]) -> Need:
    need = Need(op=call.op, backward=call.backward, served_by="missing", location=tally.location)
    namespace, _, name = call.op.partition("::")
    op = find_overload(name) if namespace == "aten" else None
    if namespace == "kernport" and hasattr(torch.ops.kernport, name):  # its last argument is the scope
        op, call = (
            getattr(torch.ops.kernport, name).default,
            call._replace(args=(*call.args[:-1], current_token())),
        )
    if op is None:
        return replace(need, missing=call.op, reason="it is not ATen's, so its own library must serve it")
    if any(isinstance(x, TensorArgument) and x.strides is None for x in tree_leaves(call.args)):
        return replace(need, missing=call.op, reason="a tensor is sparse or nested")
    route = route_of(op) if namespace == "aten" else Route("kernel", name.removesuffix("_backward"))
    if route.kind == "device":
        return replace(need, served_by="device")
    try:
        _make(op, call, device, plans)
    except MissingOpError as error:
        return replace(need, missing=error.op, reason=str(error))
    except (KernportError, NotImplementedError) as error:
        return replace(need, missing=call.op, reason=summarize(error))
    except Exception as error:  # no kernel ran, so a check of values may fail
        need.reason = f"followed only as far as {summarize(error)}"
        if not plans:
            served_by = "portable" if route.kind == "kernel" else route.kind
            return replace(need, served_by=served_by, missing=call.op if served_by == "missing" else None)
    ran = [plan for plan in plans if plan.launch]
    return replace(need, served_by=_server(route, ran), ops={plan.op for plan in ran})


def _server(route: Route, plans: Iterable[Plan]) -> Server:
    """Views, allocation and plain copies need no kernel, whichever op asks for them."""
    kernels = [plan.launch.kernel for plan in plans if plan.launch]
    direct = [kernel for kernel in kernels if kernel.op == route.op]
    if not direct:
        return "decomposition" if kernels else "device"
    return "portable" if all(kernel.portable for kernel in direct) else "own"


def _make(op: OpOverload, call: Call, device: torch.device, plans: list[Plan]) -> None:
    """Leaves in `plans` those of the call, or of its backward."""
    names = [argument.name for argument in op._schema.arguments]
    args = [
        _built(value, torch.device("cpu") if name in _HOST_ARGUMENTS else device)
        for name, value in zip(names, call.args, strict=False)
    ]
    kwargs = {name: _built(value, device) for name, value in call.kwargs}
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.requires_grad]
    plans.clear()
    with (
        torch.set_grad_enabled(not op._schema.is_mutable),
        torch.autocast(device.type, call.autocast, enabled=bool(call.autocast)),
    ):
        results = op(*args, **kwargs)
    if call.backward:
        plans.clear()
        outputs = [x for x in tree_leaves(results) if isinstance(x, Tensor) and x.requires_grad]
        torch.autograd.grad(outputs, inputs, list(map(torch.empty_like, outputs)), allow_unused=True)


def _built(value: Any, device: torch.device) -> Any:
    if isinstance(value, TensorArgument):
        tensor = torch.empty_strided(value.shape, value.strides or (), dtype=value.dtype, device=device)
        return (tensor.fill_(1) if tensor.is_cpu else tensor).requires_grad_(value.requires_grad)
    if isinstance(value, tuple):
        return [_built(item, device) for item in value]
    return device if isinstance(value, torch.device) else value


def main() -> None:
    calls, output, backend, known_device = sys.argv[1:]
    warnings.simplefilter("ignore")  # the script has had its own
    needs = needs_of(pickle.loads(Path(calls).read_bytes()), backend, known_device)
    Path(output).write_bytes(pickle.dumps(needs))


if __name__ == "__main__":
    main()
