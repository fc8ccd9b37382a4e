"""Runs a script on the CPU, and counts the calls that a device would get.

Usage: python -m kernport.coverage.recording OUTPUT SCRIPT [ARGUMENT]...
"""

import atexit
import os
import pickle
import runpy
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernport.coverage.calls import Call, Tally, TensorArgument
from kernport.integrations.bare.overloads import find_overload
from kernport.integrations.bare.routes import kernel_routes
from kernport.integrations.bare.workarounds import apply_workarounds
from kernport.specs.catalog import operators

# These composites call other ops on the CPU than on a device.
_DEVICE_DEPENDENT = (
    "dropout", "gru.data", "gru.input", "gru_cell", "lstm.data", "lstm.input", "lstm_cell", "max_pool1d",
    "one_hot",
)  # fmt: skip
# Sizes and scalars may change at every step. Further variants of a call are counted with the last one kept.
_MAX_VARIANTS = 32


class _Thread(threading.local):
    in_composite = False
    in_composite_backward = False


_thread, _lock = _Thread(), threading.Lock()
_calls: dict[Call, Tally] = {}
_variants: dict[Any, list[Call]] = {}


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            return TensorArgument((), None, value.dtype, False)
        needs_grad = value.requires_grad and torch.is_grad_enabled()
        return TensorArgument(tuple(value.shape), value.stride(), value.dtype, needs_grad)
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    is_plain = isinstance(value, (int, float, complex, str, torch.dtype, torch.device, torch.layout))
    return value if is_plain or isinstance(value, torch.memory_format) else None  # such as a generator


def _call_of(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Call:
    return Call(op.name(), _described(args), tuple((name, _described(x)) for name, x in kwargs.items()))


def _kind(value: Any) -> Any:
    """Without sizes and numbers."""
    if isinstance(value, TensorArgument):
        return value.dtype, len(value.shape), value.strides is None, value.requires_grad
    if isinstance(value, tuple):
        return tuple(map(_kind, value))
    return type(value) if type(value) in (int, float, complex) else value


def _count(call: Call) -> None:
    kind = _kind(call)
    with _lock:
        variants = _variants.setdefault(kind, [])
        if call not in _calls and len(variants) >= _MAX_VARIANTS:
            call = variants[-1]
        elif call not in _calls:
            _calls[call] = Tally(_script_line())
            variants.append(call)
        _calls[call].count += 1


def _script_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "__main__" and frame.f_globals is not globals():
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return ""


def _is_counted(args: Any, kwargs: dict[str, Any]) -> bool:
    # A backward with gradients on is a checkpoint's recomputation, which may start inside any node.
    if _thread.in_composite or (_thread.in_composite_backward and not torch.is_grad_enabled()):
        return False
    values = tree_leaves((args, kwargs))
    places = [
        x.device if isinstance(x, Tensor) else x for x in values if isinstance(x, (Tensor, torch.device))
    ]
    return bool(places) and all(place.type == "cpu" for place in places)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = _call_of(func, args, kwargs) if _is_counted(args, kwargs) else None
        result = func(*args, **kwargs)
        if call:
            _count(call)
        return result


def _counted_whole(op: OpOverload) -> Callable[..., Any]:
    """A kernel above autograd that counts the composite and its backward, and not the CPU's parts of them."""
    original = torch.library.get_kernel(op, "AutogradCPU").call_boxed

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_counted(args, kwargs):
            return original(keyset, *args, **kwargs)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        call = _call_of(op, args, kwargs)._replace(autocast=autocast)
        earlier = {x.grad_fn for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        _thread.in_composite = True
        try:
            result = original(keyset, *args, **kwargs)
        finally:
            _thread.in_composite = False
        _count(call)
        _count_backward(call._replace(backward=True), list(_nodes_behind(result, earlier)))
        return result

    return kernel


def _nodes_behind(result: Any, earlier: set[Node | None]) -> Iterator[Node]:
    seen, waiting = {None, *earlier}, [x.grad_fn for x in tree_leaves(result) if isinstance(x, Tensor)]
    while waiting:
        node = waiting.pop()
        if node and node not in seen and node.next_functions:  # one without any is a leaf's accumulator
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield node


def _count_backward(call: Call, nodes: list[Node]) -> None:
    backwards: set[int] = set()

    def start(*_: Any) -> None:
        _thread.in_composite_backward = True
        if (backward := torch._C._current_graph_task_id()) not in backwards:
            backwards.add(backward)
            _count(call)

    for node in nodes:
        node.register_prehook(start)
        node.register_hook(lambda *_: setattr(_thread, "in_composite_backward", False))


def _record_composites(library: torch.library.Library) -> None:
    overridden = kernel_routes(operators().values()).composites
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in {*overridden, *filter(None, map(find_overload, _DEVICE_DEPENDENT))}:
            library.impl(op, _counted_whole(op), "AutogradCPU", with_keyset=True, allow_override=True)


def _record_new_threads() -> None:
    start = threading.Thread.start

    def start_recorded(thread: Any) -> None:
        thread.run = _recorded(thread.run)
        start(thread)

    threading.Thread.start = start_recorded  # type: ignore[assignment, method-assign]


def _recorded(run: Callable[[], Any]) -> Callable[[], None]:
    def run_recorded() -> None:
        with _Recorder():  # type: ignore[no-untyped-call]
            run()

    return run_recorded


def _treat_cpu_as_bare() -> None:
    """There, PyTorch's Python code takes other paths, and the optimizers default to `foreach`."""
    apply_workarounds(ExitStack(), has_library=lambda device: False)
    optimizer: Any = sys.modules["torch.optim.optimizer"]
    devices = optimizer._get_foreach_kernels_supported_devices()
    optimizer._get_foreach_kernels_supported_devices = lambda: [*devices, "cpu"]


def _save(output: str, process: int, _library: torch.library.Library) -> None:
    if os.getpid() == process:  # and not a fork of it
        with _lock:
            Path(output).write_bytes(pickle.dumps(_calls))


def main() -> None:
    _, output, *sys.argv = sys.argv
    script, library = os.path.abspath(sys.argv[0]), torch.library.Library("aten", "IMPL")
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    _record_composites(library)
    _record_new_threads()
    _treat_cpu_as_bare()
    # However the script ends, and after its threads have.
    atexit.register(_save, output, os.getpid(), library)
    _recorded(lambda: runpy.run_path(script, run_name="__main__"))()


if __name__ == "__main__":
    main()
