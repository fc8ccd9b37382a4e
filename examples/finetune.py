"""Fine-tunes a language model with Kernport's kernels. It needs `pip install transformers`.

    python examples/finetune.py
    python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text notes.txt --output tuned
    torchrun --nproc-per-node 2 examples/finetune.py

Without `--model` it trains a tiny Llama on bytes, so nothing is downloaded. Without an accelerator the ops
run as plain PyTorch, or in the simulator under KERNPORT_SIMULATE=h100.
"""

import os
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist
import transformers
import typer

import kernport


def load(name: str | None, text: str) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer if it has one, and the text's tokens."""
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, tokenizer, torch.tensor(tokenizer.encode(text))
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4
    )
    return transformers.LlamaForCausalLM(config), None, torch.tensor(list(text.encode()))


def join_ranks() -> torch.device:
    """This process's device. Under torchrun, it also joins the others."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator:
        device = torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    return device


def main(
    model: Annotated[str | None, typer.Option(help="A name on Hugging Face, or a folder.")] = None,
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="What to learn.")] = Path(__file__),
    output: Annotated[Path | None, typer.Option(file_okay=False, help="Where to save the model.")] = None,
    steps: Annotated[int, typer.Option(min=1)] = 30,
    batch: Annotated[int, typer.Option(min=1, help="Sequences for each rank.")] = 4,
    length: Annotated[int, typer.Option(min=2)] = 64,
    learning_rate: Annotated[float | None, typer.Option(help="3e-3, or 5e-5 with --model.")] = None,
) -> None:
    device = join_ranks()
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(0)
    network, tokenizer, tokens = load(model, text.read_text(encoding="utf-8"))
    if len(tokens) < length:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, fewer than --length {length}")

    report = kernport.patch(network.to(device).train())  # the only Kernport-specific line

    trained = torch.nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate or (5e-5 if model else 3e-3))
    windows, generator = tokens.unfold(0, length, 1), torch.Generator().manual_seed(rank)
    if rank == 0:
        print(report)
    for step in range(1, steps + 1):
        ids = windows[torch.randint(len(windows), (batch,), generator=generator)].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = trained(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step in (1, steps) or step % 10 == 0):
            print(f"step {step:4} on {device.type}: loss {loss.item():.3f}")

    if output and rank == 0:
        network.save_pretrained(output)
        if tokenizer:
            tokenizer.save_pretrained(output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
