"""Runs one stage on plain tensors. A warm call is one look-up, the allocation and the launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from kernport.backends.formats import internal_formats
from kernport.backends.scope import Scope
from kernport.dispatch.shortcuts import add_shortcut
from kernport.dispatch.warm_path import kernel_call
from kernport.errors import NoKernelError
from kernport.launch.allocation import poisoning_allocator
from kernport.planning import plan_cache, tally
from kernport.planning.foresight import foresee
from kernport.planning.observation import observation_of, recorded
from kernport.planning.plan import Plan
from kernport.planning.plan_cache import Key, Settled
from kernport.planning.selection import select
from kernport.records import Needless, OpSpec, Options, Stage, Tensors
from kernport.symbolic.trace import is_tracing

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
    wrap: Callable[[Settled], Run] | None = None,
) -> Run:
    """The function for such tensors, after `wrap`. It is left under any `shortcut` too, for the next call."""
    key, settled = _look_up(stage, token, tensors, options)
    is_new = settled is None
    if settled is None:
        key, settled = _settle(spec, stage, token, key, tensors, options)
    run = wrap(settled) if wrap else settled.run
    if key and shortcut:
        add_shortcut(shortcut, tensors, run, is_new=is_new)
    return run


def has_kernel(spec: OpSpec[..., Any], token: str, tensors: Tensors, options: Options) -> bool:
    """Whether a kernel would run this forward, in a scope that is not strict."""
    key, settled = _look_up(spec.forward, token, tensors, options)
    if key and settled is None:
        _, settled = _settle(spec, spec.forward, token, key, tensors, options)
    return settled is not None and settled.has_kernel


def _look_up(
    stage: Stage, token: str, tensors: Tensors, options: Options
) -> tuple[Key | None, Settled | None]:
    """The call's key, and what the cache or a template has for it."""
    kind: list[Hashable] = [stage, token]
    numbers: list[Any] = [options]
    try:
        for tensor in tensors:
            if tensor is None:
                kind.append(None)
                numbers.append(None)
                continue
            shape, address = tensor.shape, tensor.data_ptr()
            alignment, is_lazy = address & 15 if address else None, tensor.is_neg() or tensor.is_conj()
            kind.append((len(shape), tensor.dtype, tensor.device, alignment, is_lazy))
            numbers.append((shape, tensor.stride()))
        found = plan_cache.find(key := (tuple(kind), tuple(numbers)))
        if found is None and (formats := internal_formats(tensors)):  # only such a device pays for these
            found = plan_cache.find(key := ((*kind, formats), key[1]))
    except (RuntimeError, TypeError):  # no storage or strides, or an option that cannot be hashed
        return None, None
    return key, found


def _settle(
    spec: OpSpec[..., Any], stage: Stage, token: str, key: Key | None, tensors: Tensors, options: Options
) -> tuple[Key | None, Settled]:
    """Runs selection. It gives the key back if the result was kept."""
    if key and key[0] not in plan_cache.families:  # its later calls mostly share these binaries
        device = next(tensor.device for tensor in tensors if tensor is not None)
        foresee(spec, stage, Scope.decode(token), device, tensors, options)
    settle = partial(_planned, spec, stage, token)
    plan, settled = settle(tensors, options)
    if not key or plan.provisional:
        return None, settled
    plan_cache.keep(key, settled).learn(key[1], tensors, settle, plan, settled)
    return key, settled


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
    if is_tracing():  # the call itself has passed these checks, which read nothing that a template varies
        return select(spec, stage, scope, present[0].device, tensors, options)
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
def _planned(
    spec: OpSpec[..., Any], stage: Stage, token: str, tensors: Tensors, options: Options
) -> tuple[Plan, Settled]:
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
        if observation.run_reference:
            run = partial(observation.run_reference, run)
    if scope.observer:
        run = recorded(scope, plan, run)
    elif tally.is_counting:
        run = tally.counted(plan, run)
    launch = plan.launch
    takes_addresses = bool(launch and not plan.simulated and launch.kernel.schedule.takes_addresses(launch))
    return plan, Settled(run, launch is not None, takes_addresses)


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
