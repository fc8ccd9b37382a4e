"""Times a layer of experts on a few tokens, without gradients, and prints its table of docs/benchmarks.md.

python benchmarks/expert_decoding.py [--jobs 8]
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import typer

import kernport
from kernport.bench.measurement import Bench
from kernport.bench.peers import is_installed, liger_experts, transformers_experts
from kernport.cli.workload import timed_device
from op_tables import markdown
from turns import Turns, run_all, seconds

_HIDDEN, _WIDTH, _EXPERTS, _TOP_K = 2048, 768, 128, 8
_TOKENS = 1, 2, 4, 8, 16, 64
_LAYERS, _REPLAYS, _ROUNDS = 8, 10, 5
OURS, LIGER = "Kernport", "Liger"


def _compiled(implementation: str) -> Any:
    return torch.compile(transformers_experts(implementation), dynamic=False, fullgraph=True)


PEERS: dict[str, Callable[[], Any]] = {
    OURS: lambda: kernport.ops.moe_experts,
    "grouped_mm": partial(transformers_experts, "grouped_mm"),
    "grouped_mm, compiled": partial(_compiled, "grouped_mm"),
    "batched_mm": partial(transformers_experts, "batched_mm"),
    "batched_mm, compiled": partial(_compiled, "batched_mm"),
    LIGER: liger_experts,
}


class Timing(NamedTuple):
    us: float
    floor_us: float


def _replayed(work: Callable[[], Any]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


@torch.no_grad()
def _time(peer: str, turns: Turns) -> list[Timing]:
    """Each layer has a routing of its own, so few of its weights are still in the cache."""
    torch.manual_seed(0)
    make, timings = partial(torch.randn, device="cuda", dtype=torch.bfloat16), []
    weights = make(_EXPERTS, 2 * _WIDTH, _HIDDEN) / 45, make(_EXPERTS, _HIDDEN, _WIDTH) / 28
    calls = [
        [
            (make(tokens, _HIDDEN), *weights, *make(tokens, _EXPERTS).topk(_TOP_K)[::-1])
            for _ in range(_LAYERS)
        ]
        for tokens in _TOKENS
    ]
    with turns.together():
        function = PEERS[peer]()
        for layers in calls:
            function(*layers[0])
    with turns.alone():
        device, ownership = timed_device()
        bandwidth = Bench(device, ownership.runtime(), []).copy_bytes_per_second
        for layers in calls:
            function = liger_experts() if peer == LIGER else function  # it tunes again, alone
            step: Callable[[], Any] = lambda: [function(*layer) for layer in layers]  # noqa: B023, E731
            step()
            step = step if peer == LIGER else _replayed(step)  # Liger waits for the device
            time = statistics.median(seconds(step, _REPLAYS) for _ in range(_ROUNDS)) / _REPLAYS
            touched = sum(len(index.unique()) for *_, index, _ in layers) * sum(w[0].nbytes for w in weights)
            timings.append(Timing(1e6 * time / _LAYERS, 1e6 * touched / bandwidth / _LAYERS))
    return timings


def main(jobs: int = 6) -> None:
    names = [name for name in PEERS if name != LIGER or is_installed("liger")]
    columns = []
    for result in run_all(_time, names, jobs):
        if isinstance(result, Exception):
            raise result
        columns.append(result)
    lines = [
        [
            str(tokens),
            *(f"{each.us:.0f}" for each in (ours, *others)),
            f"{ours.floor_us / ours.us:.0%}",
            f"{min(each.us for each in others) / ours.us:.2f}x",
        ]
        for tokens, ours, *others in zip(_TOKENS, *columns, strict=True)
    ]
    print(markdown(["tokens", *names, "share of floor", "speed-up"], lines))


if __name__ == "__main__":
    typer.run(main)
