"""Parts for the tests' plugins. `from fakes import *` brings no hook, only what hooks return."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import kernport
from kernport import DeviceProfile, Kernel
from kernport.explanation import explain_on
from kernport.launch.binding import load_nothing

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
# The portable kernels on an MLU's profile, through its pruner.
PORTABLE_ON_MLU = f"""{PORTABLE}
from kernport_mlu import devices, kernport_num_warps, kernport_prune_configs

@hookimpl
def kernport_known_devices():
    return {{"chip": devices.KNOWN_DEVICES["mlu590"]}}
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


def meta(shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(device, shape, dim=-1, dtype=torch.bfloat16, op="log_softmax", **limits):
    """The explanation of a call on a known device. Nothing is allocated, compiled or run."""
    with kernport.simulate(device, **limits):
        return explain_on(torch.device("cpu"), op, meta(shape, dtype), dim, load=load_nothing)


def planned_example(device, op, shape, dtype=torch.bfloat16, **keywords):
    """The same for the op's example around a tensor of this shape."""
    spec = kernport.get_op(op).spec
    named = spec.by_name(spec.example(meta(shape, dtype).requires_grad_(dtype.is_floating_point), -1))
    with kernport.simulate(device):
        return explain_on(torch.device("cpu"), op, named | keywords, load=load_nothing)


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


def on_host_device(source, vendor="mlu", **environment):
    """What the source prints as JSON. `vendor` is the folder with a stand-in for one vendor's package."""
    devices = Path(__file__).parent / "host_devices"
    path = os.pathsep.join(filter(None, [str(devices / vendor), str(devices), os.environ.get("PYTHONPATH")]))
    return json.loads(run_python(source, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="", **environment))
