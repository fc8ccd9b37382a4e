"""squared_relu's portable kernel, for both directions."""

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule, ceil_div
from kernport.kernels.rows import all_tensors, limited_grid


@triton.jit
def squared_relu(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.tensor, n_tiles: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With an upstream gradient `dy`, it is the backward."""
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        at = tl.cast(tile, tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
        x = tl.load(x_ptr + at, at < count).to(tl.float32)
        kept = tl.where(x < 0, 0.0, x)  # unlike `tl.maximum`, it keeps NaN
        factor = kept if dy_ptr is None else 2 * tl.load(dy_ptr + at, at < count).to(tl.float32)
        tl.store(out_ptr + at, kept * factor, at < count)


class Flat(Schedule):
    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_N": 2048})]

    def tile_axes(self, launch: Launch) -> dict[str, int]:
        return {"BLOCK_N": ceil_div(launch.sizes["count"], launch.profile.cores)}

    def inner_axis(self, launch: Launch) -> str:
        return "BLOCK_N"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK_N"],)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, moved = config.meta["BLOCK_N"], sum(dtype.itemsize for dtype in launch.dtypes)
        return Footprint(held=8 * elements, temporary=4 * elements, loaded=moved * elements)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        count, absent = launch.sizes["count"], [] if launch.kernel.backward else [None]
        grid, turns = limited_grid(launch, config, ceil_div(count, config.meta["BLOCK_N"]))
        run = bind(squared_relu, grid, [*absent, *all_tensors(launch)], count=count, **turns)
        return lambda *tensors: run(*absent, *tensors)
