"""Times batch-1 greedy `generate` with random weights: patched and not, with each cache. It needs a GPU.

python benchmarks/generate.py [--model gpt2] [--cache dynamic]
"""

import statistics
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import transformers
import typer

import kernport
from turns import Turns, run_all, seconds
from workloads import WORKLOADS

PROMPT_TOKENS, NEW_TOKENS = 32, 96
MODELS: dict[str, Callable[[], Any]] = {
    "llama": lambda: WORKLOADS["dense-1b"].model("cuda"),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "moe": lambda: WORKLOADS["moe"].model("cuda"),
}
CACHES = "dynamic", "static"
"""With the static one, transformers compiles each decoding step into a CUDA graph."""


class Run(NamedTuple):
    model: str
    cache: str
    is_patched: bool
    rounds: int


def tokens_a_second(run: Run, turns: Turns) -> float:
    with turns.together():
        model = MODELS[run.model]().to("cuda", torch.bfloat16).eval()
        if run.is_patched:
            kernport.patch(model)
        prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device="cuda")
        lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}

        def generate() -> None:
            model.generate(prompt, do_sample=False, use_cache=True, cache_implementation=run.cache, **lengths)

        seconds(generate, 2)
    with turns.alone():
        return statistics.median(NEW_TOKENS / seconds(generate) for _ in range(run.rounds))


def main(
    model: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(MODELS)}.")] = None,
    cache: Annotated[list[str] | None, typer.Option(help=f"Some of: {', '.join(CACHES)}.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    for kind, given, known in ("model", model, MODELS), ("cache", cache, CACHES):
        for name in set(given or ()) - set(known):
            raise typer.BadParameter(f"no {kind} is named {name!r}; choose from {', '.join(known)}")
    settings = [(name, kind) for name in model or MODELS for kind in cache or CACHES]
    runs = [Run(*setting, is_patched, rounds) for setting in settings for is_patched in (True, False)]
    speeds = run_all(tokens_a_second, runs, len(runs))
    for (name, kind), patched, unpatched in zip(settings, speeds[::2], speeds[1::2], strict=True):
        if isinstance(patched, Exception):
            raise patched
        if isinstance(unpatched, Exception):
            raise unpatched
        ratio = patched / unpatched
        print(
            f"{name}, {kind} cache: {patched:.1f} tokens/s patched, {unpatched:.1f} unpatched: {ratio:.2f}x"
        )


if __name__ == "__main__":
    typer.run(main)
