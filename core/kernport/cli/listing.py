"""`kernport ops` and `kernport backends`."""

import dataclasses
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
import typer

from kernport.backends.discovery import import_torch_packages
from kernport.cli.common import AsJson, BackendFilter, print_json, print_table
from kernport.errors import PluginWarning
from kernport.records import FLOAT_DTYPES, dtype_name
from kernport.registry import KernelInfo, OpInfo, list_backends, list_ops, resolve_op_name

_WIDTH = 80
_DTYPE_SETS = {
    "floats": FLOAT_DTYPES,
    "ints": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


def ops_command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="Only these ops, by their names or ATen's.")
    ] = None,
    backend: BackendFilter = None,
    device: Annotated[str | None, typer.Option(help="Only a torch device or a known one.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Only kernels that take this dtype.")] = None,
    family: Annotated[str | None, typer.Option(help="Only this family, such as pointwise.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the ops by family, or the kernels of some, for absent hardware too."""
    chosen = set(map(resolve_op_name, names or ()))
    ops = [op for op in list_ops(backend, device, dtype, family) if op.name in chosen or not chosen]
    if as_json:
        print_json([_op_json(op) for op in ops])
    elif not ops:
        print("No op has such a kernel.")
    elif names:
        for op in ops:
            _print_kernels([op.signature, f"serves {', '.join(op.aten) or 'no ATen op'}"], _backend_rows(op))
    elif family:
        for rows in dict.fromkeys(map(_backend_rows, ops)):
            _print_kernels([", ".join(op.name for op in ops if _backend_rows(op) == rows)], rows)
    else:
        print_table(["family", "ops", "own kernels"], _family_rows(ops), width=_WIDTH)
        print(f"{len(ops)} ops. `kernport ops OP` and `kernport ops --family F` list kernels.")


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
    return {
        "name": op.name,
        "signature": op.signature,
        "family": op.family,
        "aten": op.aten,
        "kernels": kernels,
    }


def _family_rows(ops: Sequence[OpInfo]) -> Iterator[list[str]]:
    for family in sorted({op.family for op in ops}):
        members = [op for op in ops if op.family == family]
        owners = sorted({kernel.backend for op in members for kernel in op.kernels if kernel.own})
        yield [family, ", ".join(op.name for op in members), ", ".join(owners)]


def _print_kernels(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for heading in headings:
        print(textwrap.fill(heading, _WIDTH, subsequent_indent="  "))
    print_table(["backend", "kernels", "dtypes"], rows, width=_WIDTH)


def _backend_rows(op: OpInfo) -> tuple[tuple[str, ...], ...]:
    """Backends with the same kernels share a row."""
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for kernel in op.kernels:
        group = kernel.backend, "own" if kernel.own else "portable", _dtypes_cell(kernel)
        groups.setdefault(group, {})[kernel.name.removeprefix(f"{op.name}_").removeprefix("backward_")] = None
    backends: dict[tuple[str, str], list[str]] = {}
    for (backend, origin, dtypes), names in groups.items():
        backends.setdefault((f"{origin}: {', '.join(names)}", dtypes), []).append(backend)
    return tuple((", ".join(names), *cells) for cells, names in backends.items()) or (("reference", "", ""),)


def _dtypes_cell(kernel: KernelInfo) -> str:
    has, lacks = _dtype_names(kernel.dtypes), _dtype_names(kernel.lacks)
    return f"{has or 'none'}; its devices lack {lacks}" if lacks else has


def _dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    whole = {dtype: name for name, each in _DTYPE_SETS.items() if {*each} <= {*dtypes} for dtype in each}
    return ", ".join(dict.fromkeys(whole.get(dtype) or dtype_name(dtype) for dtype in dtypes))
