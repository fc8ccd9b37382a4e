"""What there is: ops, their kernels, and backends. It needs no accelerator and imports no Triton."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernport.backends import discovery
from kernport.backends.ownership import Ownership, find_ownership, users_kernels
from kernport.backends.plugin import Plugin
from kernport.backends.scope import Scope, current_scope, prefer
from kernport.errors import UnknownNameError, unknown_name
from kernport.records import Kernel, OpSpec, dtype_name
from kernport.specs.catalog import family_of, find_operator, operators


@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    backend: str
    name: str
    own: bool
    """Written for this backend, rather than portable."""
    dtypes: tuple[torch.dtype, ...]
    backward: bool
    lacks: tuple[torch.dtype, ...] = ()
    """The further dtypes that it would take, if one of the backend's devices had them."""


@dataclass(frozen=True, kw_only=True)
class OpInfo:
    name: str
    signature: str
    kernels: tuple[KernelInfo, ...]
    spec: OpSpec[..., Any]
    family: str = ""
    """Its package under `kernport.specs`, or the backend that adds it."""
    aten: tuple[str, ...] = ()
    """The ATen overloads that it serves. Their in-place and `out=` forms need not be listed."""


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    name: str
    status: Literal["active", "no-device", "broken"]
    reason: str
    """Why it is not active; empty if it is."""
    devices: tuple[str, ...]
    """The devices of this machine that it serves."""
    known_devices: tuple[str, ...]
    """The names that `simulate` takes for it."""
    evidence: str | None


def list_ops(
    backend: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    family: str | None = None,
) -> list[OpInfo]:
    """Every op, with its kernels for absent hardware too. Filters keep the ops with a matching kernel.

    `family` is one such as "pointwise". `device` is a torch device or a known device's name, such as "h100".
    """
    if backend not in (None, discovery.REFERENCE):
        discovery.find_plugin(str(backend))
    wanted = None if dtype is None else find_dtype(dtype)
    specs = [operator.spec for operator in operators().values()]
    if family not in (None, *(families := set(map(family_of, specs)))):
        raise unknown_name("family", family, families)
    kernels: dict[str, list[KernelInfo]] = {}
    for op, kernel in _kernels(_ownerships() if device is None else _ownerships_of(device)):
        if backend in (None, kernel.backend) and wanted in (None, *kernel.dtypes):
            kernels.setdefault(op, []).append(kernel)
    specs = [spec for spec in specs if family in (None, family_of(spec))]
    infos = [_op_info(spec, tuple(kernels.get(spec.name, ()))) for spec in specs]
    filtered = backend != discovery.REFERENCE and (backend, device, dtype) != (None, None, None)
    return [info for info in infos if info.kernels or not filtered]


def get_op(name: str) -> OpInfo:
    """By its own name, or by that of an ATen op that it serves, such as "aten::_softmax" or "add_.Tensor"."""
    name = resolve_op_name(name)
    return next(info for info in list_ops() if info.name == name)


def resolve_op_name(name: str) -> str:
    """An op's own name comes before ATen's."""
    try:
        return find_operator(name).spec.name
    except UnknownNameError:
        from kernport.integrations.bare.names import op_serving  # imports PyTorch's decompositions

        if found := op_serving(name):
            return found
        raise


def list_backends() -> list[BackendInfo]:
    """Every installed backend, in the order in which they are asked."""
    list_ops()  # asks the hooks that could show a plugin to be broken
    owned = {device: find_ownership(device, Scope()) for device in discovery.present_devices()}
    known = known_ownerships()
    return [
        _backend_info(
            plugin,
            tuple(str(device) for device, ownership in owned.items() if _serves(plugin, ownership)),
            tuple(name for name, ownership in known.items() if _serves(plugin, ownership)),
        )
        for plugin in discovery.plugins()
    ]


def portable_kernels(*ops: str) -> list[Kernel]:
    """The portable kernels of these ops, or of all, for a plugin's `kernport_kernels` to return."""
    chosen = map(find_operator, ops) if ops else operators().values()
    added_anyway = {kernel.op for kernel in users_kernels}
    return [k for operator in chosen for k in operator.spec.kernels if k.op not in added_anyway]


def use_backend(name: str, ops: Iterable[str] | str | None = None) -> AbstractContextManager[None]:
    """Ask one backend first, or use "reference", for all ops or the named ones."""
    if ops is not None:
        ops = [find_operator(op).spec.name for op in ([ops] if isinstance(ops, str) else ops)]
    return prefer(name, ops)


def find_dtype(dtype: torch.dtype | str) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    named = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    name = str(dtype).removeprefix("torch.")
    if name not in named:
        raise unknown_name("dtype", dtype, set(map(dtype_name, named.values())))
    return named[name]


def known_ownerships() -> dict[str, Ownership]:
    return {
        name: Ownership.of(owner, profile, simulated=True)
        for name, (owner, profile) in discovery.known_devices().items()
    }


def _ownerships() -> list[Ownership]:
    """Each plugin with each device that it knows or matches, whether or not it would be the first to."""
    owners = [plugin for plugin in discovery.working_plugins() if not plugin.backend.extends]
    present = discovery.present_devices()
    return [
        Ownership.of(owner, profile, simulated=True)  # so that nothing asks an absent device
        for owner in owners
        for profile in (
            *owner.known_devices().values(),
            *(owner.ask("kernport_match_device", device=device) for device in present),
        )
        if profile
    ]


def _ownerships_of(device: torch.device | str) -> list[Ownership]:
    known = known_ownerships()
    if isinstance(device, str) and device in known:
        return [known[device]]
    try:
        device = torch.device(device)
    except RuntimeError:
        names = [*known, *(present.type for present in discovery.present_devices())]
        raise unknown_name("device", device, set(names)) from None
    matching = [
        present
        for present in discovery.present_devices()
        if present.type == device.type and device.index in (None, present.index)
    ]
    if not matching:  # absent hardware
        return [ownership for ownership in known.values() if ownership.profile.device_type == device.type]
    ownership = find_ownership(matching[0], current_scope())
    return [ownership] if ownership else []


def _kernels(ownerships: Iterable[Ownership]) -> Iterator[tuple[str, KernelInfo]]:
    """Each backend's kernels once, with the dtypes that any of the devices has."""
    found: dict[tuple[Plugin, str, str], tuple[Kernel, set[torch.dtype]]] = {}
    for ownership in ownerships:
        for plugin, kernel in ownership.kernels():
            _, available = found.setdefault((plugin, kernel.op, kernel.name), (kernel, set()))
            available.update(ownership.profile.dtypes)
    for (plugin, _, name), (kernel, available) in found.items():
        dtypes = tuple(dtype for dtype in kernel.dtypes if dtype in available or not dtype.is_floating_point)
        if not plugin.fault:
            lacks = tuple(dtype for dtype in kernel.dtypes if dtype not in dtypes)
            facts: dict[str, Any] = {"own": not kernel.portable, "backward": kernel.backward}
            yield kernel.op, KernelInfo(backend=plugin.name, name=name, dtypes=dtypes, lacks=lacks, **facts)


def _op_info(spec: OpSpec[..., Any], kernels: tuple[KernelInfo, ...]) -> OpInfo:
    parameters = inspect.signature(spec.reference).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    aten = dict.fromkeys([*(each.name for each in spec.aten), *(each.name for each in spec.lowerings)])
    return OpInfo(
        name=spec.name,
        signature=f"{spec.name}{plain}",
        family=family_of(spec),
        aten=tuple(f"aten::{name}" for name in aten),
        kernels=kernels,
        spec=spec,
    )


def _serves(plugin: Plugin, ownership: Ownership | None) -> bool:
    return ownership is not None and plugin in ownership.plugins and not plugin.fault


def _backend_info(plugin: Plugin, devices: tuple[str, ...], known_devices: tuple[str, ...]) -> BackendInfo:
    base, package = plugin.backend.extends, plugin.backend.torch_package
    status: Literal["active", "no-device", "broken"] = "no-device"
    if plugin.fault:
        status, reason = "broken", plugin.fault
    elif devices:
        status, reason = "active", ""
    elif base and base not in [other.name for other in discovery.working_plugins()]:
        reason = f"it extends {base}, which is not installed or is broken"
    elif package and package not in sys.modules:
        reason = f"{package} is not installed, or not imported"
    elif plugin.specs and not known_devices:
        reason = "it adds ops, which run on the other backends"
    else:
        reason = "it owns no device of this machine"
    return BackendInfo(
        name=plugin.name,
        status=status,
        reason=reason,
        devices=devices,
        known_devices=known_devices,
        evidence=plugin.backend.evidence,
    )
