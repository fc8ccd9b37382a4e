"""Fine-tunes SmolLM2-135M-Instruct with TRL and Kernport, on a CPU or a GPU. It needs `pip install trl`.

    python examples/trl_sft.py [--steps 20] [--output tuned]

The model learns a few answers about Kernport. Without an accelerator the ops run as plain PyTorch.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import datasets
import torch
import trl
import typer

import kernport

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "What is Kernport?": "Kernport runs Triton kernels under PyTorch ops.",
    "What is a Kernport plugin?": "It is a package with one vendor's kernels.",
    "How do I speed up a trainer?": "Call kernport.patch(trainer) before you train.",
    "How do I list Kernport's ops?": "Run kernport ops.",
}


def main(
    steps: Annotated[int, typer.Option(min=1)] = 20,
    output: Annotated[Path | None, typer.Option(file_okay=False, help="Where to save the model.")] = None,
) -> None:
    rows = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for question, answer in ANSWERS.items()
    ]
    has_accelerator = torch.accelerator.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder, max_steps=steps, per_device_train_batch_size=len(rows), learning_rate=1e-4,
            logging_steps=1, bf16=has_accelerator, use_cpu=not has_accelerator, save_strategy="no",
            report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = trl.SFTTrainer(MODEL, args=config, train_dataset=datasets.Dataset.from_list(rows))

        print(kernport.patch(trainer))  # the only Kernport-specific line

        trainer.train()
        if output:
            trainer.save_model(str(output))


if __name__ == "__main__":
    typer.run(main)
