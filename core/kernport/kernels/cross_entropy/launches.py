"""The host code that all schedules of cross_entropy share."""

from collections.abc import Mapping
from typing import Any

from kernport.kernels.partial_sums import bind_summed_loss
from kernport.records import Bind, Config, Grid, Launch, Runner

N_SUMS = 4
"""A program's partial sums: of the losses, the z-losses, the targets' weights, and the targets' count."""


def loss_flags(launch: Launch) -> dict[str, Any]:
    """`HAS_SOFTCAP`, `HAS_SMOOTHING`, `MEAN` and `PER_ROW`."""
    scalars = launch.scalars
    return {
        "HAS_SOFTCAP": scalars["softcap"] > 0,
        "HAS_SMOOTHING": scalars["smoothing"] > 0,
        "MEAN": scalars["REDUCTION"] == "mean",
        "PER_ROW": scalars["REDUCTION"] == "none",
    }


def live_tiles(launch: Launch) -> int:
    """How many float32 tiles are live at once, on a device where each operation allocates a new one."""
    flags = loss_flags(launch)
    return 4 + 3 * int(flags["HAS_SOFTCAP"]) + 2 * int(flags["HAS_SMOOTHING"])


def bind_forward(
    launch: Launch, config: Config, bind: Bind, function: Any, grid: Grid, arguments: Mapping[str, Any]
) -> Runner:
    """A forward's runner, for a Triton function that takes the tensors of `streamed_forward`."""
    flags = loss_flags(launch)
    names = "x", "target", "weight", "loss" if flags["PER_ROW"] else None, "stats"
    return bind_summed_loss(
        launch, config, bind, function, grid, names, arguments, n_sums=N_SUMS, mean=flags["MEAN"]
    )
