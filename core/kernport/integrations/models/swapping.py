"""Replaces one module's forward by swapping its class for a subclass of the same name.

Its parameters, hooks and identity stay. A method stored on the instance would not do: DataParallel's
replicas would call the first module, and wrappers of `forward` would be lost or bypassed.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from kernport.dispatch.interception import constant_while_tracing
from kernport.integrations.models import hub
from kernport.nn.inspection import ZERO_3_HOOKS, has_only_hooks_of, hook_tables
from kernport.nn.stock import NotStockError

Forward = Callable[..., Any]
MakeForward = Any
"""A `partial` that builds a class's replacement forward. It may raise `NotStockError`, and can be pickled."""


class _Displaced(NamedTuple):
    """The hub kernel that a module had."""

    forward: Forward
    repository: Any
    training: bool


_ORIGINAL, _OURS, _REPOSITORY = "_kernport_original", "_kernport_forward", "_kernel_repo"
_MAKER, _REPLACEMENT = "_kernport_maker", "_kernport_replacement"
_classes: dict[tuple[Any, ...], type] = {}
_displaced: WeakKeyDictionary[torch.nn.Module, _Displaced] = WeakKeyDictionary()


def is_swapped(module: torch.nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def maker_of(module: torch.nn.Module) -> Any:
    """The function that built its replacement forward, or None."""
    return getattr(type(module), _MAKER, None)


def ours(module: torch.nn.Module) -> Any:
    """Its replacement forward, unless other code has replaced that in turn. Or None."""
    cls: Any = type(module)
    return cls._kernport_replacement if is_swapped(module) and not _is_replaced(cls) else None


def theirs(module: torch.nn.Module) -> Any:
    """Its class's forward, but for our replacement."""
    cls: Any = type(module)
    return cls._kernport_original.forward if ours(module) else cls.forward


def inner_forward_name(module: torch.nn.Module) -> str:
    """accelerate's hooks wrap `forward`, and keep the method under another name."""
    forward = module.__dict__.get("forward")
    is_wrapped = type(forward) is functools.partial and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if is_wrapped else "forward"


def has_own_forward(module: torch.nn.Module, name: str = "forward") -> bool:
    """Whether the instance has a forward that is neither its class's nor a hub kernel."""
    if name not in module.__dict__:
        return False
    function = _method_at(module, name)
    return function is None or not (function is type(module).forward or hub.is_hub_forward(function))


def may_be_skipped(module: torch.nn.Module) -> bool:
    """Whether a call to it would do no more than its class's forward."""
    has_stock_call = type(module).__call__ is torch.nn.Module.__call__
    return (
        has_stock_call and not has_own_forward(module) and (not any(hook_tables(module)) or _is_idle(module))
    )


def _is_idle(module: torch.nn.Module) -> bool:
    """ZeRO-3 hooks every module, also an activation that has nothing to gather."""
    return not (module._parameters or module._modules) and has_only_hooks_of(module, ZERO_3_HOOKS)


def swap(module: torch.nn.Module, make_forward: MakeForward) -> None:
    """It raises `NotStockError` for a module that would not run the replacement, or must not."""
    cls = type(module) if is_swapped(module) else _swapped_class(type(module), make_forward)
    name = inner_forward_name(module)
    if _is_replaced(cls):
        raise NotStockError("other code has replaced its class's forward")
    if has_own_forward(module, name):
        raise NotStockError("other code has replaced its forward; patch before that")
    if hub.is_hub_forward(function := _method_at(module, name)):
        _displaced[module] = _Displaced(function, vars(module).pop(_REPOSITORY, None), module.training)
        setattr(module, name, MethodType(type(module).forward, module))
        if name == "forward":
            del module.forward
    _move(module, cls)


def restore(module: torch.nn.Module) -> None:
    """Does nothing if other code has set a forward on our subclass, since that would be lost."""
    if not is_swapped(module) or _is_replaced(type(module)):
        return
    _move(module, original_class(type(module)))
    name, displaced = inner_forward_name(module), _displaced.pop(module, None)
    # A hub kernel is chosen for training or for inference. The next switch brings the other one.
    if displaced and displaced.training == module.training and not has_own_forward(module, name):
        setattr(module, name, MethodType(displaced.forward, module))
        vars(module).update({_REPOSITORY: displaced.repository} if displaced.repository else {})


def original_class(cls: type) -> type:
    """FSDP may have derived a class from ours since, and that one must stay."""
    if _ORIGINAL in vars(cls):
        original: type = getattr(cls, _ORIGINAL)
        return original
    if not hasattr(cls, _ORIGINAL):
        return cls
    members = {name: value for name, value in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    if _is_inherited(members.get("forward"), getattr(cls, _OURS)):
        del members["forward"]
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), members)


def _is_replaced(swapped: Any) -> bool:
    forward, own = swapped.forward, getattr(swapped, _OURS)
    return forward is not own and not _is_inherited(forward, own)


@constant_while_tracing
def _is_inherited(forward: Any, own: Any) -> bool:
    """For checkpointing, transformers wraps the forward in each subclass of a layer: ours, and FSDP's."""
    code = own.__code__
    return getattr(forward, "__wrapped__", None) is own and getattr(forward, "__code__", None) is code


def _method_at(module: torch.nn.Module, name: str) -> Any:
    """The function, if the instance holds a method of its own under that name."""
    method = module.__dict__.get(name)
    return method.__func__ if isinstance(method, MethodType) and method.__self__ is module else None


def _move(module: torch.nn.Module, cls: Any) -> None:
    for name in "forward", "_old_forward":
        if _method_at(module, name) is type(module).forward:
            setattr(module, name, MethodType(cls.forward, module))
    module.__class__ = cls


def _swapped_class(original: Any, make_forward: MakeForward) -> type:
    key = original, original.forward, make_forward.func, *make_forward.args
    if key not in _classes:
        forward = make_forward(original)

        def reduce(module: Any, protocol: int) -> Any:
            """Under its name, pickle would find the original class."""
            if type(module) is not _classes[key]:
                return original.__reduce_ex__(module, protocol)
            return _blank, (original, make_forward), module.__getstate__()

        # torch.compile counts recompiles per code object, so classes must not share one.
        forward.__code__ = forward.__code__.replace()
        functools.update_wrapper(forward, original.forward)  # Trainer and `generate` read the signature
        _classes[key] = type(
            original.__name__,
            (original,),
            {
                _ORIGINAL: original,
                _REPLACEMENT: staticmethod(forward),
                _MAKER: staticmethod(make_forward.func),
                "forward": forward,
                "__module__": original.__module__,
                "__qualname__": original.__qualname__,
                "__doc__": original.__doc__,
                "__reduce_ex__": reduce,
                **hub.opt_out(original),
            },
        )
        setattr(_classes[key], _OURS, _classes[key].forward)  # type: ignore[attr-defined]
    return _classes[key]


def _blank(original: type, make_forward: MakeForward) -> Any:
    try:
        return object.__new__(_swapped_class(original, make_forward))
    except NotStockError:
        return object.__new__(original)
