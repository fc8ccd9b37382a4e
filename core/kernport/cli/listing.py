"""`kernport ops` and `kernport backends`."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer

from kernport.backends.discovery import import_torch_packages
from kernport.cli.common import AsJson, BackendFilter, print_json, print_table
from kernport.errors import PluginWarning
from kernport.records import dtype_name
from kernport.registry import KernelInfo, OpInfo, list_backends, list_ops


def ops_command(
    backend: BackendFilter = None,
    device: Annotated[str | None, typer.Option(help="Only a torch device or a known one.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only kernels that take this dtype.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the ops and each backend's kernels, for absent hardware too."""
    ops = list_ops(backend, device, dtype)
    if as_json:
        print_json([_op_json(op) for op in ops])
    else:
        print_table(["op", "backend", "kernels", "dtypes"], (row for op in ops for row in _op_rows(op)))


def backends_command(as_json: AsJson = False) -> None:
    """List the installed backends, in the order in which they are asked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # the listing gives each reason
        import_torch_packages()
        backends = list_backends()
    if as_json:
        print_json([dataclasses.asdict(backend) for backend in backends])
    elif not backends:
        print("No backend is installed, so every op runs as plain PyTorch. Install your vendor's plugin.")
    else:
        print_table(
            ["backend", "status", "devices", "simulates", "evidence", "reason"],
            (
                [
                    b.name,
                    b.status,
                    ", ".join(b.devices),
                    ", ".join(b.known_devices),
                    b.evidence or "",
                    b.reason,
                ]
                for b in backends
            ),
        )


def _op_json(op: OpInfo) -> dict[str, object]:
    kernels = [
        {"backend": k.backend, "name": k.name, "own": k.own, "dtypes": list(map(dtype_name, k.dtypes))}
        | ({"lacks": list(map(dtype_name, k.lacks))} if k.lacks else {})
        for k in op.kernels
    ]
    return {"name": op.name, "signature": op.signature, "kernels": kernels}


def _op_rows(op: OpInfo) -> Iterator[list[str]]:
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for kernel in op.kernels:
        group = (
            kernel.backend,
            "own" if kernel.own else "portable",
            _dtypes_cell(kernel),
        )
        groups.setdefault(group, {})[kernel.name.removeprefix(f"{op.name}_").removeprefix("backward_")] = None
    if not groups:
        yield [op.signature, "reference", "", ""]
    for line, ((backend, origin, dtypes), names) in enumerate(groups.items()):
        yield ["" if line else op.signature, backend, f"{origin}: {', '.join(names)}", dtypes]


def _dtypes_cell(kernel: KernelInfo) -> str:
    has, lacks = (", ".join(map(dtype_name, dtypes)) for dtypes in (kernel.dtypes, kernel.lacks))
    return f"{has or 'none'}; its devices lack {lacks}" if lacks else has
