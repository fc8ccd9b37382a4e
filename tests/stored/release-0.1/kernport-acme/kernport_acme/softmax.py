"""softmax's forward, for rows that fit on chip. It sees its tensors as [groups, rows, width]."""

import triton
import triton.language as tl

from kernport import Bind, Config, Footprint, Launch, Runner, Schedule, next_power_of_two
from kernport.kernels.rows import all_tensors, row_arguments, rows_per_core, tile_grid
from kernport.kernels.softmaxes.formulas import PADDING, as_logits
from kernport.kernels.tiles import locate_rows


@triton.jit
def whole_rows(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_tiles: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor,
    y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, BLOCK_N)[None, :]
    # A loop, because the device may allow fewer programs than there are tiles.
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        group, rows = locate_rows(tl.cast(tile, INDEX), n_rows, BLOCK_ROWS)
        mask = (rows < n_rows) & (cols < width)
        x = tl.load(x_ptr + group * x_group_stride + rows * x_row_stride + cols, mask, PADDING)
        x = as_logits(x, y_ptr)
        terms = tl.exp(x - tl.max(x, 1, keep_dims=True))
        y = terms / tl.sum(terms, 1, keep_dims=True)
        tl.store(y_ptr + group * y_group_stride + rows * y_row_stride + cols, y, mask)


class WholeRows(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        """A call that is turned down here goes to the portable kernels."""
        if any(launch.tensor(name).strides[2] != 1 for name in ("x", "y")):
            return "the rows are not contiguous"
        return None if launch.fits_on_chip(self.configs(launch)[0]) else "a row does not fit on chip"

    def configs(self, launch: Launch) -> list[Config]:
        return [Config(meta={"BLOCK_ROWS": 1})]

    def tile_axes(self, launch: Launch) -> dict[str, int]:
        return {"BLOCK_ROWS": rows_per_core(launch)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], next_power_of_two(launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        tile_bytes = 4 * launch.tile_elements(config)
        return Footprint(held=tile_bytes, temporary=2 * tile_bytes)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        grid, turns = tile_grid(launch, config, block_rows)
        arguments = {**row_arguments(launch), **turns, "BLOCK_N": block_n}
        return bind(whole_rows, grid, all_tensors(launch), **arguments)
