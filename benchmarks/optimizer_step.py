"""Times a step of `kernport.optim.AdamW` beside PyTorch's, on real models' parameters. It needs a GPU."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import kernport
from turns import Turns, run_all, seconds
from workloads import WORKLOADS

ROUNDS, STEPS = 7, 20
# A workload, its layers, and what the names of the chosen parameters contain.
LISTS = {
    "four-layers": ("dense-1b", 4, ".layers."),
    "dense-1b": ("dense-1b", 16, ""),
    "lora": ("lora", 32, "lora_"),
}
JOBS = [
    ("four-layers", torch.bfloat16),
    ("four-layers", torch.float32),
    ("dense-1b", torch.bfloat16),
    ("lora", torch.float32),
]
Job = tuple[str, torch.dtype, list[torch.Size], bool]


def shapes_of(name: str) -> list[torch.Size]:
    workload, layers, part = LISTS[name]
    model = replace(WORKLOADS[workload], layers=layers).model("meta")
    return [param.shape for label, param in model.named_parameters() if part in label]


def give_gradients(params: list[torch.Tensor]) -> None:
    """In a random order, so that they get other addresses."""
    for param in random.sample(params, len(params)):
        param.grad = torch.randn_like(param)


def contenders(params: list[torch.Tensor], compiles: bool) -> dict[str, Callable[[], Any]]:
    def scheduled(optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
        def step() -> None:
            optimizer.param_groups[0]["lr"] *= 0.9999
            optimizer.step()

        return step

    # A step reads four tensors and writes three.
    source = torch.randn(7 * sum(param.nbytes for param in params) // 8, device="cuda")
    target, fused = torch.empty_like(source), scheduled(torch.optim.AdamW(params, fused=True))
    found = {
        "copy": lambda: target.copy_(source),
        "kernport": scheduled(kernport.optim.AdamW(params)),
        "fused": fused,
        "kernport, clipping": scheduled(kernport.optim.AdamW(params, max_grad_norm=1.0)),
        "clip_grad_norm_, fused": lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), fused()),
    }
    if compiles:  # at a constant rate, since a new number would compile again
        found["compiled"] = torch.compile(torch.optim.AdamW(params, foreach=True).step)
    return found


def host_seconds(step: Callable[[], Any], params: list[torch.Tensor]) -> float:
    """Until the call returns, with new gradients, and with the device idle when it starts."""
    give_gradients(params)
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(job: Job, turns: Turns) -> str:
    name, dtype, shapes, compiles = job
    with turns.together():
        params = [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
        give_gradients(params)
        steps = contenders(params, compiles)
        for step in steps.values():
            seconds(step, 3)
    with turns.alone():
        rounds = [[1e3 * seconds(step, STEPS) / STEPS for step in steps.values()] for _ in range(ROUNDS)]
        hosts = [
            1e3 * statistics.median(host_seconds(step, params) for _ in range(STEPS))
            for step in steps.values()
        ]
    lines = [
        f"{name}, {dtype}: {len(shapes)} tensors, {sum(map(torch.Size.numel, shapes)) / 1e6:.0f} million"
    ]
    for label, times, host in zip(steps, zip(*rounds, strict=True), hosts, strict=True):
        spread = f"{min(times):.3f} to {max(times):.3f}"
        lines.append(f"  {label:24} {statistics.median(times):.3f} ms ({spread}); host {host:.3f}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", nargs="*", default=["four-layers"], choices=LISTS, help="which lists")
    compiled = parser.parse_args().compile
    jobs = [(name, dtype, shapes_of(name), name in compiled) for name, dtype in JOBS]
    for report in run_all(measure, jobs, len(jobs)):
        print(report)


if __name__ == "__main__":
    main()
