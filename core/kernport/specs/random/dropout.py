"""dropout. It saves only its seed, from which the backward draws the mask again.

ATen's `native_dropout` returns the mask, so for its lowerings the forward can store one and the backward load
one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernport.records import (
    Backward,
    Benchmark,
    Lowering,
    Needless,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import as_constant, widened
from kernport.specs.lowering import run_backward, run_forward
from kernport.specs.random import samples
from kernport.specs.random.distributions import last_success
from kernport.specs.random.layouts import drawing_problem, in_order, memory_order
from kernport.specs.random.philox import random_words
from kernport.specs.random.seeds import draw_seed, why_not_drawn
from kernport.specs.walks import IRREGULAR, SQUARE, Staged


def _dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p` and scales the others, as `torch.nn.functional.dropout`."""
    return F.dropout(input, p, training)


def _arguments(input: Any, p: Any = 0.5, training: Any = True) -> Staged:
    p = as_constant("p", p)
    if not (isinstance(p, (int, float)) and 0 <= p <= 1 and isinstance(training, bool)):
        return IRREGULAR
    if not training or p == 0:
        return Needless("nothing is dropped")
    return why_not_drawn("dropout", input) or ((input, draw_seed(input.device, None)), (1.0 * p, False))


def _scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _mask(x: Tensor, seed: Tensor, p: float, order: Sequence[int]) -> Tensor:
    if x.is_meta:
        return in_order(x.new_empty(x.numel(), dtype=torch.bool), x.shape, order)
    return in_order(random_words(seed, x.numel()) >> 1 > last_success(p), x.shape, order)


def _masked(x: Tensor, mask: Tensor, scale: float, order: Sequence[int]) -> Tensor:
    """A product, so that a dropped NaN or infinity gives NaN, as in PyTorch."""
    return in_order((widened(x) * mask * scale).to(x.dtype).permute(tuple(order)).flatten(), x.shape, order)


def _forward(x: Tensor, seed: Tensor, p: float, stores_mask: bool) -> tuple[Tensor, Tensor | None]:
    order = memory_order(x)
    mask = _mask(x, seed, p, order)
    return _masked(x, mask, _scale(p), order), mask if stores_mask else None


def _gradient(
    upstream: Tensor, seed: Tensor | None, mask: Tensor | None, p: float, scale: float, order: Sequence[int]
) -> Tensor:
    if mask is None:
        assert seed is not None
        mask = _mask(upstream, seed, p, order)
    return _masked(upstream, mask, scale, order)


def _describe(x: Tensor, seed: Tensor, p: float, stores_mask: bool) -> Problem | str:
    order = memory_order(x)
    mask = TensorInfo.dense(x.shape, torch.bool, order) if stores_mask else None
    outputs = {"y": TensorInfo.dense(x.shape, x.dtype, order), "mask": mask}
    scalars = {"last_dropped": last_success(p), "scale": _scale(p)}
    return drawing_problem({"x": x, "seed": seed}, outputs, order, scalars)


def _describe_backward(
    dy: Tensor, seed: Tensor | None, mask: Tensor | None, p: float, scale: float, order: Sequence[int]
) -> Problem | str:
    outputs = {"y": TensorInfo.dense(dy.shape, dy.dtype, order)}
    scalars = {"last_dropped": last_success(p), "scale": scale}
    return drawing_problem({"x": dy, "seed": seed, "mask": mask}, outputs, order, scalars)


def _save(tensors: Tensors, options: Options, outputs: Tensors, needs: Any) -> tuple[Tensors, Options]:
    return (tensors[1], None), (options[0], _scale(options[0]), memory_order(tensors[0]))


def _native_dropout(input: Tensor, p: float, train: bool | None) -> Any:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    return run_forward("dropout", (input, draw_seed(input.device, None)), (p, True))


def _native_dropout_backward(upstream: Tensor, mask: Tensor, scale: float) -> Any:
    if mask.dtype != torch.bool or mask.shape != upstream.shape:
        return NotImplemented
    options = 0.0, scale, memory_order(mask if 0 in upstream.stride() else upstream)
    return run_backward("dropout", (upstream, None, mask), options)


dropout = define(
    OpSpec(
        name="dropout",
        reference=_dropout,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor seed, float p, bool stores_mask) -> (Tensor, Tensor?)",
            reference=_forward,
            describe=_describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor? seed, Tensor? mask, float p, float scale, int[] order)"
            " -> Tensor",
            reference=_gradient,
            describe=_describe_backward,
            save=_save,
        ),
        results=1,
        is_random=True,
        kernels=kernel_family("dropout", philox="kernport.kernels.random.dropout:Dropout"),
        lowerings=[
            Lowering(name="native_dropout", call=_native_dropout),
            Lowering(name="native_dropout_backward", call=_native_dropout_backward),
        ],
        samples=samples.DROPOUT,
        error_samples=samples.DROPOUT_ERRORS,
        benchmarks=[Benchmark(shape=SQUARE), Benchmark(shape=SQUARE, dtype=torch.float32)],
        traffic=lambda input, *_: (2 * input.nbytes, 2 * input.nbytes),
        example=lambda tensor, dim: (tensor, 0.1),
    )
)
