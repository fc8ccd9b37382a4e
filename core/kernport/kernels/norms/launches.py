"""The host side that every schedule of the norms shares."""

from collections.abc import Callable
from typing import Any

import torch

from kernport.kernels.blocks import common_vector
from kernport.kernels.partial_sums import bind_reduce_columns
from kernport.kernels.rows import all_tensors, row_arguments
from kernport.records import Bind, Config, Launch, Runner, TensorInfo

__all__ = ["bind_parameter_sums", "count_parameters", "count_sums", "norm_arguments"]

_SUMS = ("dweight", "dbias")


def norm_arguments(launch: Launch) -> dict[str, Any]:
    """`row_arguments`, the call's scalars, `SUMS_WEIGHT`, `SUMS_BIAS`, `RECENTERS` and `VECTOR`."""
    weight, bias = (launch.tensors.get(name) is not None for name in _SUMS)
    # A constant row shows any rounding of its mean. A half type leaves float32 the bits to sum one exactly.
    most_exact = torch.finfo(launch.tensor("x").dtype).eps / torch.finfo(torch.float32).eps
    recenters = launch.scalars["CENTERS"] and launch.sizes["width"] > most_exact
    flags = {"SUMS_WEIGHT": weight, "SUMS_BIAS": bias, "RECENTERS": recenters}
    return {**row_arguments(launch), **launch.scalars, **flags, "VECTOR": common_vector(launch)}


def count_sums(launch: Launch) -> int:
    """How many of the parameters need a gradient."""
    return sum(launch.tensors.get(name) is not None for name in _SUMS)


def count_parameters(launch: Launch) -> int:
    """How many parameters the stage reads."""
    return sum(launch.tensors.get(name) is not None for name in ("weight", "bias"))


def bind_parameter_sums(
    launch: Launch,
    config: Config,
    bind: Bind,
    n_parts: int,
    bind_backward: Callable[[list[TensorInfo | None]], Runner],
) -> Runner:
    """A backward's runner, from that of a kernel which leaves `n_parts` parts of the parameters' gradients.

    That kernel's tensors are the stage's inputs, `dx`, and the parts or None.
    """
    *others, dweight, dbias = all_tensors(launch)
    sums = [info for info in (dweight, dbias) if info]
    if not sums:
        backward = bind_backward([*others, None])
        return lambda *tensors: backward(*tensors[:-1])
    layout = TensorInfo.dense([n_parts, len(sums), launch.sizes["width"]], torch.float32)
    backward, finish = (
        bind_backward([*others, layout]),
        bind_reduce_columns(launch, config, bind, layout, sums),
    )
    allocate, in_order = bind.allocator(layout), dweight is not None

    def run(*tensors: Any) -> None:
        parts = allocate()
        backward(*tensors[:-2], parts)
        finish(parts, *(tensors[-2:] if in_order else (tensors[-1], None)))

    return run
