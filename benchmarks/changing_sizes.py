"""The host's cost of a call whose count of tokens, or whose learning rate, differs at every step.

    python benchmarks/changing_sizes.py [--steps 1000] [--alone] [--json]

It needs an accelerator, and prints microseconds a call.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import triton

import kernport
from kernport import ops

TOKENS = range(1024, 8193)
HIDDEN, HEADS, HEAD_DIM, INTERMEDIATE, CLASSES = 2048, 16, 128, 8192, 32000
BATCH = 8

Call = partial[Any]


def token_calls(device: torch.device) -> dict[str, Callable[[int], Call]]:
    """By op: from a count of tokens to the call. The tensors are views, so that steps allocate nothing."""
    memory = torch.randn(4, TOKENS[-1] * CLASSES, dtype=torch.bfloat16, device=device)
    labels = torch.randint(CLASSES, (TOKENS[-1],), device=device)

    def make(pool: int, *shape: int) -> torch.Tensor:
        return memory[pool, : torch.Size(shape).numel()].view(shape).requires_grad_()

    def heads(pool: int, n: int) -> torch.Tensor:
        return make(pool, 1, n, HEADS, HEAD_DIM).detach().transpose(1, 2).requires_grad_()

    def table(pool: int, n: int) -> torch.Tensor:
        return make(pool, 1, n, HEAD_DIM).detach()

    scale, head, matrix = make(3, HIDDEN), make(3, CLASSES, HIDDEN), make(3, HIDDEN, HIDDEN)
    return {
        "rms_norm": lambda n: partial(ops.rms_norm, make(0, n, HIDDEN), (HIDDEN,), scale),
        "layer_norm": lambda n: partial(ops.layer_norm, make(0, n, HIDDEN), (HIDDEN,), scale),
        "swiglu": lambda n: partial(ops.swiglu, make(0, n, INTERMEDIATE), make(1, n, INTERMEDIATE)),
        "rope": lambda n: partial(ops.rope, heads(0, n), heads(1, n), table(2, n), table(3, n)),
        "log_softmax": lambda n: partial(ops.log_softmax, make(0, n, CLASSES), -1),
        "cross_entropy": lambda n: partial(ops.cross_entropy, make(0, n, CLASSES), labels[:n]),
        "linear_cross_entropy": lambda n: partial(
            ops.linear_cross_entropy, make(0, n, HIDDEN), head, labels[:n]
        ),
        "index_select": lambda n: partial(ops.index_select, head.detach(), 0, labels[:n]),
        "sum": lambda n: partial(ops.sum, make(0, n, HIDDEN).detach(), -1),
        "mm": lambda n: partial(ops.mm, make(0, n, HIDDEN).detach(), matrix.detach()),
        "scaled_dot_product_attention": lambda n: partial(
            ops.scaled_dot_product_attention, heads(0, n), heads(1, n), heads(2, n), is_causal=True
        ),
    }


def scalar_calls(device: torch.device) -> dict[str, Callable[[float], Call]]:
    """By op and option: from a learning rate, or another such number, to the call."""
    weight, rows, columns = torch.randn(3, HIDDEN, HIDDEN, dtype=torch.bfloat16, device=device)
    index = torch.randperm(HIDDEN, device=device)
    return {
        "addmm, alpha": lambda rate: partial(ops.addmm, weight, rows, columns, alpha=-rate),
        "index_add, alpha": lambda rate: partial(ops.index_add, weight, 0, index, rows, alpha=-rate),
        "cross_entropy, label_smoothing": lambda rate: partial(
            ops.cross_entropy, rows, index, label_smoothing=rate
        ),
    }


def timed(calls: Sequence[Callable[[], Any]], batch: int) -> tuple[list[float], list[Any]]:
    times, results = [], []
    for done, call in enumerate(calls):
        if done % batch == 0:
            torch.accelerator.synchronize()
        start = time.perf_counter()
        results.append(call())
        times.append(1e6 * (time.perf_counter() - start))
    return times, results


def backward_of(call: Call, results: Any) -> Callable[[], None] | None:
    outputs = [y for y in (results if isinstance(results, tuple) else [results]) if y.requires_grad]
    inputs = [x for x in call.args if getattr(x, "requires_grad", False)]

    def backward() -> None:
        torch.autograd.grad(outputs, inputs, outputs)

    return backward if outputs else None


def steps(make: Callable[[Any], Call], values: Sequence[Any], batch: int) -> dict[str, list[float]]:
    """By stage, each step's time. A few forwards run back to back, and then their backwards."""
    times: dict[str, list[float]] = {"forward": [], "backward": []}
    for start in range(0, len(values), BATCH):
        calls = list(map(make, values[start : start + BATCH]))
        forwards, results = timed(calls, batch)
        times["forward"] += forwards
        times["backward"] += timed(list(filter(None, map(backward_of, calls, results))), batch)[0]
    return times


def measure(
    name: str, make: Callable[[Any], Call], values: Sequence[Any], batch: int
) -> Iterator[dict[str, Any]]:
    """Only the first value is left out, so the mean includes every later plan, trace and compile."""
    steps(make, [values[0]] * BATCH, batch)
    compiled: list[object] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["key"])
    changing = steps(make, values[1:], batch)
    # Kernport has forgotten these values by now, but a library such as cuBLAS remembers its own plans.
    again, repeated = steps(make, values[1:], batch), steps(make, [values[0]] * len(values), batch)
    for stage, times in changing.items():
        if times:
            yield {
                "call": f"{name}, {stage}",
                "repeated": statistics.median(repeated[stage]),
                "changing": statistics.median(times),
                "changing, mean": statistics.mean(times),
                "second pass": statistics.median(again[stage]),
                "compiles": len(compiled),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--alone", action="store_true", help="wait for the device before each call")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise SystemExit("This benchmark needs an accelerator.")
    counts = random.Random(0).sample(TOKENS, arguments.steps)
    rates = [3e-4 * (1 - done / arguments.steps) for done in range(arguments.steps)]
    calls = token_calls(device)
    torch.empty(2**33, dtype=torch.uint8, device=device)  # the allocator keeps it, and so never grows later
    work = [(*item, counts) for item in calls.items()]
    # For scale: the linear losses call it, and cuBLAS too has to plan for a new shape.
    work.append(("torch.mm", lambda n: partial(torch.mm, *calls["mm"](n).args), counts))
    # The backward runs on this thread, so that waking autograd's own adds no noise.
    with kernport.strict(), torch.autograd.set_multithreading_enabled(False):
        for name, make, values in [*work, *((*item, rates) for item in scalar_calls(device).items())]:
            for row in measure(name, make, values, 1 if arguments.alone else BATCH):
                cells = [f"{key} {value:.0f}" for key, value in row.items() if key != "call"]
                print(
                    json.dumps(row) if arguments.json else f"{row['call']:42}" + "; ".join(cells), flush=True
                )


if __name__ == "__main__":
    main()
