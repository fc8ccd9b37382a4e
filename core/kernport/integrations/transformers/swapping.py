"""Gives one module another forward, by moving it to a subclass of the same name.

Its parameters, hooks and identity stay. A method stored on the instance would not do: DataParallel's
replicas would call the first module, and wrappers of `forward` would be lost or bypassed.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

MakeForward = Callable[[Callable[..., Any]], Callable[..., Any]]
"""From the original forward to its replacement. It can be pickled."""

_ORIGINAL = "_kernport_original"
_classes: dict[tuple[type, Callable[..., Any]], type] = {}


def is_swapped(module: torch.nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def inner_forward_name(module: torch.nn.Module) -> str:
    """accelerate's device hooks wrap `forward`, and keep the method under another name."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def runs_class_forward(module: torch.nn.Module) -> bool:
    return getattr(getattr(module, inner_forward_name(module)), "__func__", None) is type(module).forward


def swap(module: torch.nn.Module, make_forward: MakeForward) -> None:
    _move(module, _swapped_class(type(module), make_forward))


def restore(module: torch.nn.Module) -> None:
    _move(module, original_class(type(module)))


def original_class(cls: type) -> type:
    """FSDP may have derived a class from ours since, and that one must stay."""
    if _ORIGINAL in vars(cls):
        original: type = getattr(cls, _ORIGINAL)
        return original
    if not hasattr(cls, _ORIGINAL):
        return cls
    members = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), members)


def _move(module: torch.nn.Module, cls: Any) -> None:
    name = inner_forward_name(module)
    if name in module.__dict__ and runs_class_forward(module):
        setattr(module, name, types.MethodType(cls.forward, module))
    module.__class__ = cls


def _swapped_class(original: Any, make_forward: MakeForward) -> type:
    key = original, original.forward
    if key not in _classes:

        def reduce(module: Any, protocol: int) -> Any:
            """Under its name, pickle would find the original class."""
            if type(module) is not _classes[key]:
                return original.__reduce_ex__(module, protocol)
            return _blank, (original, make_forward), module.__getstate__()

        forward = make_forward(original.forward)
        # torch.compile counts recompiles per code object, so classes must not share one.
        forward.__code__ = forward.__code__.replace()
        _classes[key] = type(
            original.__name__,
            (original,),
            {
                _ORIGINAL: original,
                # Trainer and `generate` read the signature.
                "forward": functools.wraps(original.forward)(forward),
                "__module__": original.__module__,
                "__qualname__": original.__qualname__,
                "__doc__": original.__doc__,
                "__reduce_ex__": reduce,
            },
        )
    return _classes[key]


def _blank(original: type, make_forward: MakeForward) -> Any:
    return object.__new__(_swapped_class(original, make_forward))
