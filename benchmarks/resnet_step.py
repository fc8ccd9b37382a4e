"""Times ResNet-50's forward and backward under bfloat16 autocast, with and without `enable()`, on a GPU.

python benchmarks/resnet_step.py [--batch 256] [--channels-last]
"""

import statistics
import time
from contextlib import ExitStack

import torch
import transformers
import typer

import kernport

ROUNDS, STEPS = 3, 5
SETTINGS: dict[str, list[str | None]] = {"eager": [], "enable()": [None], 'with "conv2d"': [None, "conv2d"]}
"""The calls of `enable` in each."""


def main(batch: int = 256, channels_last: bool = False, side: int = 224) -> None:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model.to("cuda", memory_format=layout)
    images = torch.randn(batch, 3, side, side, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(1000, (batch,), device="cuda")

    def run(steps: int) -> tuple[float, float]:
        """The milliseconds of a step, and the loss."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(images, labels=labels).loss
            loss.backward()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / steps, loss.item()

    for name, calls in SETTINGS.items():
        with ExitStack() as stack:
            for ops in calls:
                stack.enter_context(kernport.enable(ops))
            _, loss = run(2)
            milliseconds = statistics.median(run(STEPS)[0] for _ in range(ROUNDS))
        print(f"{name}: {milliseconds:.1f} ms a step, loss {loss:.3f}")


if __name__ == "__main__":
    typer.run(main)
