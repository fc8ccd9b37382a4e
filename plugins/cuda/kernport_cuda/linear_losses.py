"""The linear losses' backward on Hopper: the tail's wgrad GEMM, whose epilogue adds the early gradient and
scales the sum.

The weight gradient is read once and written once. A library GEMM would need a float32 round trip to memory.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, ceil_div
from kernport.kernels.blocks import load_wide
from kernport.kernels.linear_losses.scaled import Scaled, gradient_scale, scale_flags
from kernport.kernels.linear_losses.schedules import ChunkRunner, NamedTensors, tail_shape
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.tuning import powers_of_two
from kernport_cuda.matmul import subtiles_of

_VECTOR = 8


@triton.jit(do_not_specialize=["n_tiles", "n_tokens", "n_classes"])
def tail_wgrad(
    upstream_ptr: tl.tensor, totals_ptr: tl.tensor, tail_ptr: tl.tensor, x_ptr: tl.tensor,
    early_ptr: tl.tensor, dw_ptr: tl.tensor,
    n_tiles: tl.tensor, n_tokens: tl.tensor, n_classes: tl.tensor, hidden: tl.tensor, tail_stride: tl.tensor,
    MEAN: tl.constexpr, WEIGHTED: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    scale, hidden = gradient_scale(upstream_ptr, totals_ptr, MEAN, WEIGHTED), known_multiple(hidden, VECTOR)
    PIECES: tl.constexpr = dw_ptr.dtype.element_ty.primitive_bitwidth // 16  # all of float32 would spill
    STRIP: tl.constexpr = BLOCK_HIDDEN // PIECES
    # Neighbouring programs share their classes, so the tail is read from DRAM only once.
    hidden_tiles = tl.cdiv(hidden, BLOCK_HIDDEN)
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(trip, n_tiles, False, INDEX)
        classes = tile // hidden_tiles * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[:, None]
        cols = tile % hidden_tiles * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)[None, :]
        acc = tl.zeros([BLOCK_CLASSES, BLOCK_HIDDEN], tl.float32)
        # The loop only bumps pointers, because a large vocabulary's 64-bit offsets are slow to compute.
        tokens = tl.arange(0, BLOCK_TOKENS)
        tail_ptrs = tail_ptr + tokens.to(INDEX)[None, :] * tail_stride + classes
        x_ptrs = x_ptr + tokens.to(INDEX)[:, None] * hidden + cols
        for start in range(0, n_tokens, BLOCK_TOKENS):
            # Up to the padded width, which keeps the mask to whole vectors.
            tail = tl.load(tail_ptrs, (tokens[None, :] < n_tokens - start) & (classes < tail_stride), 0.0)
            acc = tl.dot(
                tail, tl.load(x_ptrs, (tokens[:, None] < n_tokens - start) & (cols < hidden), 0.0), acc
            )
            tail_ptrs += BLOCK_TOKENS * tl.cast(tail_stride, INDEX)
            x_ptrs += BLOCK_TOKENS * tl.cast(hidden, INDEX)
        strips = subtiles_of(acc, PIECES)
        for piece in tl.static_range(PIECES):
            part = tile % hidden_tiles * BLOCK_HIDDEN + piece * STRIP + tl.arange(0, STRIP)[None, :]
            offsets, mask = classes * hidden + part, (classes < n_classes) & (part < hidden)
            tl.store(dw_ptr + offsets, scale * (strips[piece] + load_wide(early_ptr + offsets, mask)), mask)


class FusedTail(Scaled):
    config_keys = powers_of_two("BLOCK_CLASSES", "BLOCK_HIDDEN", "BLOCK_TOKENS", "BLOCK_N")

    def cannot(self, launch: Launch) -> str | None:
        if not self.adds_tail(launch):
            return "the forward left no tail"
        aligned = all(launch.tensor(name).aligned for name in ("x", "tail", "early_dw"))
        return None if aligned and launch.sizes["hidden"] % _VECTOR == 0 else "the rows are not aligned"

    def configs(self, launch: Launch) -> list[Config]:
        gemm = {"BLOCK_CLASSES": 128, "BLOCK_HIDDEN": 256, "BLOCK_TOKENS": 32}
        return [Config(meta={**gemm, "BLOCK_N": 4096, "PROGRAMS_PER_CORE": 0}, num_warps=8, num_stages=5)]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        is_small = min(*self.tile(launch, config), config.meta["BLOCK_TOKENS"]) < 16
        return "a matrix product needs at least 16 along each side" if is_small else None

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {}  # a GEMM tile cannot shrink freely; where this one does not fit, `Scaled` runs

    def inner_axis(self, launch: Launch) -> str | None:
        return None

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_CLASSES"], config.meta["BLOCK_HIDDEN"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        operands = sum(self.tile(launch, config)) * config.meta["BLOCK_TOKENS"]
        return Footprint(
            held=4 * launch.tile_elements(config), loaded=operands * launch.tensor("x").dtype.itemsize
        )

    def bind_tail(self, launch: Launch, config: Config, bind: Bind) -> ChunkRunner:
        n_classes, hidden = launch.sizes["width"], launch.sizes["hidden"]
        block_classes, block_hidden = self.tile(launch, config)
        n_tokens, stride = tail_shape(launch)
        grid, loop_args = limited_grid(
            launch, config, ceil_div(n_classes, block_classes) * ceil_div(hidden, block_hidden)
        )
        wgrad = bind(
            tail_wgrad,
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

        def run(named: NamedTensors) -> None:
            x = named["x"].view(-1, hidden)[-n_tokens:]
            wgrad(named["upstream"], named["totals"], named["tail"], x, named["early_dw"], named["dw"])

        return run
