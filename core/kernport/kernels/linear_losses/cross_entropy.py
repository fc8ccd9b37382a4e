"""linear_cross_entropy: cross_entropy's own Triton functions, on a chunk of the logits."""

from dataclasses import replace
from typing import Any

from kernport.kernels.cross_entropy import streamed
from kernport.kernels.cross_entropy.launches import N_SUMS, live_tiles
from kernport.kernels.linear_losses.schedules import (
    ChunkedForward,
    ChunkRunner,
    HeldBackward,
    LinearLoss,
    NamedTensors,
    RecomputedBackward,
    has_early_gradients,
)
from kernport.kernels.partial_sums import loss_partials
from kernport.records import Bind, Config, Launch
from kernport.tuning import ConfigKey

_GRADIENT_INPUTS = ("upstream", "x", "target", "weight", "stats", "totals")


class _CrossEntropy(LinearLoss):
    extras = "logits", "CASTS_WEIGHT"
    n_sums = N_SUMS

    def live_tiles(self, launch: Launch) -> int:
        return live_tiles(launch)

    def fuses_gradient(self, launch: Launch, config: Config) -> bool:
        return (
            bool(config.meta.get("FUSED_ROWS")) and has_early_gradients(launch) and not launch.kernel.backward
        )

    def bind_loss(self, chunk: Launch, config: Config, bind: Bind) -> tuple[ChunkRunner, int]:
        per_row = chunk.scalars["REDUCTION"] == "none"
        grid, arguments = streamed.forward_launch(chunk, config)
        arguments["FUSED_GRADIENT"] = self.fuses_gradient(chunk, config)
        infos = [
            chunk.tensors.get(name) for name in ("x", "target", "weight", "loss" if per_row else "", "stats")
        ]
        forward = bind(streamed.streamed_forward, grid, [*infos, loss_partials(grid[0], N_SUMS)], **arguments)

        def run(named: NamedTensors, partials: Any, logits: Any) -> None:
            losses = named["loss"] if per_row else None
            forward(logits, named["target"], named["weight"], losses, named["stats"], partials)

        return run, grid[0]

    def bind_gradient(
        self, chunk: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> ChunkRunner:
        chunk = replace(chunk, reused={"dx": "x"})
        tensors = {name: chunk.tensors.get(name) for name in _GRADIENT_INPUTS} | {"dx": chunk.tensor("x")}
        scalars = {**chunk.scalars, "first_class": first_class, "n_classes": n_classes}
        backward = streamed.bind_backward(
            replace(chunk, tensors=tensors, scalars=scalars), config, bind, recomputed=self.recomputes
        )

        def run(named: NamedTensors, logits: Any) -> None:
            target, weight, stats, totals = named["target"], named["weight"], named["stats"], named["totals"]
            backward(named.get("upstream"), logits, target, weight, stats, totals, logits)

        return run


class Chunked(_CrossEntropy, ChunkedForward):
    config_keys = ChunkedForward.config_keys | {"FUSED_ROWS": ConfigKey(kind=bool)}


class Held(_CrossEntropy, HeldBackward):
    pass


class Recomputed(_CrossEntropy, RecomputedBackward):
    pass
