"""embedding: a gather of rows, whose backward is a segmented reduction over the sorted tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Problem,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import as_constant
from kernport.specs.indexing import lowerings, samples
from kernport.specs.indexing.problems import (
    GATHER_SCHEDULES,
    INDEX_DTYPES,
    Indexing,
    checked_stage,
    gather_problem,
    indexing_scalars,
    random_index,
)
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, Layouts, Staged, as_integer, refused, walk_problem

_NO_PADDING = -1


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Tensor:  # fmt: skip
    """The rows of `weight` that `input` names, as `torch.nn.functional.embedding`."""
    max_norm, norm_type = as_constant("max_norm", max_norm), as_constant("norm_type", norm_type)
    return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


def _arguments(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Staged:  # fmt: skip
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2):
        return IRREGULAR
    as_constant("norm_type", norm_type)
    if max_norm is not None:
        return "max_norm changes the weight"
    if sparse and wants_gradient(weight):
        return "its gradient is to be sparse"
    padding = _NO_PADDING
    if padding_idx is not None:
        given, n_rows = as_integer(padding_idx), weight.shape[0]
        if given is None or not -n_rows <= given < n_rows:
            return IRREGULAR
        padding = given + n_rows if given < 0 else given
    return ((weight, input), (padding, scale_grad_by_freq)) if type(scale_grad_by_freq) is bool else IRREGULAR


def _forward(weight: Tensor, input: Tensor, *_: Any) -> Tensor:
    return torch.embedding(weight, input)


def _backward(upstream: Tensor, input: Tensor, *options: Any) -> Tensors:
    gradient = torch.ops.aten.embedding_dense_backward.default(upstream, input, *options)
    return gradient, upstream.new_empty((), dtype=VALID.dtype)


def _by_tokens(input: Tensor, width: int) -> Indexing:
    return Indexing(
        shape=[*input.shape, width],
        table_dims=[*[None] * input.dim(), 1],
        indexed_dims=[0],
        first_index_dim=0,
        last_index_dim=input.dim() - 1,
    )


def _describe_forward(verify: Any, weight: Tensor, input: Tensor, *_: Any) -> Problem | str:
    if input.dtype not in INDEX_DTYPES:
        return refused(_forward, weight, input)
    return gather_problem(verify, weight, [input], _by_tokens(input, weight.shape[1]))


def _verify_tokens(inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[1], "an index is out of bounds"):
        raise IndexError(f"an index is out of bounds for an embedding of {len(outputs[0])} rows")


def _describe_backward(
    upstream: Tensor, input: Tensor, n_rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Problem | str:
    if input.dtype not in INDEX_DTYPES or not upstream.dim() or upstream.shape[:-1] != input.shape:
        return refused(_backward, upstream, input, n_rows, padding_idx, scale_grad_by_freq)
    indexing = _by_tokens(input, upstream.shape[-1])
    how = {"accumulates": True, "padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}

    def scalars(layouts: Layouts) -> dict[str, Any]:
        return indexing_scalars(indexing, "y", "source", layouts) | how

    outputs = {"y": TensorInfo.dense([n_rows, upstream.shape[-1]], upstream.dtype), "valid": VALID}
    return walk_problem({"source": upstream, "index0": input}, outputs, scalars, verify=_verify_tokens)


def _save(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensors, Options]:
    weight, input = tensors
    return (input,), (weight.shape[0], *options)


def _example(tensor: Tensor, dim: int, tokens: int | None = None) -> tuple[Any, ...]:
    return random_index(tensor, len(tensor), tokens or len(tensor)), tensor


def _traffic(input: Tensor, weight: Tensor) -> tuple[int, int]:
    selected = input.numel() * weight[0].nbytes
    return 2 * selected, selected + weight.nbytes


embedding = define(
    OpSpec(
        name="embedding",
        reference=_embedding,
        arguments=_arguments,
        forward=checked_stage(
            "(Tensor weight, Tensor input, SymInt padding_idx, bool scale_grad_by_freq)",
            _forward,
            _describe_forward,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor input, SymInt n_rows, SymInt padding_idx, "
            "bool scale_grad_by_freq) -> (Tensor, Tensor)",
            reference=_backward,
            describe=_describe_backward,
            save=_save,
            spread=lambda gradient, valid: (gradient,),
        ),
        results=1,
        kernels=[
            *kernel_family("embedding", stages="forward", dtypes=REAL_DTYPES, **GATHER_SCHEDULES),
            *kernel_family(
                "embedding", stages="backward", sorted="kernport.kernels.indexing.segmented:EmbeddingBackward"
            ),
        ],
        lowerings=lowerings.EMBEDDING,
        samples=samples.EMBEDDING,
        error_samples=samples.EMBEDDING_ERRORS,
        benchmarks=[Benchmark(shape=(128256, 2048), variant={"tokens": 8192})],
        traffic=_traffic,
        example=_example,
    )
)
