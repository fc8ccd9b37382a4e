"""all, any and count_nonzero."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec

import torch
from torch import Tensor

from kernport.records import AtenOp, OpSpec
from kernport.specs.catalog import define
from kernport.specs.reductions import samples
from kernport.specs.reductions.stages import (
    ALONG_ROWS,
    IN_ORDER,
    Dims,
    ReductionInfo,
    along_dim,
    forward_stage,
    reduction_kernels,
    reduction_traffic,
    staged,
)
from kernport.specs.walks import by_position

P = ParamSpec("P")


def _all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, as `torch.all`."""
    return torch.all(input, dim, keepdim)


def _any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, as `torch.any`."""
    return torch.any(input, dim, keepdim)


def _count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """As `torch.count_nonzero`. A NaN counts."""
    return torch.count_nonzero(input, dim)


def _resolve_logical(input: Tensor, *_: Any) -> ReductionInfo:
    return ReductionInfo(
        results=(torch.uint8 if input.dtype == torch.uint8 else torch.bool,), dtype=input.dtype
    )


def _logical_spec(name: str, reference: Callable[P, Tensor]) -> OpSpec[P, Tensor]:
    function = getattr(torch, name)
    return OpSpec(
        name=name,
        reference=reference,
        arguments=lambda input, dim=None, keepdim=False: staged(input, dim, keepdim),
        forward=forward_stage(
            lambda x, dims, keepdim, *_: function(x, dims, keepdim), _resolve_logical, empty_is_all=False
        ),
        kernels=reduction_kernels(name),
        aten=[AtenOp(name=name + overload, arguments=IN_ORDER) for overload in ("", ".dim", ".dims")],
        samples=samples.LOGICAL,
        error_samples=samples.BAD_DIMS,
        benchmarks=[replace(benchmark, dtype=torch.bool) for benchmark in ALONG_ROWS],
        traffic=reduction_traffic(0, writes=False),
        example=along_dim,
    )


all = define(_logical_spec("all", _all))
any = define(_logical_spec("any", _any))
count_nonzero = define(
    OpSpec(
        name="count_nonzero",
        reference=_count_nonzero,
        arguments=lambda input, dim=None: staged(input, dim),
        forward=forward_stage(
            lambda x, dims, *_: _count_nonzero(x, dims),
            lambda input, *_: ReductionInfo(results=(torch.int64,), dtype=input.dtype),
        ),
        kernels=reduction_kernels("count_nonzero"),
        aten=[AtenOp(name="count_nonzero.dim_IntList", arguments=by_position("input", "dim"))],
        samples=samples.COUNT,
        error_samples=samples.BAD_DIMS,
        benchmarks=ALONG_ROWS,
        traffic=reduction_traffic(0, writes=False),
        example=lambda tensor, dim: (tensor, None if dim == -1 else dim),
    )
)
