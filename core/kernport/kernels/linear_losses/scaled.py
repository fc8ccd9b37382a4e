"""The backward of a forward that computed the gradients. It scales them, and adds the tail's wgrad GEMM."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.in_place import through_its_input
from kernport.kernels.linear_losses.gemms import wgrad_gemm
from kernport.kernels.linear_losses.schedules import ChunkRunner, NamedTensors
from kernport.kernels.linear_losses.transforms import TRANSFORMS
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import ConfigKey, powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two

_BYTES_PER_ELEMENT = 16


@triton.jit
def gradient_scale(
    upstream_ptr: tl.tensor, totals_ptr: tl.tensor, MEAN: tl.constexpr, WEIGHTED: tl.constexpr
) -> tl.tensor:
    """The factor from an early gradient, which is that of the summed loss, to the final one."""
    scale = tl.load(upstream_ptr).to(tl.float32)
    if MEAN:  # if all labels are ignored, the gradient is zero and must stay so
        weight_sum = tl.load(totals_ptr)
        count = tl.load(totals_ptr + 1) if WEIGHTED else weight_sum
        scale /= tl.where(count == 0, 1.0, weight_sum)
    return scale


def scale_flags(launch: Launch) -> dict[str, bool]:
    """`MEAN` and `WEIGHTED`, for `gradient_scale`."""
    return {"MEAN": launch.scalars["REDUCTION"] == "mean", "WEIGHTED": bool(launch.tensors.get("weight"))}


@triton.jit(do_not_specialize=["n_tiles"])
def scale_gradient(
    upstream_ptr: tl.tensor, totals_ptr: tl.tensor, early_ptr: tl.tensor, addend_ptr: tl.tensor,
    out_ptr: tl.tensor, n_tiles: tl.tensor, count: tl.tensor,
    MEAN: tl.constexpr, WEIGHTED: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    scale = gradient_scale(upstream_ptr, totals_ptr, MEAN, WEIGHTED)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        offsets = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
        gradient = load_wide(early_ptr + offsets, offsets < count)
        if addend_ptr is not None:
            gradient += load_wide(addend_ptr + offsets, offsets < count)
        tl.store((early_ptr if out_ptr is None else out_ptr) + offsets, scale * gradient, offsets < count)


class Scaled(Schedule):
    """A backend with its own GEMM for the tail overrides `bind_tail`."""

    config_keys = powers_of_two("BLOCK_N") | {"SLAB_ELEMENTS": ConfigKey()}
    extras = ("bias", "teacher_bias", "dbias", "CASTS_WEIGHT", *TRANSFORMS)

    def cannot(self, launch: Launch) -> str | None:
        return None if _early_gradients(launch) else "the forward computed no gradient"

    def configs(self, launch: Launch) -> list[Config]:
        block_n = clamp_to_power_of_two(launch.profile.budget_bytes // _BYTES_PER_ELEMENT, 1, 2048)
        return [Config(meta={"BLOCK_N": block_n, "PROGRAMS_PER_CORE": 0, "SLAB_ELEMENTS": 2**23})]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {
            "BLOCK_N": ceil_div(
                max(launch.tensor(name).span for name in _early_gradients(launch)), launch.profile.cores
            )
        }

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        half = config.meta["BLOCK_N"] * _BYTES_PER_ELEMENT // 2
        return Footprint(held=half, temporary=half, loaded=half)

    def adds_tail(self, launch: Launch) -> bool:
        """Whether the weight's gradient still lacks the tail's GEMM."""
        return bool(launch.tensors["tail"] and launch.tensors["dw"])

    def bind_tail(self, launch: Launch, config: Config, bind: Bind) -> ChunkRunner:
        """The runner that completes the weight gradient, through a float32 slab of classes at a time."""
        n_classes, hidden = launch.sizes["width"], launch.sizes["hidden"]
        slab = max(1, config.meta["SLAB_ELEMENTS"] // (256 * hidden)) * 256
        layout = TensorInfo.dense([min(slab, n_classes), hidden], torch.float32)
        bind_slab = cache(lambda classes: _bind_scale(launch, config, bind, "dw", classes * hidden, layout))
        bounds = [(start, min(start + slab, n_classes)) for start in range(0, n_classes, slab)]
        slabs = [(start, end, bind_slab(int(end - start))) for start, end in bounds]
        allocate = bind.allocator(layout)

        def run(named: NamedTensors) -> None:
            factors, tail, addend = (named["upstream"], named["totals"]), named["tail"], allocate()
            x = named["x"].view(-1, hidden)[-len(tail) :]
            for start, end, scale in slabs:
                wgrad_gemm(addend[: end - start], tail[:, start:end], x)
                scale(*factors, named["early_dw"][start:end], addend, named["dw"][start:end])

        return run

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        add_tail = self.bind_tail(launch, config, bind) if self.adds_tail(launch) else None
        scale_runners = {
            name: _bind_scale(launch, config, bind, name, launch.tensor(name).span, None)
            for name in _early_gradients(launch)
            if not (add_tail and name == "dw")
        }
        may_divide_by_zero = "dx" in scale_runners and all(scale_flags(launch).values())
        names, ignore_index = tuple(launch.tensors), launch.scalars["ignore_index"]

        def run(*tensors: Any) -> None:
            named = dict(zip(names, tensors, strict=True))
            for name, scale in scale_runners.items():
                scale(named["upstream"], named["totals"], named[f"early_{name}"], None, named[name])
            if may_divide_by_zero:  # an ignored token's gradient stays zero, as in PyTorch
                is_ignored = named["target"].view(-1, 1) == ignore_index
                named["dx"].view(len(is_ignored), -1).masked_fill_(is_ignored, 0)
            if add_tail:
                add_tail(named)

        return run


def _bind_scale(
    launch: Launch, config: Config, bind: Bind, name: str, count: int, addend: TensorInfo | None
) -> Runner:
    grid, loop_args = limited_grid(launch, config, ceil_div(count, config.meta["BLOCK_N"]))
    upstream, totals, early, out = map(launch.tensor, ("upstream", "totals", f"early_{name}", name))
    return through_its_input(launch, bind, name)(
        scale_gradient,
        grid,
        [upstream, totals, early, addend, out],
        **loop_args,
        count=count,
        **scale_flags(launch),
        INDEX=index_type(launch),
    )


def _early_gradients(launch: Launch) -> list[str]:
    return [
        name for name in ("dx", "dw", "dbias") if launch.tensors.get(name) and launch.tensors[f"early_{name}"]
    ]
