"""The keys of each command's JSON. A later release may add keys, and has to keep these."""

import json

import pytest
import torch

import timed_chip
from fakes import KNOWS_A_CHIP, PORTABLE, kernels
from kernport.bench import measurement
from kernport.planning import selection

PLAN = (
    "backend kernel device simulated grids reason skipped "
    "config config.meta config.num_warps config.num_stages config.options"
)
TIMING = "forward_us", "both_us", "peak_bytes", "no_grad_us"
ROW = ["op", "shape", "dtype", "dim", "variant", "timings", "timings.kernport", "floor", "failures"] + [
    f"timings.kernport.{key}" for key in TIMING
]


def under(prefix, keys):
    return [prefix, *(f"{prefix}.{key}" for key in (keys.split() if isinstance(keys, str) else keys))]


KEYS = {
    "ops": ["name", "signature", "family", "aten", *under("kernels", "backend name own dtypes lacks")],
    "backends": ["name", "status", "reason", "devices", "known_devices", "evidence"],
    "explain softmax --shape 8,40000 --simulate h100": [
        "op",
        *PLAN.split(),
        *under("skipped", "backend kernel reason"),
        *under("backward", [*PLAN.split(), *under("skipped", "backend kernel reason")]),
    ],
    "check --backend faulty --op softmax --dtype float32 --case 'column slice' --simulate chip": [
        *["ok", "faults", "unclaimed", "without_dtype", "unreached", "unknown_in_table"],
        *under("targets", "target passed failed skipped ops kernels"),
        *under("targets.problems", "op case status repeat problem"),
    ],
    "check --compile --simulate a100 --op swiglu --dtype float16": [
        *["ok", "faults", "unreached", "no_compiler"],
        *under("targets", "target passed failed"),
        *under(
            "targets.binaries",
            "kernel config cases benchmark problems threads shared_bytes registers spilled_bytes",
        ),
    ],
    "new-backend fresh": ["folder", "files"],
    "tune --op softmax --shape 4,64": [
        "device",
        "cache",
        *under("rows", "op shape dtype dim kernel config status candidates rule_us winner_us"),
    ],
    "bench --op softmax --shape 4,64 --peer eager": [
        *["device", "versions", "copy_bytes_per_second", "mean_speedup"],
        *under("rows", [*ROW, "speedup", "forward_speedup", "floor_share", *under("floor", TIMING)]),
        *under("host", ROW),
    ],
}
NAMED_FREELY = ("meta", "options", "versions", "variant", "failures")


def key_paths(value):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item)}
    if not isinstance(value, dict):
        return set()
    fixed = {key: None if key in NAMED_FREELY else item for key, item in value.items() if key != "eager"}
    return {*fixed, *(f"{key}.{path}" for key, item in fixed.items() for path in key_paths(item))}


@pytest.mark.parametrize("command", KEYS, ids=lambda command: " ".join(command.split()[:2]))
def test_command_gives_exactly_its_pinned_keys(command, run, install, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "faulty" in command:
        install("faulty", KNOWS_A_CHIP + kernels("[faulty_kernel('IgnoresTheStride')]"))
    if command.startswith(("tune", "bench")) and not torch.cuda.is_available():
        install("acme", "from timed_chip import kernport_match_device, kernport_runtime" + PORTABLE)
        monkeypatch.setattr(selection, "load_on_device", timed_chip.load)
        monkeypatch.setattr(timed_chip.clock, "last", {})
        for name, value in {"_COPY_BYTES": 2**10, "_REPEATS": 1, "_HOST_CALLS": 1}.items():
            monkeypatch.setattr(measurement, name, value)
    assert key_paths(json.loads(run(f"{command} --json")[1])) == set(KEYS[command])
