"""Times a Llama's training step beside the peers. It needs an NVIDIA GPU.

    python benchmarks/training_step.py [--peer liger --peer kernport] [--tokens 4096] [--profile]

Each peer runs in a process of its own, because Liger changes transformers for the whole process.
"""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import transformers
import typer
from rich.console import Console
from rich.table import Table

import kernport

WARM_UP_STEPS, TIMED_STEPS = 3, 8
PEERS = ("eager", "enable", "compile", "liger", "kernport", "kernport+compile")


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int
    tokens: int
    hidden: int
    layers: int
    vocabulary: int
    checkpointing: bool

    def model(self) -> Any:
        config = transformers.LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=4 * self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.tokens,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        return model


def seconds(work: Callable[[], object], times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def prepared(peer: str, workload: Workload) -> Any:
    if peer == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = workload.model()
    if peer == "enable":
        kernport.enable()
    if peer.startswith("kernport"):
        kernport.patch(model)
    return torch.compile(model) if peer.endswith("compile") else model


def time_training(peer: str, workload: Workload, rounds: int, profile: bool) -> dict[str, Any]:
    model = prepared(peer, workload).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ids = torch.randint(workload.vocabulary, (workload.batch, workload.tokens), device="cuda")
    losses = []

    def step() -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    warm_up = seconds(step, WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    speeds = [TIMED_STEPS * ids.numel() / seconds(step, TIMED_STEPS) for _ in range(rounds)]
    return {
        "peer": peer,
        "tokens_per_second": statistics.median(speeds),
        "rounds": speeds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "warm_up_seconds": warm_up,
        "loss": losses[WARM_UP_STEPS + TIMED_STEPS - 1].item(),
        "kernel_ms": kernel_times(step) if profile else {},
    }


def kernel_times(step: Callable[[], None]) -> dict[str, float]:
    """The longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, TIMED_STEPS)
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
    return {
        event.key: event.self_device_time_total / 1e3 / TIMED_STEPS
        for event in events
        if event.self_device_time_total
    }


def in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def show(training: list[dict[str, Any]]) -> None:
    console = Console()
    table = Table("peer", "tokens/s", "spread", "peak GiB", "first three steps", "loss after 11")
    for row in training:
        spread = (max(row["rounds"]) - min(row["rounds"])) / row["tokens_per_second"]
        table.add_row(
            row["peer"], f"{row['tokens_per_second']:,.0f}", f"{spread:.1%}", f"{row['peak_gib']:.2f}",
            f"{row['warm_up_seconds']:.1f} s", f"{row['loss']:.3f}",
        )  # fmt: skip
        for kernel, milliseconds in list(row["kernel_ms"].items())[:30]:
            console.print(f"{row['peer']} {milliseconds:7.2f} ms  {kernel}", markup=False, no_wrap=True)
    console.print(table)


def main(
    peer: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(PEERS)}.")] = None,
    batch: int = 4,
    tokens: int = 2048,
    hidden: int = 2048,
    layers: int = 16,
    vocabulary: int = 128256,
    checkpointing: bool = False,
    rounds: Annotated[int, typer.Option(min=1, help="How often to time eight steps.")] = 3,
    profile: Annotated[bool, typer.Option(help="List each kernel's share of a step.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    peers = peer or [name for name in PEERS if name != "liger" or find_spec("liger_kernel")]
    if unknown := set(peers) - set(PEERS):
        raise typer.BadParameter(f"no peer is named {unknown.pop()!r}; choose from {', '.join(PEERS)}")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch finds none")
    workload = Workload(
        batch=batch,
        tokens=tokens,
        hidden=hidden,
        layers=layers,
        vocabulary=vocabulary,
        checkpointing=checkpointing,
    )
    training = [in_own_process(time_training, name, workload, rounds, profile) for name in peers]
    if as_json:
        print(json.dumps({"workload": asdict(workload), "training": training}))
    else:
        show(training)


if __name__ == "__main__":
    typer.run(main)
