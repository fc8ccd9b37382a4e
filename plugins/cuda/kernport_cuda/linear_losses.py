"""The linear losses' backward on Hopper: the tail's product, the sum and the scaling in one launch.

The weight's gradient is read once and written once. A library's product would go through float32 in memory.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, ceil_div
from kernport.kernels.blocks import load_wide
from kernport.kernels.linear_losses.scaled import Scaled, gradient_scale, scale_flags
from kernport.kernels.linear_losses.schedules import Named, PartRunner, tail_shape
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.tuning import powers_of_two

_VECTOR = 8


@triton.jit(do_not_specialize=["n_tiles", "n_tokens", "n_classes"])
def finish_weight_gradient(
    upstream_ptr: tl.tensor, totals_ptr: tl.tensor, tail_ptr: tl.tensor, x_ptr: tl.tensor,
    early_ptr: tl.tensor, dw_ptr: tl.tensor,
    n_tiles: tl.tensor, n_tokens: tl.tensor, n_classes: tl.tensor, hidden: tl.tensor, tail_stride: tl.tensor,
    MEAN: tl.constexpr, WEIGHTED: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    scale, hidden = gradient_scale(upstream_ptr, totals_ptr, MEAN, WEIGHTED), known_multiple(hidden, VECTOR)
    # Neighbouring programs share their classes, so the tail comes from memory only once.
    across = tl.cdiv(hidden, BLOCK_HIDDEN)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        classes = tile // across * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[:, None]
        cols = tile % across * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)[None, :]
        sums = tl.zeros([BLOCK_CLASSES, BLOCK_HIDDEN], tl.float32)
        for first in range(0, n_tokens, BLOCK_TOKENS):
            tokens = (first + tl.arange(0, BLOCK_TOKENS)).to(INDEX)
            # Up to the padded width, which keeps the mask to whole vectors.
            in_tail = (tokens[None, :] < n_tokens) & (classes < tail_stride)
            tail = tl.load(tail_ptr + tokens[None, :] * tail_stride + classes, in_tail, 0.0)
            in_x = (tokens[:, None] < n_tokens) & (cols < hidden)
            sums = tl.dot(tail, tl.load(x_ptr + tokens[:, None] * hidden + cols, in_x, 0.0), sums)
        at, mask = classes * hidden + cols, (classes < n_classes) & (cols < hidden)
        tl.store(dw_ptr + at, scale * (sums + load_wide(early_ptr + at, mask)), mask)


class FusedTail(Scaled):
    config_keys = powers_of_two("BLOCK_CLASSES", "BLOCK_HIDDEN", "BLOCK_TOKENS", "BLOCK_N")

    def cannot(self, launch: Launch) -> str | None:
        if not self.adds_tail(launch):
            return "the forward left no tail"
        aligned = all(launch.tensor(name).aligned for name in ("x", "tail", "early_dw"))
        return None if aligned and launch.sizes["hidden"] % _VECTOR == 0 else "the rows are not aligned"

    def configs(self, launch: Launch) -> list[Config]:
        product = {"BLOCK_CLASSES": 128, "BLOCK_HIDDEN": 256, "BLOCK_TOKENS": 32}
        return [Config(meta={**product, "BLOCK_N": 4096, "PROGRAMS_PER_CORE": 0}, num_warps=8, num_stages=5)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        is_small = min(*self.tile(launch, config), config.meta["BLOCK_TOKENS"]) < 16
        return "a matrix product needs at least 16 along each side" if is_small else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {}  # a product cannot shrink at will; where this one does not fit, `Scaled` runs

    def inner_axis(self, launch: Launch) -> str | None:
        return None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_CLASSES"], config.meta["BLOCK_HIDDEN"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_TOKENS"]
        return Footprint(
            held=4 * launch.tile_elements(config), loaded=operands * launch.tensor("x").dtype.itemsize
        )

    def bind_tail(self, launch: Launch, config: Config, bind: Bind) -> PartRunner:
        n_classes, hidden = launch.sizes["width"], launch.sizes["hidden"]
        block_classes, block_hidden = self.tile(launch, config)
        n_tokens, stride = tail_shape(launch)
        grid, loop_args = limited_grid(
            launch, config, ceil_div(n_classes, block_classes) * ceil_div(hidden, block_hidden)
        )
        finish = bind(
            finish_weight_gradient,
            grid,
            [launch.tensor(name) for name in ("upstream", "totals", "tail", "x", "early_dw", "dw")],
            **loop_args,
            n_tokens=n_tokens,
            n_classes=n_classes,
            hidden=hidden,
            tail_stride=stride,
            **scale_flags(launch),
            VECTOR=_VECTOR,
            INDEX=index_type(launch),
        )

        def run(named: Named) -> None:
            x = named["x"].view(-1, hidden)[-n_tokens:]
            finish(named["upstream"], named["totals"], named["tail"], x, named["early_dw"], named["dw"])

        return run
