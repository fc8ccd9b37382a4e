"""Times training steps beside the peers. It needs an NVIDIA GPU.

    python benchmarks/training_step.py [--workload lora] [--peer compiled --peer kernport] [--profile]

It exits with 1 if a run fails, if Kernport's loss is not the unpatched model's, or if the peer `bare`, which
stands for a chip with no operator library, runs a kernel of the library.
"""

import gc
import json
import math
import os
import re
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from step_peers import BARE, OURS, PEERS, PLAIN, RIVALS
from turns import Turns, run_all, seconds
from workloads import ARCHITECTURES, WORKLOADS, Workload

WARM_UP_STEPS, TIMED_STEPS = 2, 4
LOSS_TOLERANCE = 2e-3
"""Half of bfloat16's spacing, as a share of the loss."""

_LOSSES = "first_loss", "loss"
_KNOWN = WORKLOADS | ARCHITECTURES

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    workload: Workload
    peer: str
    rounds: int
    profile: bool
    cold: bool


def training_step(workload: Workload, peer: str, device: str, steps: int = 1) -> Callable[..., torch.Tensor]:
    """The function for one step, which gives the loss. Lengths vary for so many `steps`."""
    model, loss_of = PEERS[peer](workload, device)
    if workload.varying and peer in RIVALS:  # cuDNN plans each length anew, which doubles a step
        torch.backends.cuda.enable_cudnn_sdp(False)
    batches = cycle([workload.inputs(device, step) for step in range(steps if workload.varying else 1)])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(*, updates: bool = True) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=workload.autocast):
            loss = loss_of(next(batches))
        loss.backward()
        if updates:
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(run: Run, turns: Turns) -> Row:
    replace(run.workload, layers=1).model("meta")  # imports its code, which needs no turn
    with tempfile.TemporaryDirectory() as caches:
        if run.cold:
            os.environ.update(TRITON_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches)
        with turns.together():
            first_step = None if run.peer == PLAIN else _first_step_seconds(run)
        with turns.alone():
            return _time_steps(run) | {"first_step_s": first_step}


def _first_step_seconds(run: Run) -> float:
    """Two layers compile what all do: under LoRA, the first one's input needs no gradient."""
    step = training_step(replace(run.workload, layers=min(2, run.workload.layers)), run.peer, "cuda")
    return seconds(lambda: step(updates=False))


def _time_steps(run: Run) -> Row:
    step = training_step(run.workload, run.peer, "cuda", WARM_UP_STEPS + TIMED_STEPS * (run.rounds + 1) + 1)
    first_loss, *_ = [step().item() for _ in range(WARM_UP_STEPS)]
    torch.cuda.reset_peak_memory_stats()
    rounds = [1e3 * seconds(step, TIMED_STEPS) / TIMED_STEPS for _ in range(run.rounds)]
    return {
        "workload": run.name,
        "peer": run.peer,
        "ms": statistics.median(rounds),
        "rounds": rounds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "first_loss": first_loss,
        "loss": step().item(),
        "kernel_ms": _kernel_times(step) if run.profile else {},
        "library_kernels": _library_kernels(step) if run.peer == BARE else [],
    }


def _kernel_times(step: Callable[[], object]) -> dict[str, float]:
    """The longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, TIMED_STEPS)
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
    return {
        event.key: event.self_device_time_total / 1e3 / TIMED_STEPS
        for event in events
        if event.self_device_time_total
    }


def _library_kernels(step: Callable[[], object]) -> list[str]:
    """Those of a step that are neither Triton's, nor the device's own copy or assertion."""
    from triton import JITFunction

    names = _kernel_times(step)
    ours = {each.__name__ for each in gc.get_objects() if type(each) is JITFunction}
    return [name for name in names if name not in ours and not re.search("^Memcpy|_assert_async", name)]


def compared(rows: list[Row]) -> list[Row]:
    """Adds each one's speed-up over its workload's fastest rival, and how far its losses are from eager's."""
    for row in rows:
        others = {other["peer"]: other for other in rows if other["workload"] == row["workload"]}
        rivals = [others[peer]["ms"] for peer in RIVALS if peer in others]
        row["speed_up"] = min(rivals) / row["ms"] if rivals else None
        plain = others.get(PLAIN)
        row["loss_gap"] = plain and max(abs(row[key] / plain[key] - 1) for key in _LOSSES)
    return rows


def show(rows: list[Row]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)
    table = Table(
        "workload",
        "peer",
        "ms",
        "spread",
        "peak GiB",
        "first step",
        "against the fastest",
        "loss",
        "gap to eager's",
    )
    for row in rows:
        spread, speed_up, gap = (
            (max(row["rounds"]) - min(row["rounds"])) / row["ms"],
            row["speed_up"],
            row["loss_gap"],
        )
        table.add_row(
            row["workload"], row["peer"], f"{row['ms']:.1f}", f"{spread:.1%}", f"{row['peak_gib']:.1f}",
            f"{first:.1f} s" if (first := row["first_step_s"]) else "",
            f"{speed_up:.2f}x" if speed_up else "", f"{row['first_loss']:.3f} to {row['loss']:.3f}",
            "" if gap is None else f"{gap:.3%}",
        )  # fmt: skip
        for kernel, milliseconds in list(row["kernel_ms"].items())[:30]:
            line = f"{row['workload']} {row['peer']} {milliseconds:7.2f} ms  {kernel}"
            console.print(line, markup=False, no_wrap=True)
    console.print(table)
    if ours := [row["speed_up"] for row in rows if row["peer"] == OURS and row["speed_up"]]:
        console.print(f"Kernport against the fastest, geometric mean: {statistics.geometric_mean(ours):.2f}x")


def _chosen(kind: str, given: list[str] | None, known: list[str], default: list[str]) -> list[str]:
    for name in set(given or ()) - set(known):
        raise typer.BadParameter(f"no {kind} is named {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(given or default))


Override = Annotated[int | None, typer.Option(min=1, help="Instead of the workload's own.")]


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(_KNOWN)}.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(PEERS)}.")] = None,
    batch: Override = None,
    tokens: Override = None,
    hidden: Override = None,
    layers: Override = None,
    vocabulary: Override = None,
    checkpointing: bool = False,
    varying: Annotated[bool, typer.Option(help="Give each step a new length.")] = False,
    cold: Annotated[bool, typer.Option(help="Give each run empty compiler caches.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="How often to time four steps.")] = 3,
    jobs: Annotated[int, typer.Option(min=1, help="Runs that compile at once; each takes some 8 GiB.")] = 8,
    profile: Annotated[bool, typer.Option(help="List each kernel's share of a step.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    installed = [name for name in (*RIVALS, OURS) if "liger" not in name or find_spec("liger_kernel")]
    peers, names = (
        _chosen("peer", peer, [*PEERS], installed),
        _chosen("workload", workload, [*_KNOWN], [*WORKLOADS]),
    )
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch finds none")
    sizes = {"batch": batch, "tokens": tokens, "hidden": hidden, "layers": layers, "vocabulary": vocabulary}
    changes: dict[str, Any] = {key: size for key, size in sizes.items() if size} | {
        "checkpointing": checkpointing,
        "varying": varying,
    }
    runs = [
        Run(
            name=name,
            workload=replace(_KNOWN[name], **changes),
            peer=peer,
            rounds=rounds,
            profile=profile,
            cold=cold,
        )
        for name in names
        for peer in peers
    ]
    # The slow compiles go first, so that they overlap.
    started = sorted(
        runs, key=lambda run: "compiled" not in run.peer and not (run.name == "moe" and "liger" in run.peer)
    )
    outcomes = dict(zip(map(id, started), run_all(measure, started, jobs), strict=True))
    rows, faults = [], []
    for run in runs:
        if isinstance(outcome := outcomes[id(run)], Exception):
            faults.append(
                f"{run.name} with {run.peer} failed:\n{''.join(traceback.format_exception(outcome))}"
            )
        else:
            rows.append(outcome)
    for row in compared(rows):
        gap = row["loss_gap"]
        if row["peer"] in (OURS, BARE) and gap is not None and not gap <= LOSS_TOLERANCE:
            faults.append(f"{row['workload']}: the loss of {row['peer']} is {gap:.2%} from the unpatched one")
        if not all(math.isfinite(row[key]) for key in _LOSSES):
            faults.append(f"{row['workload']}: the loss of {row['peer']} is not finite")
        if row["library_kernels"]:
            faults.append(f"{row['workload']}: {BARE} ran the library's {', '.join(row['library_kernels'])}")
    print(json.dumps({"training": rows})) if as_json else show(rows)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    typer.run(main)
