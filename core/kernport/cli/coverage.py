"""`kernport coverage`."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from kernport.backends.discovery import REFERENCE, find_known_device, find_plugin
from kernport.cli.common import AsJson, CommandError, Simulated, print_json, print_table
from kernport.coverage.calls import Need
from kernport.registry import list_backends

_SERVERS = {
    "missing": "missing",
    "own": "own kernel",
    "portable": "portable kernel",
    "decomposition": "decomposition",
    "device": "allocation, view or copy",
}
# The script must find no accelerator, and the bare device needs torch's one PrivateUse1 slot.
_ONLY_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_STDERR = 2


def coverage_command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python script that runs on the CPU.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="The script's arguments.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Default: this machine's, or else the first.")] = None,
    simulated: Simulated = None,
    as_json: AsJson = False,
) -> None:
    """List the ATen ops that a script needs, and who serves each on a device with no operator library."""
    if not script.is_file():
        raise CommandError(f"there is no script at {script}")
    if find_spec("triton") is None or not hasattr(torch._C, "_acc"):
        raise CommandError("coverage needs torch 2.10 or newer, and a Triton such as the extra `simulate`")
    backend, device = _choose_device(backend, simulated)
    with tempfile.TemporaryDirectory() as folder:
        calls, output = Path(folder, "calls"), Path(folder, "needs")
        status = _run("recording", calls, script, *(arguments or ()))
        if not calls.exists():
            raise CommandError(f"{script} ended abruptly, with status {status}, so no calls were saved")
        if _run("replay", calls, output, backend, device):
            raise CommandError(f"the calls could not be tried on a bare {device}; the error is above")
        needs: list[Need] = pickle.loads(output.read_bytes())
    needs.sort(key=lambda need: ([*_SERVERS].index(need.served_by), -need.count, need.op))
    missing = sorted({need.missing for need in needs if need.missing})
    if as_json:
        about = {"backend": backend, "device": device, "script_status": status}
        print_json({"ok": not (missing or status), **about, "missing": missing, "ops": [*map(_json, needs)]})
    else:
        _print_report(needs, f"{script.name} on a bare {device}, backend {backend}")
    if status:
        print(f"kernport: {script} ended with status {status}, so it may need further ops", file=sys.stderr)
    raise typer.Exit(3 if status else 1 if missing else 0)


def _choose_device(backend: str | None, device: str | None) -> tuple[str, str]:
    if backend == REFERENCE:
        raise CommandError("the reference is plain PyTorch, which needs an operator library")
    if backend:
        find_plugin(backend)
    if device:
        owner, _ = find_known_device(device)
        backend = backend or owner.name
    for info in sorted(list_backends(), key=lambda info: not info.devices):
        if backend in (None, info.name) and (known := [x for x in info.known_devices if device in (None, x)]):
            return info.name, known[0]
    whose = f"the backend {backend!r} does not know" if backend else "no backend knows"
    raise CommandError(f"{whose} {f'the device {device!r}' if device else 'a device by name'}")


def _run(module: str, *arguments: str | Path) -> int:
    """Its output goes to stderr, which leaves stdout to the report."""
    command = [sys.executable, "-m", f"kernport.coverage.{module}", *arguments]
    with subprocess.Popen(command, stdout=_STDERR, env=os.environ | _ONLY_THE_CPU) as process:
        with suppress(KeyboardInterrupt):  # Ctrl-C ends a long script, and its calls so far are reported
            process.wait()
        return process.wait()


def _json(need: Need) -> dict[str, object]:
    return dataclasses.asdict(need) | {"dtypes": sorted(need.dtypes), "ops": sorted(need.ops)}


def _print_report(needs: Sequence[Need], title: str) -> None:
    rows = [
        [_name(need), str(need.count), _SERVERS[need.served_by], _detail(need)]
        for need in needs
        if need.served_by != "device"
    ]
    print_table(["ATen op", "calls", "served by", "through, or cause"], rows, title, width=80)
    for server, label in _SERVERS.items():
        chosen = [need for need in needs if need.served_by == server]
        print(f"{label:>25}: {len(chosen):3} ops, {sum(need.count for need in chosen):6} calls")


def _name(need: Need) -> str:
    return need.op.removeprefix("aten::") + (" (backward)" if need.backward else "")


def _detail(need: Need) -> str:
    if not need.missing:
        return ", ".join(sorted(need.ops)) + (" (not followed to its end)" if need.reason else "")
    cause = "" if need.missing == need.op else f"needs {need.missing.removeprefix('aten::')}"
    return "; ".join(filter(None, [cause, ", ".join(sorted(need.dtypes)), need.location]))
