"""Who serves each ATen overload on a device that has no operator library."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch._ops import OpOverload

from kernport.dispatch.operator import Operator
from kernport.integrations.bare.basics import BASICS, DEVICE_OPS
from kernport.integrations.bare.decompositions import find_decomposition
from kernport.integrations.bare.forms import Call, derived
from kernport.integrations.bare.overloads import (
    find_overload,
    functional_form,
    has_composite_kernel,
    is_composite,
    is_structured,
    mutating_forms,
    name_of,
    out_names,
)
from kernport.records import AtenOp
from kernport.specs.catalog import built_in, operators


class KernelRoute(NamedTuple):
    op: str
    """Kernport's."""
    call: Call
    """From ATen's arguments to its results, or `NotImplemented`."""


class Routes(NamedTuple):
    leaves: dict[OpOverload, tuple[KernelRoute, ...]]
    """In the order in which they are tried."""
    composites: dict[OpOverload, tuple[Operator[..., Any], AtenOp]]
    """The overrides above autograd, which bring their own backward."""


class Route(NamedTuple):
    kind: Literal["kernel", "device", "decomposition", "missing"]
    """"device" is allocation, a view or a copy. "decomposition" includes PyTorch's composite kernels."""
    op: str | None = None
    """For a kernel, Kernport's op."""


def kernel_routes(ops: Iterable[Operator[..., Any]]) -> Routes:
    """Lowerings come before overrides, and a form that an op lists before one that is derived.

    A program or a plugin that lowers an op which the core lowers too means its own to run.
    """
    listed: list[tuple[OpOverload, KernelRoute]] = []
    overrides: list[tuple[OpOverload, KernelRoute]] = []
    composites: dict[OpOverload, tuple[Operator[..., Any], AtenOp]] = {}
    for operator in sorted(ops, key=lambda operator: "::" in operator.spec.name):
        lowerings, leaves, above_autograd = _routes_of(operator)
        listed = listed + lowerings if operator.spec.name in built_in else lowerings + listed
        overrides += leaves
        composites = above_autograd | composites
    listed += overrides
    listed += [(form, _form_of(form, op, route)) for op, route in listed for form in _leaf_forms(op)]
    routes: dict[OpOverload, tuple[KernelRoute, ...]] = {}
    for op, route in listed:
        if op not in composites:
            routes[op] = (*routes.get(op, ()), route)
    return Routes(routes, composites)


@cache
def _routes_of(operator: Operator[..., Any]) -> tuple[Any, Any, Any]:
    """Cached, as is `_form_of`, so that equal routes compare equal and stay registered."""
    spec = operator.spec
    lowerings = [
        (op, KernelRoute(spec.name, each.call)) for each in spec.lowerings if (op := find_overload(each.name))
    ]
    overrides = [(op, aten) for aten in spec.aten if (op := find_overload(aten.name))]
    leaves = [
        (op, KernelRoute(spec.name, _lowered(operator, aten)))
        for op, aten in overrides
        if not is_composite(op)
    ]
    return lowerings, leaves, {op: (operator, aten) for op, aten in overrides if is_composite(op)}


def _lowered(operator: Operator[..., Any], aten: AtenOp) -> Call:
    function, arguments = operator.function, aten.arguments

    def call(*args: Any, **kwargs: Any) -> Any:
        named = arguments(*args, **kwargs)
        return NotImplemented if named is None else function(**named)

    return call


@cache
def _leaf_forms(op: OpOverload) -> list[OpOverload]:
    return [form for form in mutating_forms(op) if not is_composite(form)]


@cache
def _form_of(form: OpOverload, op: OpOverload, route: KernelRoute) -> KernelRoute:
    return KernelRoute(route.op, derived(form, op, route.call))


@cache
def _routes_with(ops: tuple[Operator[..., Any], ...]) -> Routes:
    return kernel_routes(ops)


def route_of(op: OpOverload | str, with_kernels: Collection[str] | None = None) -> Route:
    """It needs no device. `with_kernels` names the ops that a backend has kernels for, by default all.

    It judges the overload, not a call: a kernel may refuse a dtype, or a decomposition need a missing op.
    """
    found = find_overload(op) if isinstance(op, str) else op
    if found is None:
        return Route("missing")
    ops = tuple(each for name, each in operators().items() if with_kernels is None or name in with_kernels)
    return _route(found, _routes_with(ops))


def _route(op: OpOverload, routes: Routes) -> Route:
    if name_of(op) in DEVICE_OPS:
        return Route("device")
    if op in routes.composites:
        return Route("kernel", routes.composites[op][0].spec.name)
    if op in routes.leaves:
        return Route("kernel", routes.leaves[op][0].op)
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return Route("device")
    functional = functional_form(op) or op
    outs = [form for form in mutating_forms(functional) if out_names(form)]
    if is_structured(op) and outs and not has_composite_kernel(outs[0]):
        return _route(outs[0], routes)
    if name_of(op) in BASICS or has_composite_kernel(op):
        return Route("decomposition")
    # A reference that has a prim of its own name only calls the op again.
    is_circular = hasattr(torch.ops.prims, functional.overloadpacket.__name__.removeprefix("special_"))
    return Route("decomposition" if find_decomposition(op) and not is_circular else "missing")
