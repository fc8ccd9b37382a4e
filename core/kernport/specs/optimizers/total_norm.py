"""The 2-norm of a list of tensors, for clipping."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import Benchmark, OpSpec, Problem, Stage, kernel_family
from kernport.specs.catalog import define
from kernport.specs.common import widened
from kernport.specs.optimizers.lists import SCALAR, are_lists, flat, layer_like, small
from kernport.specs.pointwise.layouts import is_dense
from kernport.specs.sampling import error, sample, shifted, with_values
from kernport.specs.walks import IRREGULAR, Staged


def _total_norm(tensors: Sequence[Tensor], scale: Tensor | None = None) -> Tensor:
    """The 2-norm of all the tensors' elements, as `torch.nn.utils.get_total_norm`, but in at least float32.

    They are first divided by `scale`, such as a `GradScaler`'s, so that their squares do not overflow.
    """
    terms = (widened(tensor.detach()) for tensor in tensors)
    squares = [(x if scale is None else x / scale.reshape(())).abs().square().sum() for x in terms]
    return torch.stack(squares).sum().sqrt()


def _arguments(tensors: Sequence[Tensor], scale: Tensor | None = None) -> Staged:
    if not (are_lists(tensors) and tensors):
        return IRREGULAR
    if wants_gradient(*tensors):  # it has none, as PyTorch's
        tensors = [tensor.detach() for tensor in tensors]
    return (tensors[0], scale, *tensors[1:]), ()


def _describe(first: Tensor, scale: Tensor | None, *others: Tensor) -> Problem | str:
    named = {f"x{at}": tensor for at, tensor in enumerate((first, *others))}
    if not all(tensor.is_floating_point() for tensor in named.values()):
        return "a tensor is not real floating-point"
    copied = {name for name, tensor in named.items() if not is_dense(tensor)}
    x0, *rest = ((name, flat(tensor, is_copied=name in copied)) for name, tensor in named.items())
    return Problem(
        sizes={"elements": sum(tensor.numel() for tensor in named.values())},
        tensors=dict([x0, ("scale", small("total_norm", "scale", scale)), *rest, ("norm", SCALAR)]),
        outputs=(SCALAR,),
        scalars={"count": len(named)},
        copied=tuple(sorted(copied)),
        accumulators=("scale", "norm"),
        takes_empty=True,
    )


total_norm = define(
    OpSpec(
        name="total_norm",
        reference=_total_norm,
        arguments=_arguments,
        forward=Stage(
            # A call's first tensor is never None.
            schema="(Tensor first, Tensor? scale, Tensor[] others) -> Tensor",
            reference=lambda first, scale, *others: _total_norm([first, *others], scale),
            describe=_describe,
        ),
        kernels=kernel_family(
            "total_norm", stages="forward", batched="kernport.kernels.optimizers.total_norm:TotalNorm"
        ),
        samples=[
            sample("odd sizes", lambda make: ([make(9, 1027), make(), make(0, 3), make(3), make(64)],)),
            sample(
                "any layout",
                lambda make: ([make(7, 9).t(), make(6, 20)[:, :7], shifted(make, 70), make(5).float()],),
            ),
            sample("scaled", lambda make: ([1e20 * make(40).float()], make().float().fill_(2.0**66))),
            sample("infinite", lambda make: ([make(9), with_values(make(20), (17, -math.inf))],)),
            sample("only empty tensors", lambda make: ([make(0), make(4, 0)],)),
        ],
        error_samples=[error("an empty list", lambda make: ([],))],
        benchmarks=[Benchmark(shape=(8192, 8192))],
        traffic=lambda tensors: (sum(tensor.nbytes for tensor in tensors), 0),
        example=lambda tensor, dim: (layer_like(tensor),),
    )
)
