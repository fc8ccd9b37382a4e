"""The backward after gradients that were computed early. It scales them, and adds the tail's product."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.linear_losses.products import weight_gradient
from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_BYTES_AN_ELEMENT = 16


@triton.jit(do_not_specialize=["n_tiles"])
def scale_gradient(
    upstream_ptr: tl.tensor, totals_ptr: tl.tensor, early_ptr: tl.tensor, rest_ptr: tl.tensor,
    out_ptr: tl.tensor, n_tiles: tl.tensor, count: tl.tensor,
    MEAN: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    scale = tl.load(upstream_ptr).to(tl.float32)
    if MEAN:  # where no label counts, the gradient is zero and must stay so
        total = tl.load(totals_ptr)
        scale /= tl.where(total == 0, 1.0, total)
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        at = pick_tile(turn, n_tiles, False, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        gradient = load_wide(early_ptr + at, at < count)
        if rest_ptr is not None:
            gradient += load_wide(rest_ptr + at, at < count)
        tl.store(out_ptr + at, scale * gradient, at < count)


class Scaled(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        return None if _wanted(launch) else "the forward computed no gradient"

    def configs(self, launch: Launch) -> list[Config]:
        block_n = clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_AN_ELEMENT, 1, 2048)
        return [Config(meta={"BLOCK_N": block_n, "PROGRAMS_PER_CORE": 0, "SLAB_ELEMENTS": 2**23})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {
            "BLOCK_N": ceil_div(
                max(launch.tensor(name).span for name in _wanted(launch)), launch.profile.cores
            )
        }

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        half = config.meta["BLOCK_N"] * _BYTES_AN_ELEMENT // 2
        return Footprint(held=half, temporary=half, loaded=half)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        n_classes, hidden = launch.sizes["width"], launch.sizes["hidden"]
        slab = max(1, config.meta["SLAB_ELEMENTS"] // (256 * hidden)) * 256
        rest_layout = TensorInfo.dense([min(slab, n_classes), hidden], torch.float32)

        @cache
        def bind_scale(name: str, count: int, adds: bool) -> Runner:
            grid, turns = limited_grid(launch, config, ceil_div(count, config.meta["BLOCK_N"]))
            upstream, totals, early, out = map(launch.tensor, ("upstream", "totals", f"early_{name}", name))
            return bind(
                scale_gradient,
                grid,
                [upstream, totals, early, rest_layout if adds else None, out],
                **turns,
                count=count,
                MEAN=launch.scalars["REDUCTION"] == "mean",
                INDEX=tl.int64 if launch.needs_int64 else tl.int32,
            )

        has_tail = bool(launch.tensors["tail"] and launch.tensors["dw"])
        whole = {
            name: bind_scale(name, launch.tensor(name).span, False)
            for name in _wanted(launch)
            if not (has_tail and name == "dw")
        }
        bounds = [(first, min(first + slab, n_classes)) for first in range(0, n_classes * has_tail, slab)]
        slabs = [(first, end, bind_scale("dw", (end - first) * hidden, True)) for first, end in bounds]
        allocate = bind.allocator(rest_layout)

        def run(*tensors: Any) -> None:
            named = dict(zip(launch.tensors, tensors, strict=True))
            factors = named["upstream"], named["totals"]
            for name, scale in whole.items():
                scale(*factors, named[f"early_{name}"], None, named[name])
            if slabs:
                tail, rest = named["tail"], allocate()
                x = named["x"].view(-1, hidden)[-len(tail) :]
                for first, end, scale in slabs:
                    weight_gradient(rest[: end - first], tail[:, first:end], x)
                    scale(*factors, named["early_dw"][first:end], rest, named["dw"][first:end])

        return run


def _wanted(launch: Launch) -> list[str]:
    return [
        name for name in ("dx", "dw", "dbias") if launch.tensors.get(name) and launch.tensors[f"early_{name}"]
    ]
