"""Parts for the tests' plugins. `from fakes import *` brings no hook, only what hooks return."""

import os
import subprocess
import sys
import textwrap

from kernport import DeviceProfile, Kernel

__all__ = ["chip", "faulty_kernel"]


KNOWS_A_CHIP = """
@hookimpl
def kernport_known_devices():
    return {"chip": chip()}
"""
PORTABLE = """
@hookimpl
def kernport_kernels(profile):
    return portable_kernels()
"""
VENDOR = KNOWS_A_CHIP + PORTABLE
MATCHES_THE_CPU = """
@hookimpl
def kernport_match_device(device):
    return chip(device_type="cpu") if device.type == "cpu" else None
"""


def chip(**limits):
    profile = {
        "name": "chip",
        "device_type": "acme",
        "cores": 4,
        "warp_size": 64,
        "max_threads": 1024,
        "on_chip_bytes": 65536,
    }
    return DeviceProfile(**profile | limits)


def faulty_kernel(fault, name="own", **fields):
    """A softmax forward for contiguous rows; `Sound` is the one without a fault."""
    return Kernel(name=name, op="softmax", code=f"faulty_kernels:{fault}", **fields)


def hook(signature, answer):
    return f"\n@hookimpl\ndef kernport_{signature}:\n    return {answer}\n"


def kernels(answer):
    return hook("kernels(profile)", answer)


def adds_an_op(name, kernel="own"):
    """Another softmax, with no backward."""
    record = f"replace(faulty_kernel('Sound', {kernel!r}), op={name!r})"
    spec = f"replace(built_in['softmax'].spec, name={name!r}, backward=None, aten=(), kernels=[{record}])"
    imports = "from dataclasses import replace\nfrom kernport.specs.catalog import built_in"
    return imports + hook("ops()", f"[{spec}]")


def run_python(source, timeout=300, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def only(fault):
    """The source of a hook that offers this one faulty kernel."""
    return kernels(f"[faulty_kernel({fault!r}, backward={'Gradient' in fault})]")
