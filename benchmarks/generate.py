"""Times batch-1 greedy `generate`, patched and not, on models with random weights. It needs a GPU.

python benchmarks/generate.py [--model gpt2]
"""

import statistics
from typing import Annotated, Any

import torch
import transformers
import typer

import kernport
from training_step import seconds

PROMPT_TOKENS, NEW_TOKENS = 32, 64
MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
    },
    "gpt2": {},
}  # fmt: skip


def tokens_a_second(name: str, rounds: int) -> tuple[float, float]:
    """Patched and unpatched. The two take turns on one model, because the host's speed drifts."""
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS))

    def generate() -> None:
        model.generate(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)

    patched, unpatched = [], []
    for _ in range(1 + rounds):
        kernport.unpatch(model)
        unpatched.append(NEW_TOKENS / seconds(generate))
        kernport.patch(model)
        patched.append(NEW_TOKENS / seconds(generate))
    return statistics.median(patched[1:]), statistics.median(unpatched[1:])


def main(
    model: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(MODELS)}.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    if unknown := set(model or ()) - MODELS.keys():
        raise typer.BadParameter(f"no model is named {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    for name in model or MODELS:
        patched, unpatched = tokens_a_second(name, rounds)
        print(
            f"{name}: {patched:.1f} tokens/s patched, {unpatched:.1f} unpatched: {patched / unpatched:.2f}x"
        )


if __name__ == "__main__":
    typer.run(main)
