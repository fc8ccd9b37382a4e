"""Times varlen_attention beside its peers, and prints its table of docs/benchmarks.md.

python benchmarks/packed_attention.py [--jobs 12]
"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import typer
from torch import Tensor

import kernport
from kernport.bench.measurement import example_arguments, forward_and_backward
from kernport.bench.peers import flex, masked_sdpa
from kernport.cli.workload import timed_device
from kernport.errors import summarize
from op_tables import markdown
from turns import Turns, run_all, seconds

_SPEC = kernport.get_op("varlen_attention").spec
_REPEATS, _ROUNDS = 10, 7
# Set here, because Inductor's autotuner times them on a mask that has no empty block.
_TILES_OF_64: dict[str, Any] = {f"BLOCK_{axis}": 64 for axis in ("M", "N", "M1", "N1", "M2", "N2")}
_TILES_OF_64 |= {"num_warps": 4, "fwd_num_stages": 3, "bwd_num_stages": 2}


def _torch_varlen(query: Tensor, cu_seqlens: Tensor) -> Callable[..., Any]:
    """It takes no grouped heads, so the keys and values are repeated."""
    from torch.nn.attention.varlen import varlen_attn

    longest = int(cu_seqlens.diff().max())

    def attend(q: Tensor, k: Tensor, v: Tensor, cu: Tensor, is_causal: bool) -> Any:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return varlen_attn(q, k, v, cu, cu, longest, longest, window_size=(-1, 0))

    return attend


PEERS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "Kernport": lambda query, cu_seqlens: kernport.ops.varlen_attention,
    "FlexAttention": flex,
    "with TMA": partial(flex, USE_TMA=True),
    "with blocks of 64": partial(flex, block=64, **_TILES_OF_64),
    "varlen_attn": _torch_varlen,
    "SDPA with a mask": masked_sdpa,
}


def _time(job: tuple[int, str], turns: Turns) -> tuple[float, list[float]]:
    """Microseconds of forward and backward: on the device, and in each round of a loop."""
    (row, peer), (device, ownership) = job, timed_device()
    *args, keywords = example_arguments(_SPEC, _SPEC.benchmarks[row], device)
    with turns.together():
        both = forward_and_backward(partial(PEERS[peer](args[0], args[3]), **keywords), tuple(args))
        both()
    with turns.alone():
        on_device = 1e6 * ownership.runtime().device_time(both, 15)
        return on_device, [1e6 * seconds(both, _REPEATS) / _REPEATS for _ in range(_ROUNDS)]


def _cell(timing: tuple[float, list[float]] | Exception) -> str:
    if isinstance(timing, Exception):
        return f"fails: {summarize(timing)}"
    on_device, rounds = timing
    return f"{on_device:.0f} / {statistics.median(rounds):.0f} ({min(rounds):.0f}-{max(rounds):.0f})"


def main(jobs: int = 12) -> None:
    cases = list(product(range(len(_SPEC.benchmarks)), PEERS))
    results: dict[Any, Any] = dict(zip(cases, run_all(_time, cases, jobs), strict=True))
    lines = []
    for row, benchmark in enumerate(_SPEC.benchmarks):
        timings = [results[row, peer] for peer in PEERS]
        if isinstance(timings[0], Exception):
            raise timings[0]
        ran = [(each[0], statistics.median(each[1])) for each in timings if not isinstance(each, Exception)]
        gains = " / ".join(f"{min(others) / ours:.2f}x" for ours, *others in zip(*ran, strict=True))
        lines.append([benchmark.label, *map(_cell, timings), gains])
    print(markdown(["call", *PEERS, "speed-up"], lines))


if __name__ == "__main__":
    typer.run(main)
