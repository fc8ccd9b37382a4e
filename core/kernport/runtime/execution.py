"""Runs one stage on plain tensors. A warm call is one look-up, the allocation and the launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from kernport.errors import NoKernelError
from kernport.records import OpSpec, Options, Stage, Tensors
from kernport.runtime import plan_cache
from kernport.runtime.observation import recorded
from kernport.runtime.plan import Plan, kernel_call
from kernport.runtime.scope import Scope
from kernport.runtime.selection import EMPTY, select

_find_plan = plan_cache.plans.get


def execute(spec: OpSpec[..., Any], stage: Stage, token: str, tensors: Tensors, options: Options) -> Any:
    key: tuple[Any, ...] = (stage, token, options)
    try:
        for tensor in tensors:
            if tensor is None:
                key += (None,)
            else:
                address = tensor.data_ptr()
                alignment = address & 15 if address else None
                key += (
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                    tensor.device,
                    alignment,
                    tensor.is_neg(),
                )
    except RuntimeError:  # no strides or no storage
        return _settle(spec, stage, token, tensors, options, None)(*tensors)
    run = _find_plan(key)
    if run is None:
        run = _settle(spec, stage, token, tensors, options, key)
    return run(*tensors)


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
    _check_one_device(spec.name, present)
    if reason := _unaddressable(present):
        return Plan(op=spec.name, backward=stage is spec.backward, reason=reason)
    return select(spec, stage, scope, present[0].device, tensors, options, may_time=may_time)


def no_kernel_error(plan: Plan) -> NoKernelError:
    name = f"the backward of {plan.op}" if plan.backward else plan.op
    details = "".join(f"\n  {refusal}" for refusal in plan.refusals)
    return NoKernelError(f"{name} has no kernel under strict(): {plan.reason}{details}")


def _settle(
    spec: OpSpec[..., Any], stage: Stage, token: str, tensors: Tensors, options: Options, key: Hashable
) -> Callable[..., Any]:
    scope = Scope.decode(token)
    plan = plan_for(spec, stage, scope, tensors, options, may_time=True)
    if plan.launch:
        device = next(tensor.device for tensor in tensors if tensor is not None)
        run = kernel_call(plan, device, poison=plan.simulated or bool(scope.observer))
    elif scope.strict and plan.reason != EMPTY:
        raise no_kernel_error(plan)
    else:
        run = partial(_reference_call, stage, options)
    if scope.observer:
        run = recorded(scope.observer, plan, run)
    if key and not plan.provisional:
        plan_cache.keep(key, run)
    return run


def _reference_call(stage: Stage, options: Options, *tensors: Any) -> Any:
    return stage.reference(*tensors, *options)


def _check_one_device(op: str, tensors: list[torch.Tensor]) -> None:
    """PyTorch lets a 0-d CPU tensor go with any other."""
    devices = dict.fromkeys(str(tensor.device) for tensor in tensors if tensor.dim() or not tensor.is_cpu)
    if len(devices) > 1:
        raise RuntimeError(f"{op} expects all tensors on the same device, but got {' and '.join(devices)}")


def _unaddressable(tensors: list[torch.Tensor]) -> str | None:
    """Why a pointer and strides would not lead a kernel to these tensors' values."""
    for tensor in tensors:
        if tensor.is_nested or tensor.layout != torch.strided:
            return "a tensor is sparse or nested"
        if tensor.device != tensors[0].device:
            return f"the tensors are on both {tensors[0].device} and {tensor.device}"
        if tensor.is_neg():
            return "a tensor is a lazily negated view"
        if tensor.numel() and (tensor.is_meta or not torch._C._has_storage(tensor) or not tensor.data_ptr()):
            return "a tensor has no memory behind it"
    return None
