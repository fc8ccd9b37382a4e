"""The chunked forward and two backwards, for any loss that has kernels for a chunk of logits.

`ChunkedForward` takes a chunk of tokens at a time, and so sees whole rows. So does `RecomputedBackward` in
float32. In fp16 and bf16 it takes a chunk of classes at a time, so that each row of the weight gradient comes
from one GEMM and is rounded once.

A step takes three GEMMs if the forward computes the gradients or holds the logits for `HeldBackward`, and
four if the backward recomputes them. A chunk's gradient overwrites its logits, so one buffer a model serves
all chunks.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.kernels.blocks import Blockwise
from kernport.kernels.linear_losses.chunks import bind_chunks, even_chunks, longest
from kernport.kernels.linear_losses.gemms import (
    class_chunk_gradients,
    dgrad_gemm,
    float32_accumulator,
    logits_gemm,
    wgrad_gemm,
)
from kernport.kernels.partial_sums import bind_reduce_loss, loss_partials
from kernport.kernels.rows import rows_per_core
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import padded_width

NamedTensors = Mapping[str, Any]
"""The call's tensors by name. Those with a value for each token are flattened and sliced to the chunk."""
ChunkRunner = Callable[..., None]

_PER_TOKEN = ("target", "labels", "stats", "loss", "entropy", "upstream")
_MIN_CHUNK_TOKENS = 1024


class _Head(NamedTuple):
    """A model's hidden states, as a matrix, and its LM head."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


class _ChunkRunners(NamedTuple):
    loss: ChunkRunner
    n_partials: int
    gradient: ChunkRunner | None


class TailShape(NamedTuple):
    n_tokens: int
    stride: int
    """The padded width."""


class LinearLoss(Blockwise):
    """A loss's kernels for a chunk of the logits. Mix it with one of the three schedules."""

    models: tuple[str, ...] = ("",)
    """The prefix of each model's tensors, the student's first."""
    n_sums: int
    """How many partial sums each program of the loss kernel writes."""
    recomputes = False

    config_keys = Blockwise.config_keys | {"HELD_LOGITS": ConfigKey()}

    @abstractmethod
    def bind_loss(self, chunk: Launch, config: Config, bind: Bind) -> tuple[ChunkRunner, int]:
        """The runner of the loss kernel, which needs whole rows, and how many programs write partials.

        It takes the named tensors, the partials, and each model's logits. It also fills `stats`.
        """

    @abstractmethod
    def bind_gradient(
        self, chunk: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> ChunkRunner:
        """The runner that takes the named tensors and the logits, and writes their gradient in place."""

    def fuses_gradient(self, launch: Launch, config: Config) -> bool:
        """Whether the loss kernel also writes the gradient."""
        return False

    def configs(self, launch: Launch) -> list[Config]:
        logits = 2**26 if launch.kernel.backward else 2**27
        return [
            config.with_meta(HELD_LOGITS=logits // len(self.models)) for config in super().configs(launch)
        ]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_N": launch.sizes["width"], "BLOCK_ROWS": rows_per_core(launch)}

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        moved = 2 * sum(launch.tensor(f"{model}x").dtype.itemsize for model in self.models)
        return replace(super().footprint(launch, config), loaded=moved * launch.tile_elements(config))

    def chunk_launch(self, launch: Launch, rows: int, width: int, stride: int) -> Launch:
        """The launch that a kernel for one chunk sees. The logits take the names of the hidden states."""
        tensors = {
            name: info and replace(info, aligned=False) if name in _PER_TOKEN else info
            for name, info in launch.tensors.items()
        }
        for model in self.models:
            dtype = launch.tensor(f"{model}x").dtype
            tensors[f"{model}x"] = TensorInfo(shape=(1, rows, width), strides=(0, stride, 1), dtype=dtype)
        return replace(launch, sizes={"groups": 1, "rows": rows, "width": width}, tensors=tensors)


class ChunkedForward(LinearLoss):
    """The forward, with any early gradients."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, n_classes = launch.sizes["rows"], launch.sizes["width"]
        stride, chunks = padded_width(n_classes), _token_chunks(launch, config)
        early = has_early_gradients(launch)
        has_gradient_pass = early and not self.fuses_gradient(launch, config)

        def bind_chunk(rows: int) -> _ChunkRunners:
            chunk = self.chunk_launch(launch, rows, n_classes, stride)
            gradient = self.bind_gradient(chunk, config, bind, 0, n_classes) if has_gradient_pass else None
            return _ChunkRunners(*self.bind_loss(chunk, config, bind), gradient)

        runners = bind_chunks(chunks, bind_chunk)
        *offsets, n_partials = 0, *accumulate(runner.n_partials for runner in runners)
        layout, reduction = loss_partials(n_partials, self.n_sums), launch.scalars["REDUCTION"]
        reduce_loss = bind_reduce_loss(
            launch, config, bind, layout, reduces=reduction != "none", mean=reduction == "mean"
        )
        allocate, max_rows = bind.allocator(layout), longest(chunks)
        names, per_token = tuple(launch.tensors), _per_token(launch)

        def run(*tensors: Any) -> None:
            named, partials = dict(zip(names, tensors, strict=True)), allocate()
            heads, tail = _heads(named, self.models, n_tokens), named["tail"]
            kept = [
                tail if tail is not None and not model else named.get(f"{model}logits")
                for model in self.models
            ]
            buffers = [
                head.x.new_empty(max_rows, stride) if buffer is None else buffer
                for buffer, head in zip(kept, heads, strict=True)
            ]
            for (start, end), runner, offset in zip(chunks, runners, offsets, strict=True):
                logits = [buffer[: end - start] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    logits_gemm(x[start:end], weight, bias, out[:, :n_classes])
                sliced = _slice_tokens(named, per_token, n_tokens, start, end)
                runner.loss(sliced, partials[offset:], *logits)
                if runner.gradient:
                    runner.gradient(sliced, *logits)
                if early:  # for the student only; the backward does the tail's wgrad
                    (student, *_), (dlogits, *_) = heads, logits
                    dw = None if tail is not None and end == n_tokens else named["early_dw"]
                    sums = named["early_dx"], dw, named["early_dbias"]
                    _accumulate_gradients(sums, student, dlogits[:, :n_classes], start)
            for buffer in kept:
                if buffer is not None and stride > n_classes:
                    buffer[:, n_classes:].zero_()
            reduce_loss(
                partials, None if reduction == "none" else named["loss"], named["totals"], named.get("valid")
            )

        return run


class HeldBackward(LinearLoss):
    """The backward on the forward's own logits."""

    config_keys = Blockwise.config_keys

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.tensors.get("logits") else "the forward held no logits"

    def configs(self, launch: Launch) -> list[Config]:
        return Blockwise.configs(self, launch)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, width = launch.sizes["rows"], launch.sizes["width"]
        chunk = self.chunk_launch(launch, n_tokens, width, padded_width(width))
        run_gradient = self.bind_gradient(chunk, config, bind, 0, width)
        names, overwrites = tuple(launch.tensors), launch.scalars["OVERWRITE"]

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            held = [named[f"{model}logits"] for model in self.models]
            logits = held if overwrites else [each.clone() for each in held]
            run_gradient(named, *logits)
            for model, head, dlogits in zip(
                self.models, _heads(named, self.models, n_tokens), logits, strict=True
            ):
                _accumulate_gradients(_gradients(named, model), head, dlogits[:, :width], 0)

        return run


class RecomputedBackward(LinearLoss):
    """The backward that recomputes the logits. The library may round them differently this time."""

    recomputes = True

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return (self._by_classes if chunks_by_class(launch) else self._by_tokens)(launch, config, bind)

    def _by_tokens(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """It recomputes `stats` from its logits. A shard cannot, but repeats the forward's GEMM shapes."""
        n_tokens, width = launch.sizes["rows"], launch.sizes["width"]
        first_class, n_classes = launch.scalars.get("first_class", 0), launch.scalars.get("n_classes", width)
        stride = padded_width(width)
        chunks = even_chunks(n_tokens, max(_MIN_CHUNK_TOKENS, 2 * config.meta["HELD_LOGITS"] // stride))

        def bind_chunk(rows: int) -> ChunkRunner:
            chunk = self.chunk_launch(launch, rows, width, stride)
            run_gradient = self.bind_gradient(chunk, config, bind, first_class, n_classes)
            if width < n_classes:
                return run_gradient
            summed = replace(chunk, scalars={**chunk.scalars, "REDUCTION": "sum"})
            run_loss, n_partials = self.bind_loss(summed, config, bind)
            allocate = bind.allocator(loss_partials(n_partials, self.n_sums))

            def run_chunk(sliced: NamedTensors, *logits: Tensor) -> None:
                sliced = {**sliced, "stats": torch.empty_like(sliced["stats"])}
                run_loss(sliced, allocate(), *logits)
                run_gradient(sliced, *logits)

            return run_chunk

        runners, per_token = bind_chunks(chunks, bind_chunk), _per_token(launch)
        names, max_rows = tuple(launch.tensors), longest(chunks)

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            heads = _heads(named, self.models, n_tokens)
            buffers = [head.x.new_empty(max_rows, stride) for head in heads]
            for (start, end), run_gradient in zip(chunks, runners, strict=True):
                logits = [buffer[: end - start] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    logits_gemm(x[start:end], weight, bias, out[:, :width])
                run_gradient(_slice_tokens(named, per_token, n_tokens, start, end), *logits)
                for model, head, dlogits in zip(self.models, heads, logits, strict=True):
                    _accumulate_gradients(_gradients(named, model), head, dlogits[:, :width], start)

        return run

    def _by_classes(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, n_classes = launch.sizes["rows"], launch.sizes["width"]
        # With fewer classes, the GEMMs would be bound by the traffic of the float32 input gradient.
        chunks = even_chunks(n_classes, max(2048, config.meta["HELD_LOGITS"] // n_tokens))
        names, stride = tuple(launch.tensors), padded_width(longest(chunks))
        runners = [
            self.bind_gradient(
                self.chunk_launch(launch, n_tokens, end - start, stride),
                config,
                bind,
                launch.scalars.get("first_class", 0) + start,
                launch.scalars.get("n_classes", n_classes),
            )
            for start, end in chunks
        ]

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            heads = _heads(named, self.models, n_tokens)
            buffers = [head.x.new_empty(n_tokens, stride) for head in heads]
            sums = {model: float32_accumulator(named[f"d{model}x"], n_tokens) for model in self.models}
            for (start, end), run_gradient in zip(chunks, runners, strict=True):
                logits = [buffer[:, : end - start] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    logits_gemm(x, weight[start:end], None if bias is None else bias[start:end], out)
                run_gradient(named, *buffers)
                for model, (x, weight, _), dlogits in zip(self.models, heads, logits, strict=True):
                    gradients = sums[model], named[f"d{model}w"], named.get(f"d{model}bias")
                    class_chunk_gradients(gradients, dlogits, x, weight, start)
            for model, dx in sums.items():
                if dx is not None and named[f"d{model}x"].dtype != dx.dtype:
                    named[f"d{model}x"].view_as(dx).copy_(dx)

        return run


def has_early_gradients(launch: Launch) -> bool:
    """Whether the forward computes a gradient."""
    return any(launch.tensors[name] for name in ("early_dx", "early_dw", "early_dbias"))


def chunks_by_class(launch: Launch) -> bool:
    """Whether `RecomputedBackward` takes chunks of classes, not of tokens."""
    return any(info.dtype.itemsize < 4 for name in ("x", "teacher_x") if (info := launch.tensors.get(name)))


def tail_shape(launch: Launch) -> TailShape:
    width = padded_width(launch.sizes["width"])
    return TailShape(launch.tensor("tail").span // width, width)


def _token_chunks(launch: Launch, config: Config) -> list[tuple[int, int]]:
    n_tokens, stride = launch.sizes["rows"], padded_width(launch.sizes["width"])
    if launch.tensors.get("logits"):
        return [(0, n_tokens)]
    if launch.tensors["tail"]:
        tail_start = n_tokens - tail_shape(launch).n_tokens
        return [(0, tail_start), (tail_start, n_tokens)]
    # With fewer tokens, the GEMMs would be bound by the traffic of the weight or its float32 gradient.
    min_tokens = max(2048, launch.sizes["hidden"]) if launch.tensors["early_dw"] else _MIN_CHUNK_TOKENS
    return even_chunks(n_tokens, max(min_tokens, config.meta["HELD_LOGITS"] // stride))


def _per_token(launch: Launch) -> list[str]:
    is_reduced = launch.scalars["REDUCTION"] != "none"
    present = [name for name in _PER_TOKEN if launch.tensors.get(name)]
    return [name for name in present if not (is_reduced and name in ("loss", "upstream"))]


def _slice_tokens(
    named: NamedTensors, per_token: Sequence[str], n_tokens: int, start: int, end: int
) -> NamedTensors:
    return {**named, **{name: named[name].view(n_tokens, -1)[start:end] for name in per_token}}


def _heads(named: NamedTensors, models: tuple[str, ...], n_tokens: int) -> list[_Head]:
    """A float32 weight under autocast is cast here."""
    rows = {model: named[f"{model}x"].view(n_tokens, -1) for model in models}
    return [_Head(x, named[f"{m}w"].to(x.dtype), named.get(f"{m}bias")) for m, x in rows.items()]


def _gradients(named: NamedTensors, model: str) -> list[Tensor | None]:
    return [named.get(f"d{model}{name}") for name in ("x", "w", "bias")]


def _accumulate_gradients(
    accumulators: Sequence[Tensor | None], head: _Head, dlogits: Tensor, start: int
) -> None:
    """Accumulates the head's three gradients from `dlogits`, for the chunk of tokens from `start` on."""
    (x, weight, _), (dx, dw, dbias) = head, accumulators
    end = start + len(dlogits)
    if dx is not None:
        dgrad_gemm(dx.view_as(x)[start:end], dlogits, weight)
    if dw is not None:
        wgrad_gemm(dw, dlogits, x[start:end], accumulate=start > 0)
    if dbias is not None:
        sums = dlogits.sum(0, dtype=torch.float32)
        dbias.add_(sums) if start else dbias.copy_(sums)
