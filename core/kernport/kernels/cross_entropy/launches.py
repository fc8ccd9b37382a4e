"""The host side that every schedule of cross_entropy shares."""

from collections.abc import Mapping
from typing import Any

from kernport.kernels.partial_sums import bind_summed_loss
from kernport.records import Bind, Config, Grid, Launch, Runner

__all__ = ["bind_forward", "live_tiles", "loss_flags"]

PART_KINDS = 4
"""A program's part of the loss: its sum, the z-loss's, and the weights and the count of the targets."""


def loss_flags(launch: Launch) -> dict[str, Any]:
    """`CAPS`, `SMOOTHS`, `MEAN` and `PER_ROW`."""
    scalars = launch.scalars
    return {
        "CAPS": scalars["softcap"] > 0,
        "SMOOTHS": scalars["smoothing"] > 0,
        "MEAN": scalars["REDUCTION"] == "mean",
        "PER_ROW": scalars["REDUCTION"] == "none",
    }


def live_tiles(launch: Launch) -> int:
    """How many float32 tiles the arithmetic has at once, where each step makes a new one."""
    flags = loss_flags(launch)
    return 4 + 3 * int(flags["CAPS"]) + 2 * int(flags["SMOOTHS"])


def bind_forward(
    launch: Launch, config: Config, bind: Bind, function: Any, grid: Grid, arguments: Mapping[str, Any]
) -> Runner:
    """A forward's runner, from a function with the tensors of `streamed_forward`."""
    flags = loss_flags(launch)
    names = "x", "target", "weight", "loss" if flags["PER_ROW"] else None, "stats"
    return bind_summed_loss(
        launch, config, bind, function, grid, names, arguments, n_sums=PART_KINDS, mean=flags["MEAN"]
    )
