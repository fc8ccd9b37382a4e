"""Shows the backends, runs the ops on the best device here, and compares them with PyTorch."""

import subprocess
import sys
from contextlib import nullcontext

import torch

import kernport
from kernport.testing import compare_with_pytorch, observe

# Small enough for the simulator. Each log_softmax call reaches a different schedule.
CALLS = [
    ("log_softmax", (64, 128), -1),
    ("log_softmax", (2, 50257), -1),
    ("log_softmax", (4, 256, 64), 1),
    ("softmax", (8, 1000), -1),
    ("layer_norm", (16, 768), -1),
    ("rms_norm", (64, 128), -1),
    ("add_rms_norm", (4, 4096), -1),
    ("cross_entropy", (2, 5003), -1),
    ("linear_cross_entropy", (2, 64), -1),
    ("kl_div", (4, 100), -1),
    ("jsd", (4, 1000), -1),
    ("linear_jsd", (2, 64), -1),
    ("swiglu", (4, 1024), -1),
    ("geglu", (4, 1024), -1),
    ("rope", (1, 4, 8, 64), -1),
    ("var_mean", (8, 1000), -1),
    ("argmax", (64, 128), 0),
    ("index_add", (16, 64), 0),
    ("masked_select", (16, 64), -1),
]


def compare(backend: str, device: str, simulated: str | None) -> bool:
    where = f"{simulated}, SIMULATED on the CPU, so no speed is measured" if simulated else device
    print(f"\n{backend} on {where}")
    torch.manual_seed(0)
    all_match = True
    for op, shape, dim in CALLS:
        args = kernport.get_op(op).spec.example(torch.randn(shape, dtype=torch.bfloat16, device=device), dim)
        simulation = kernport.simulate(simulated) if simulated else nullcontext()
        with simulation, kernport.strict(), observe() as plans:
            problems = compare_with_pytorch(op, args)
        verdict = "; ".join(problems) or "values and gradients match PyTorch"
        print(f"  {plans[0].kernel:32}{list(shape)!s:16}{verdict}", flush=True)
        all_match &= not problems
    return all_match


def run_command(*arguments: str) -> None:
    print(f"\n$ kernport {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "kernport", *arguments], check=True)


def main() -> int:
    run_command("backends")
    backends = kernport.list_backends()
    if active := next((backend for backend in backends if backend.status == "active"), None):
        all_match = compare(active.name, active.devices[0], None)
        run_command("bench", "--peer", "eager", "--no-host")
    else:
        print("No backend has a device here, so each vendor's kernels run in the simulator.")
        known = [backend for backend in backends if backend.known_devices]
        results = [compare(backend.name, "cpu", backend.known_devices[0]) for backend in known]
        all_match = bool(results) and all(results)
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
