"""linear_cross_entropy: cross_entropy's own Triton functions, on a part of the logits."""

from dataclasses import replace
from typing import Any

from kernport.kernels.cross_entropy import streamed
from kernport.kernels.cross_entropy.launches import PART_KINDS, live_tiles
from kernport.kernels.linear_losses.schedules import (
    ChunkedHead,
    HeadLoss,
    Named,
    PartRunner,
    RecomputedHead,
    is_early,
)
from kernport.kernels.partial_sums import loss_partials
from kernport.records import Bind, Config, Launch
from kernport.tuning import ConfigKey

_GRADIENT_INPUTS = ("upstream", "x", "target", "weight", "stats", "totals")


class _ClassRows(HeadLoss):
    part_kinds = PART_KINDS

    def live_tiles(self, launch: Launch) -> int:
        return live_tiles(launch)

    def fuses_gradient(self, launch: Launch, config: Config) -> bool:
        return bool(config.meta.get("FUSED_ROWS")) and is_early(launch) and not launch.kernel.backward

    def bind_rows(self, part: Launch, config: Config, bind: Bind) -> tuple[PartRunner, int]:
        per_row = part.scalars["REDUCTION"] == "none"
        grid, arguments = streamed.forward_launch(part, config)
        arguments["OVERWRITES"] = self.fuses_gradient(part, config)
        infos = [
            part.tensors.get(name) for name in ("x", "target", "weight", "loss" if per_row else "", "stats")
        ]
        forward = bind(
            streamed.streamed_forward, grid, [*infos, loss_partials(grid[0], PART_KINDS)], **arguments
        )

        def run(named: Named, parts: Any, logits: Any) -> None:
            losses = named["loss"] if per_row else None
            forward(logits, named["target"], named["weight"], losses, named["stats"], parts)

        return run, grid[0]

    def bind_gradient(
        self, part: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> PartRunner:
        part = replace(part, reused={"dx": "x"})
        tensors = {name: part.tensors.get(name) for name in _GRADIENT_INPUTS} | {"dx": part.tensor("x")}
        scalars = {**part.scalars, "first_class": first_class, "n_classes": n_classes}
        backward = streamed.bind_backward(
            replace(part, tensors=tensors, scalars=scalars), config, bind, recomputed=part.kernel.backward
        )

        def run(named: Named, logits: Any) -> None:
            backward(named.get("upstream"), logits, *(named[name] for name in _GRADIENT_INPUTS[2:]), logits)

        return run


class Chunked(_ClassRows, ChunkedHead):
    config_keys = ChunkedHead.config_keys | {"FUSED_ROWS": ConfigKey(kind=bool)}


class Recomputed(_ClassRows, RecomputedHead):
    pass
