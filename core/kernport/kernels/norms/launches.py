"""The host side that all schedules of the norms share."""

from collections.abc import Callable
from typing import Any

import torch

from kernport.kernels.blocks import common_vector
from kernport.kernels.partial_sums import bind_reduce_columns
from kernport.kernels.rows import all_tensors, row_arguments
from kernport.records import Bind, Config, Launch, Runner, TensorInfo

_PARAMETER_GRADS = ("dweight", "dbias")


def norm_arguments(launch: Launch) -> dict[str, Any]:
    """`row_arguments`, the call's scalars, `NEEDS_DWEIGHT`, `NEEDS_DBIAS`, `CORRECT_MEAN` and `VECTOR`."""
    weight, bias = (launch.tensors.get(name) is not None for name in _PARAMETER_GRADS)
    # A constant row shows any rounding of its mean. fp32 sums a short row of fp16 or bf16 exactly.
    max_exact_width = torch.finfo(launch.tensor("x").dtype).eps / torch.finfo(torch.float32).eps
    corrects_mean = launch.scalars["CENTERS"] and launch.sizes["width"] > max_exact_width
    flags = {"NEEDS_DWEIGHT": weight, "NEEDS_DBIAS": bias, "CORRECT_MEAN": corrects_mean}
    return {**row_arguments(launch), **launch.scalars, **flags, "VECTOR": common_vector(launch)}


def count_parameter_grads(launch: Launch) -> int:
    """How many of the parameters need a gradient."""
    return sum(launch.tensors.get(name) is not None for name in _PARAMETER_GRADS)


def count_parameters(launch: Launch) -> int:
    """How many parameters the stage reads."""
    return sum(launch.tensors.get(name) is not None for name in ("weight", "bias"))


def bind_parameter_grads(
    launch: Launch,
    config: Config,
    bind: Bind,
    n_partials: int,
    bind_backward: Callable[[list[TensorInfo | None]], Runner],
) -> Runner:
    """A backward's runner: a kernel that writes partials of `dweight` and `dbias`, and then their reduction.

    `bind_backward` binds that kernel. Its tensors are the stage's inputs, `dx`, and the `n_partials` partials
    or None.
    """
    *others, dweight, dbias = all_tensors(launch)
    grads = [info for info in (dweight, dbias) if info]
    if not grads:
        backward = bind_backward([*others, None])
        return lambda dy, dsum, x, weight, stats, dx, *_: backward(dy, dsum, x, weight, stats, dx, None)
    layout = TensorInfo.dense([n_partials, len(grads), launch.sizes["width"]], torch.float32)
    backward = bind_backward([*others, layout])
    reduce = bind_reduce_columns(launch, config, bind, layout, grads)
    allocate = bind.allocator(layout)

    def run(dy: Any, dsum: Any, x: Any, weight: Any, stats: Any, dx: Any, dweight: Any, dbias: Any) -> None:
        partials = allocate()
        backward(dy, dsum, x, weight, stats, dx, partials)
        if dweight is None:
            reduce(partials, dbias, None)
        else:
            reduce(partials, dweight, dbias)

    return run
