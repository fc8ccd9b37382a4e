"""Trains a small model of each workload, stock and patched, and compares their losses and gradients.

    python benchmarks/loss_curves.py [--workload lora] [--device cpu]

The yardstick is a second stock run that sums in another order: its hidden dimension is reversed. It exits
with 1 if the patched run strays twice as far as that one, or its gradients are further from float64's.
"""

import copy
import statistics
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor

import kernport
from turns import Turns, run_all
from workloads import IGNORED, WORKLOADS, Workload

HIDDEN, VOCABULARY = 384, 2048
_SMALL = {"intermediate_size": 1024, "moe_intermediate_size": 256, "num_experts": 16}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_CURVE_SLACK, _GRADIENT_SLACK = 2.0, 1.05
"""For the noise of either figure."""


class Job(NamedTuple):
    name: str
    device: str
    steps: int
    seeds: int


class Row(NamedTuple):
    first_loss: float
    last_loss: float
    reordered_gap: float
    """The mean distance from stock's curve."""
    patched_gap: float
    stock_error: float
    """Of all the gradients, by the norm of float64's."""
    patched_error: float


def small(workload: Workload) -> Workload:
    tokens = 2048 // workload.batch
    return replace(
        workload,
        hidden=HIDDEN,
        layers=2,
        vocabulary=VOCABULARY,
        tokens=tokens,
        config=workload.config | _SMALL,
    )


def batch_at(workload: Workload, device: str, step: int) -> dict[str, Tensor]:
    """Each token follows from the one before and a coin, so there is something to learn."""
    inputs, draws = workload.inputs(device, step), torch.Generator().manual_seed(step)
    ids = (
        torch.randint(1, 3, inputs["input_ids"].shape, generator=draws).cumsum(1).to(device) * 37 % VOCABULARY
    )
    return inputs | {"input_ids": ids, "labels": ids.where(inputs["labels"] != IGNORED, IGNORED)}


def loss_at(model: Any, workload: Workload, device: str, step: int) -> Tensor:
    is_exact = next(model.parameters()).dtype == torch.float64
    with torch.autocast(device, torch.bfloat16, enabled=workload.autocast and not is_exact):
        loss: Tensor = model(**batch_at(workload, device, step)).loss
    loss.backward()
    return loss.detach()


def curve(model: Any, workload: Workload, job: Job, seed: int) -> Tensor:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr=1e-3, fused=True), []
    for step in range(job.steps):
        optimizer.zero_grad()
        losses.append(loss_at(model, workload, job.device, seed * job.steps + step))
        optimizer.step()
    return torch.stack(losses)


def reordered(model: Any) -> Any:
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.flip([dim for dim, size in enumerate(weight.shape) if size == HIDDEN])
    return model


def patched(model: Any) -> Any:
    kernport.patch(model := copy.deepcopy(model))
    return model


def gradient(model: Any, workload: Workload, device: str) -> Tensor:
    model.zero_grad()
    loss_at(model, workload, device, -1)
    return torch.cat(
        [weight.grad.flatten().double() for weight in model.parameters() if weight.requires_grad]
    )


def compare(job: Job, turns: Turns | None = None) -> Row:
    workload, rows = small(WORKLOADS[job.name]), []
    for seed in range(job.seeds):
        stock = workload.model(job.device)
        others = reordered(stock), patched(stock)
        theirs = curve(stock, workload, job, seed)
        gaps = [(curve(model, workload, job, seed) - theirs).abs().mean().item() for model in others]
        # At the trained weights, where an adapter is no longer zero.
        wide = copy.deepcopy(stock).double()
        wide.config._experts_implementation = "eager"  # which takes float64
        exact, *found = (gradient(model, workload, job.device) for model in (wide, stock, patched(stock)))
        errors = [((each - exact).norm() / exact.norm()).item() for each in found]
        rows.append([theirs[0].item(), theirs[-1].item(), *gaps, *errors])
    return Row(*map(statistics.median, zip(*rows, strict=True)))


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(WORKLOADS)}.")] = None,
    device: str = "cuda",
    steps: Annotated[int, typer.Option(min=1)] = 50,
    seeds: Annotated[
        int, typer.Option(min=1, help="Runs on other data, of whose figures it shows the median.")
    ] = 7,
) -> None:
    if unknown := set(workload or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"no workload is named {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    jobs, faults = [Job(name, device, steps, seeds) for name in workload or WORKLOADS], []
    print("| workload | loss | reordered run's gap | patched run's gap | stock's gradient error | patched |")
    for job, row in zip(jobs, run_all(compare, jobs, len(jobs)), strict=True):
        if isinstance(row, Exception):
            raise row
        print(
            f"| {job.name} | {row.first_loss:.2f} to {row.last_loss:.2f} | {row.reordered_gap:.1e} "
            f"| {row.patched_gap:.1e} | {row.stock_error:.2%} | {row.patched_error:.2%} |"
        )
        is_near = row.patched_gap <= _CURVE_SLACK * row.reordered_gap
        faults += [] if is_near and row.patched_error <= _GRADIENT_SLACK * row.stock_error else [job.name]
    if faults:
        raise SystemExit(f"the patched run strays in {', '.join(faults)}")


if __name__ == "__main__":
    typer.run(main)
