"""The two ways through the logits, for any loss that gives the kernels for a part of them.

`ChunkedHead` takes some tokens at a time, and so sees whole rows. So does `RecomputedHead` in float32. In
half precision it takes some classes at a time, so that each row of the weight's gradient is one product,
rounded once.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernport.kernels.blocks import Blockwise
from kernport.kernels.linear_losses.gemms import input_gradient, project, weight_gradient
from kernport.kernels.partial_sums import bind_reduce_loss, loss_partials
from kernport.kernels.rows import rows_per_core
from kernport.records import Bind, Config, Footprint, Launch, Runner, TensorInfo
from kernport.tuning import ConfigKey
from kernport.tuning.sizes import ceil_div, padded_width

__all__ = ["Named", "PartRunner", "tail_shape"]

Named = Mapping[str, Any]
"""The call's tensors by name. Those with a value for each token are flat, and cut to the tokens at hand."""
PartRunner = Callable[..., None]

_PER_TOKEN = ("target", "labels", "stats", "loss", "upstream")
_FEWEST_TOKENS = 1024


class HeadLoss(Blockwise):
    """A loss's kernels for a part of the logits. Mix it into one of the two ways through them."""

    models: tuple[str, ...] = ("",)
    """The prefix of each model's tensors."""
    part_kinds: int

    config_keys = Blockwise.config_keys | {"HELD_LOGITS": ConfigKey()}

    @abstractmethod
    def bind_rows(self, part: Launch, config: Config, bind: Bind) -> tuple[PartRunner, int]:
        """The runner for whole rows, and how many parts of the loss it leaves.

        It takes the named tensors, those parts, and each model's logits. It also fills `stats`.
        """

    @abstractmethod
    def bind_gradient(
        self, part: Launch, config: Config, bind: Bind, first_class: int, n_classes: int
    ) -> PartRunner:
        """The runner that writes their gradient over the logits. It takes the named tensors, then those."""

    def fuses_gradient(self, launch: Launch, config: Config) -> bool:
        """Whether the runner for whole rows leaves their gradient too."""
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

    def part_of(self, launch: Launch, rows: int, width: int, stride: int) -> Launch:
        """The call as a kernel for these logits sees it. They take the names of the hidden states."""
        tensors = {
            name: info and replace(info, aligned=False) if name in _PER_TOKEN else info
            for name, info in launch.tensors.items()
        }
        for model in self.models:
            dtype = launch.tensor(f"{model}x").dtype
            tensors[f"{model}x"] = TensorInfo(shape=(1, rows, width), strides=(0, stride, 1), dtype=dtype)
        return replace(launch, sizes={"groups": 1, "rows": rows, "width": width}, tensors=tensors)


class ChunkedHead(HeadLoss):
    """The forward, with any early gradients."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, n_classes = launch.sizes["rows"], launch.sizes["width"]
        stride, chunks = padded_width(n_classes), _token_chunks(launch, config)
        early = is_early(launch)
        apart = early and not self.fuses_gradient(launch, config)

        @cache
        def bind_chunk(rows: int) -> tuple[PartRunner, int, PartRunner | None]:
            part = self.part_of(launch, rows, n_classes, stride)
            gradient = self.bind_gradient(part, config, bind, 0, n_classes) if apart else None
            return *self.bind_rows(part, config, bind), gradient

        runners = [bind_chunk(end - first) for first, end in chunks]
        part_starts = [0, *accumulate(n_parts for _, n_parts, _ in runners)]
        layout, reduction = loss_partials(part_starts[-1], self.part_kinds), launch.scalars["REDUCTION"]
        finish = bind_reduce_loss(
            launch, config, bind, layout, reduces=reduction != "none", mean=reduction == "mean"
        )
        allocate, most_rows = bind.allocator(layout), max(end - first for first, end in chunks)
        per_token = _per_token(launch)

        def run(*tensors: Any) -> None:
            named, parts = dict(zip(launch.tensors, tensors, strict=True)), allocate()
            heads, tail = _heads(named, self.models, n_tokens), named["tail"]
            buffers = [
                tail if tail is not None and model == "" else x.new_empty(most_rows, stride)
                for model, (x, _, _) in zip(self.models, heads, strict=True)
            ]
            for (first, end), (find_losses, _, find_gradient), at in zip(
                chunks, runners, part_starts, strict=False
            ):
                logits = [buffer[: end - first] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    project(x[first:end], weight, bias, out[:, :n_classes])
                cut = _cut(named, per_token, n_tokens, first, end)
                find_losses(cut, parts[at:], *logits)
                if find_gradient:
                    find_gradient(cut, *logits)
                if early:
                    dw = None if tail is not None and end == n_tokens else named["early_dw"]
                    sums = named["early_dx"], dw, named["early_dbias"]
                    _add_gradients(sums, heads[0], logits[0][:, :n_classes], first)
            if tail is not None and stride > n_classes:
                tail[:, n_classes:].zero_()
            finish(parts, None if reduction == "none" else named["loss"], named["totals"], named.get("valid"))

        return run


class RecomputedHead(HeadLoss):
    """The backward that computes the logits again. A library may round them otherwise this time."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return (self._by_classes if in_slabs(launch) else self._by_tokens)(launch, config, bind)

    def _by_tokens(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        """It finds the statistics of its own logits. A shard cannot, but asks for the forward's products."""
        n_tokens, width = launch.sizes["rows"], launch.sizes["width"]
        first_class, n_classes = launch.scalars.get("first_class", 0), launch.scalars.get("n_classes", width)
        stride = padded_width(width)
        chunks = _even_chunks(n_tokens, max(_FEWEST_TOKENS, 2 * config.meta["HELD_LOGITS"] // stride))

        @cache
        def bind_chunk(rows: int) -> PartRunner:
            part = self.part_of(launch, rows, width, stride)
            find_gradient = self.bind_gradient(part, config, bind, first_class, n_classes)
            if width < n_classes:
                return find_gradient
            summed = replace(part, scalars={**part.scalars, "REDUCTION": "sum"})
            find_statistics, n_parts = self.bind_rows(summed, config, bind)
            allocate = bind.allocator(loss_partials(n_parts, self.part_kinds))

            def run_chunk(cut: Named, *logits: Tensor) -> None:
                cut = {**cut, "stats": torch.empty_like(cut["stats"])}
                find_statistics(cut, allocate(), *logits)
                find_gradient(cut, *logits)

            return run_chunk

        runners, per_token = [bind_chunk(end - first) for first, end in chunks], _per_token(launch)

        def run(*tensors: Any) -> None:
            named = dict(zip(launch.tensors, tensors, strict=True))
            heads = _heads(named, self.models, n_tokens)
            buffers = [x.new_empty(chunks[0][1], stride) for x, _, _ in heads]
            for (first, end), find_gradient in zip(chunks, runners, strict=True):
                logits = [buffer[: end - first] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    project(x[first:end], weight, bias, out[:, :width])
                find_gradient(_cut(named, per_token, n_tokens, first, end), *logits)
                for model, head, gradient in zip(self.models, heads, logits, strict=True):
                    sums = [named.get(f"d{model}{name}") for name in ("x", "w", "bias")]
                    _add_gradients(sums, head, gradient[:, :width], first)

        return run

    def _by_classes(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_tokens, n_classes = launch.sizes["rows"], launch.sizes["width"]
        # Fewer classes would leave the products waiting for the float32 gradient of the input.
        slabs = _even_chunks(n_classes, max(2048, config.meta["HELD_LOGITS"] // n_tokens))
        most = slabs[0][1]
        runners = [
            self.bind_gradient(
                self.part_of(launch, n_tokens, end - first, padded_width(most)),
                config,
                bind,
                launch.scalars.get("first_class", 0) + first,
                launch.scalars.get("n_classes", n_classes),
            )
            for first, end in slabs
        ]

        def run(*tensors: Any) -> None:
            named = dict(zip(launch.tensors, tensors, strict=True))
            heads = _heads(named, self.models, n_tokens)
            buffers = [x.new_empty(n_tokens, padded_width(most)) for x, _, _ in heads]
            sums = {model: _float32_for(named[f"d{model}x"], n_tokens) for model in self.models}
            for (first, end), find_gradient in zip(slabs, runners, strict=True):
                logits = [buffer[:, : end - first] for buffer in buffers]
                for (x, weight, bias), out in zip(heads, logits, strict=True):
                    project(x, weight[first:end], None if bias is None else bias[first:end], out)
                find_gradient(named, *buffers)
                for model, (x, weight, _), gradient in zip(self.models, heads, logits, strict=True):
                    if (dx := sums[model]) is not None:
                        input_gradient(dx, gradient, weight[first:end], adds=first > 0)
                    if (dw := named[f"d{model}w"]) is not None:
                        weight_gradient(dw[first:end], gradient, x)
                    if (dbias := named.get(f"d{model}bias")) is not None:
                        dbias[first:end] = gradient.sum(0, dtype=torch.float32)
            for model, dx in sums.items():
                if dx is not None and named[f"d{model}x"].dtype != dx.dtype:
                    named[f"d{model}x"].view_as(dx).copy_(dx)

        return run


def is_early(launch: Launch) -> bool:
    """Whether the forward computes a gradient."""
    return any(launch.tensors[name] for name in ("early_dx", "early_dw", "early_dbias"))


def in_slabs(launch: Launch) -> bool:
    """Whether a backward that computes the logits again takes some classes at a time."""
    return any(info.dtype.itemsize < 4 for name in ("x", "teacher_x") if (info := launch.tensors.get(name)))


def tail_shape(launch: Launch) -> tuple[int, int]:
    """The tail's tokens, and its padded width."""
    width = padded_width(launch.sizes["width"])
    return launch.tensor("tail").span // width, width


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal pieces up to about `most`: two or more, so that none is the whole."""
    share = ceil_div(count, max(2, ceil_div(count, most)))
    # Whole tiles of a matrix product. Unaligned sizes also get a library's less accurate kernels.
    step = 256 if share >= 1024 else 8 if share >= 8 else 1
    return ceil_div(share, step) * step


def _even_chunks(count: int, most: int) -> list[tuple[int, int]]:
    share = _even_share(count, most)
    return [(first, min(first + share, count)) for first in range(0, count, share)]


def _token_chunks(launch: Launch, config: Config) -> list[tuple[int, int]]:
    n_tokens, stride = launch.sizes["rows"], padded_width(launch.sizes["width"])
    if launch.tensors["tail"]:
        tail_start = n_tokens - tail_shape(launch)[0]
        return [(0, tail_start), (tail_start, n_tokens)]
    # Fewer tokens would leave the products waiting for the weight, or for its float32 gradient.
    fewest = max(2048, launch.sizes["hidden"]) if launch.tensors["early_dw"] else _FEWEST_TOKENS
    return _even_chunks(n_tokens, max(fewest, config.meta["HELD_LOGITS"] // stride))


def _per_token(launch: Launch) -> list[str]:
    is_reduced = launch.scalars["REDUCTION"] != "none"
    present = [name for name in _PER_TOKEN if launch.tensors.get(name)]
    return [name for name in present if not (is_reduced and name in ("loss", "upstream"))]


def _cut(named: Named, per_token: Sequence[str], n_tokens: int, first: int, end: int) -> Named:
    return {**named, **{name: named[name].view(n_tokens, -1)[first:end] for name in per_token}}


def _heads(
    named: Named, models: tuple[str, ...], n_tokens: int
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    return [(named[f"{m}x"].view(n_tokens, -1), named[f"{m}w"], named.get(f"{m}bias")) for m in models]


def _float32_for(dx: Tensor | None, n_tokens: int) -> Tensor | None:
    """Where a gradient is summed: in itself, if it is float32."""
    if dx is None:
        return None
    rows = dx.view(n_tokens, -1)
    return rows if dx.dtype == torch.float32 else torch.empty_like(rows, dtype=torch.float32)


def _add_gradients(
    totals: Sequence[Tensor | None], head: tuple[Tensor, Tensor, Any], gradient: Tensor, first: int
) -> None:
    """To those of the head's three tensors, from that of the logits of the tokens from `first` on."""
    (x, weight, _), (dx, dw, dbias) = head, totals
    end = first + len(gradient)
    if dx is not None:
        input_gradient(dx.view_as(x)[first:end], gradient, weight)
    if dw is not None:
        weight_gradient(dw, gradient, x[first:end], adds=first > 0)
    if dbias is not None:
        sums = gradient.sum(0, dtype=torch.float32)
        dbias.add_(sums) if first else dbias.copy_(sums)
