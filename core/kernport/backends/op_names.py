"""Who has an op's name. A plugin's op that shares one goes by `backend::name`, and nothing else changes."""

from dataclasses import replace
from typing import Any

from kernport.backends.discovery import working_plugins
from kernport.backends.plugin import Plugin
from kernport.records import Kernel, OpSpec

taken_by_core: set[str] = set()
"""The `registered_names` of the core's ops that are defined so far."""


def registered_names(spec: OpSpec[..., Any]) -> set[str]:
    """Under `torch.ops.kernport`."""
    return {spec.name, f"{spec.name}_backward"} if spec.backward else {spec.name}


def name_of(plugin: Plugin, spec: OpSpec[..., Any]) -> str:
    """What one of the plugin's own ops goes by."""
    others = [spec for other in working_plugins() if other is not plugin for spec in other.specs]
    is_shared = registered_names(spec) & taken_by_core.union(*map(registered_names, others))
    return f"{plugin.name}::{spec.name}" if is_shared else spec.name


def op_meant_by(plugin: Plugin, name: str) -> str:
    """By a bare name, a plugin means its own op if it has one."""
    backend, _, bare = name.rpartition("::")
    author = (
        next((other for other in working_plugins() if other.name == backend), None) if backend else plugin
    )
    specs = [spec for spec in author.specs if spec.name == bare] if author else []
    return name_of(author, specs[0]) if author and specs else name


def with_meant_op(plugin: Plugin, kernel: Kernel) -> Kernel:
    """For a kernel that the plugin offers. Those of `portable_kernels()` already name their op."""
    if "::" not in kernel.op and not plugin.specs:
        return kernel
    if kernel.portable and not any(kernel in spec.kernels for spec in plugin.specs):
        return kernel
    op = op_meant_by(plugin, kernel.op)
    return kernel if op == kernel.op else replace(kernel, op=op)
