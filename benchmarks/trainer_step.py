"""Times the steps of TRL's own trainers, stock and patched, on the workload `mixed`. It needs an NVIDIA GPU.

    python benchmarks/trainer_step.py [--trainer SFT] [--no-checkpointing] [--accumulation 2]

A step is all that `trainer.train()` does between two updates: loading, metrics, clipping and AdamW too.
"""

import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import datasets
import tokenizers
import torch
import transformers
import trl
import typer
from rich.console import Console
from rich.table import Table

import kernport
from turns import Turns, run_all
from workloads import WORKLOADS

WARM_UP_STEPS, TIMED_STEPS = 3, 8
_WORKLOAD = WORKLOADS["mixed"]


@dataclass(frozen=True)
class Run:
    trainer: str
    is_patched: bool
    checkpointing: bool
    accumulation: int


def _dataset(run: Run, steps: int) -> Any:
    """8192 tokens a micro-batch. In SFT all count, and in DPO half of each row is the prompt."""
    ids = torch.randint(
        2, _WORKLOAD.vocabulary, (steps * run.accumulation * _WORKLOAD.batch, _WORKLOAD.tokens),
        generator=torch.Generator().manual_seed(0),
    )  # fmt: skip
    if run.trainer == "SFT":
        return datasets.Dataset.from_dict({"input_ids": ids.tolist()})
    prompt, chosen, rejected, _ = ids.view(-1, 4, _WORKLOAD.tokens // 2).unbind(1)

    def texts(rows: torch.Tensor) -> list[str]:
        return ["".join(f" {index}" for index in row) + " " for row in rows.tolist()]

    # TRL appends the end of the text.
    columns = {"prompt": texts(prompt), "chosen": texts(chosen[:, 1:]), "rejected": texts(rejected[:, 1:])}
    return datasets.Dataset.from_dict(columns)


def _tokenizer() -> Any:
    vocabulary = {str(index): index for index in range(2, _WORKLOAD.vocabulary)} | {"<pad>": 0, "<end>": 1}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def measure(run: Run, turns: Turns) -> dict[str, Any]:
    steps, ends = WARM_UP_STEPS + TIMED_STEPS, []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
            if len(ends) == WARM_UP_STEPS:
                torch.cuda.reset_peak_memory_stats()

    is_dpo = run.trainer == "DPO"
    data, tokenizer, make = _dataset(run, steps), _tokenizer(), getattr(trl, f"{run.trainer}Trainer")
    with turns.alone(), tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{run.trainer}Config")(
            folder, per_device_train_batch_size=_WORKLOAD.batch // (2 if is_dpo else 1), max_steps=steps,
            gradient_accumulation_steps=run.accumulation, gradient_checkpointing=run.checkpointing, bf16=True,
            max_length=_WORKLOAD.tokens, logging_steps=steps, save_strategy="no", report_to=[],
            disable_tqdm=True,
        )  # fmt: skip
        reference = {"ref_model": _WORKLOAD.model("cuda")} if is_dpo else {}
        trainer = make(
            _WORKLOAD.model("cuda"), args=config, train_dataset=data, processing_class=tokenizer,
            callbacks=[Clock()], **reference,
        )  # fmt: skip
        if run.is_patched:
            kernport.patch(trainer)
        loss = trainer.train().training_loss
        times = [1e3 * (end - start) for start, end in pairwise(ends[WARM_UP_STEPS - 1 :])]
        peak = torch.cuda.max_memory_allocated() / 2**30
    return {"ms": statistics.median(times), "spread": max(times) - min(times), "peak": peak, "loss": loss}


def main(
    trainer: Annotated[list[str] | None, typer.Option(help="SFT or DPO.")] = None,
    checkpointing: Annotated[bool, typer.Option(help="As TRL has it by default.")] = True,
    accumulation: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    if unknown := set(trainer or ()) - {"SFT", "DPO"}:
        raise typer.BadParameter(f"no trainer is named {unknown.pop()!r}; choose SFT or DPO")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch finds none")
    runs = [
        Run(name, is_patched, checkpointing, accumulation)
        for name in trainer or ("SFT", "DPO")
        for is_patched in (False, True)
    ]
    table, stock = Table("trainer", "", "ms", "spread", "peak GiB", "against stock", "mean loss"), 0.0
    for run, row in zip(runs, run_all(measure, runs, len(runs)), strict=True):
        if isinstance(row, Exception):
            raise row
        stock = stock if run.is_patched else row["ms"]
        table.add_row(
            run.trainer, "Kernport" if run.is_patched else "stock", f"{row['ms']:.1f}",
            f"{row['spread'] / row['ms']:.1%}", f"{row['peak']:.2f}", f"{stock / row['ms']:.2f}x",
            f"{row['loss']:.4f}",
        )  # fmt: skip
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
