"""Runs one stage on plain tensors. A warm call is one look-up, the allocation and the launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from kernport.backends import caches
from kernport.backends.formats import internal_formats
from kernport.backends.scope import Scope
from kernport.dispatch.shortcuts import add_shortcut
from kernport.dispatch.warm_path import kernel_call
from kernport.errors import NoKernelError
from kernport.launch.allocation import poisoning_allocator
from kernport.planning import plan_cache
from kernport.planning.observation import observation_of, recorded
from kernport.planning.plan import Plan
from kernport.planning.selection import select
from kernport.records import Needless, OpSpec, Options, Stage, Tensors

_find_shortcuts = plan_cache.shortcuts.get

Run = Callable[..., Any]


def execute(spec: OpSpec[..., Any], stage: Stage, token: str, tensors: Tensors, options: Options) -> Any:
    key = stage, token, options, len(tensors)
    try:
        shortcuts = _find_shortcuts(key, ())
    except TypeError:  # an option that cannot be hashed
        shortcuts = ()
    for matches, run in shortcuts:
        if matches(*tensors):
            return run(*tensors)
    return find_run(spec, stage, token, tensors, options, shortcut=key)(*tensors)


def find_run(
    spec: OpSpec[..., Any],
    stage: Stage,
    token: str,
    tensors: Tensors,
    options: Options,
    *,
    shortcut: Hashable,
    wrap: Callable[[Run], Run] | None = None,
) -> Run:
    """The function for such tensors, after `wrap`. It is left under `shortcut` too, for the next call."""
    key: Hashable
    try:
        key = stage, token, options, *map(_layout_key, tensors)
        found = plan_cache.plans.get(key)
        if found is None and (formats := internal_formats(tensors)):  # only such a device pays for these
            found = plan_cache.plans.get(key := (key, formats))
    except (RuntimeError, TypeError):  # no storage or strides, or an option that cannot be hashed
        key = found = None
    run, is_final = (found, True) if found else _settle(spec, stage, token, tensors, options)
    wrapped = wrap(run) if wrap else run
    if key and is_final:
        if not found:
            caches.keep(plan_cache.plans, key, run)
        add_shortcut(shortcut, tensors, wrapped, is_new=not found)
    return wrapped


def has_kernel(spec: OpSpec[..., Any], token: str, tensors: Tensors, options: Options) -> bool:
    """Whether a kernel would run this forward."""
    key: Hashable
    try:
        key = spec, token, options, *map(_layout_key, tensors)
        found: bool | None = caches.answers.get(key)
        if found is None and (formats := internal_formats(tensors)):
            found = caches.answers.get(key := (key, formats))
    except (RuntimeError, TypeError):  # no storage or strides, or an option that cannot be hashed
        return False
    if found is None:
        found = plan_for(spec, spec.forward, Scope.decode(token), tensors, options).launch is not None
        caches.keep(caches.answers, key, found)
    return found


def _layout_key(tensor: torch.Tensor | None) -> Hashable:
    if tensor is None:
        return None
    address = tensor.data_ptr()
    alignment = address & 15 if address else None
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, is_lazy


def plan_for(
    spec: OpSpec[..., Any],
    stage: Stage,
    scope: Scope,
    tensors: Tensors,
    options: Options,
    *,
    may_time: bool = False,
) -> Plan:
    present = [tensor for tensor in tensors if tensor is not None]
    check_one_device(spec.name, present)
    if reason := unaddressable(present) or _in_internal_format(present):
        return Plan(op=spec.name, backward=stage is spec.backward, reason=reason)
    return select(spec, stage, scope, present[0].device, tensors, options, may_time=may_time)


def _in_internal_format(tensors: list[torch.Tensor]) -> str | None:
    name = next(filter(None, internal_formats(tensors)), None)
    return name and f"a tensor is stored as {name}, which strides do not describe"


def no_kernel_error(plan: Plan) -> NoKernelError:
    name = f"the backward of {plan.op}" if plan.backward else plan.op
    details = "".join(f"\n  {refusal}" for refusal in plan.refusals)
    return NoKernelError(f"{name} has no kernel under strict(): {plan.reason}{details}")


@torch.no_grad()
def _settle(
    spec: OpSpec[..., Any], stage: Stage, token: str, tensors: Tensors, options: Options
) -> tuple[Run, bool]:
    """The function that runs such calls, and whether it may be kept."""
    scope = Scope.decode(token)
    plan = plan_for(spec, stage, scope, tensors, options, may_time=True)
    observation = observation_of(scope)
    if plan.launch:
        device = next(tensor.device for tensor in tensors if tensor is not None)
        poisons = plan.simulated or scope.observer
        run = kernel_call(plan, device, observation.allocator or (poisoning_allocator if poisons else None))
    elif scope.strict and not isinstance(plan.reason, Needless) and not observation.falls_back:
        raise no_kernel_error(plan)
    else:
        run = partial(reference_call, stage, options)
    if scope.observer:
        run = recorded(scope, plan, run)
    return run, not plan.provisional


def reference_call(stage: Stage, options: Options, *tensors: Any) -> Any:
    """Autograd lets nobody change a view that was made inside an op, and PyTorch's results may be views."""
    outputs = stage.reference(*tensors, *options)
    return tuple(map(_not_a_view, outputs)) if isinstance(outputs, tuple) else _not_a_view(outputs)


def _not_a_view(output: torch.Tensor | None) -> torch.Tensor | None:
    return (
        output.detach() if output is not None and output._is_view() and not output.requires_grad else output
    )


def check_one_device(op: str, tensors: list[torch.Tensor]) -> None:
    """PyTorch lets a 0-d CPU tensor go with any other."""
    devices = dict.fromkeys(str(tensor.device) for tensor in tensors if tensor.dim() or not tensor.is_cpu)
    if len(devices) > 1:
        raise RuntimeError(f"{op} expects all tensors on the same device, but got {' and '.join(devices)}")


def unaddressable(tensors: list[torch.Tensor]) -> str | None:
    """Why a pointer and strides would not lead a kernel to these tensors' values."""
    for tensor in tensors:
        if tensor.is_nested or tensor.layout != torch.strided:
            return "a tensor is sparse or nested"
        if tensor.device != tensors[0].device:
            return f"the tensors are on both {tensors[0].device} and {tensor.device}"
        if tensor.is_neg() or tensor.is_conj():
            return "a tensor is a lazily negated or conjugated view"
        if tensor.numel() and (tensor.is_meta or not torch._C._has_storage(tensor) or not tensor.data_ptr()):
            return "a tensor has no memory behind it"
    return None
