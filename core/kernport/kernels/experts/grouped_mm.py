"""grouped_mm: one launch turns the offsets into bounds and tiles, and one multiplies."""

import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.experts.gemms import RaggedK, RaggedM
from kernport.kernels.experts.groups import bounds_layout, group_block, tiles_layout, write_groups
from kernport.kernels.experts.passes import bind_pass, pass_tile
from kernport.kernels.experts.tiled import Grouped
from kernport.kernels.matmul.epilogue import tensor_getter
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=["n_rows"])
def read_offsets(
    offs_ptr: tl.tensor, bounds_ptr: tl.tensor, tiles_ptr: tl.tensor, y_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_groups: tl.tensor, n_rows: tl.tensor, N: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """It also zeroes the rows of `y` that are in no group."""
    is_valid, end = write_groups(bounds_ptr, tiles_ptr, offs_ptr, n_groups, n_rows, BLOCK_M, BLOCK_GROUPS)
    tl.store(valid_ptr, is_valid)
    if y_ptr is not None:
        first = end + tl.program_id(0) * BLOCK_ROWS
        for start in range(first, n_rows, tl.num_programs(0) * BLOCK_ROWS):
            rows = (start + tl.arange(0, BLOCK_ROWS)).to(INDEX)[:, None]
            for start_n in range(0, N, BLOCK_COLS):
                cols = (start_n + tl.arange(0, BLOCK_COLS)).to(INDEX)[None, :]
                tl.store(y_ptr + rows * y_row_stride + cols * y_col_stride, 0.0, (rows < n_rows) & (cols < N))


def gemm_of(launch: Launch, block_m: int) -> RaggedM | RaggedK:
    a, b, y = (launch.tensor(name) for name in "aby")
    if len(y.shape) == 3:
        return RaggedK(a=a, b=b, bounds=bounds_layout(launch), y=y)
    return RaggedM(a=a, tiles=tiles_layout(launch, block_m), b=b, y=y)


class GroupedMM(Grouped):
    """The launch has `a`, `b` and `y` as a `RaggedM` or a `RaggedK` takes them."""

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        gemm, bounds = gemm_of(launch, config.meta["BLOCK_M"]), bounds_layout(launch)
        tiles, y = (gemm.tiles, gemm.y) if isinstance(gemm, RaggedM) else (None, None)
        result = (y.shape[1], *y.strides) if y else (0, 0, 0)
        read = bind_pass(
            launch,
            bind,
            read_offsets,
            launch.profile.cores if tiles else 1,
            [launch.tensor("offs"), bounds, tiles, y, launch.tensor("valid")],
            n_groups=launch.sizes["experts"],
            n_rows=launch.sizes["rows"],
            **dict(zip(("N", "y_row_stride", "y_col_stride"), result, strict=True)),
            BLOCK_M=config.meta["BLOCK_M"],
            BLOCK_GROUPS=group_block(launch),
            **pass_tile(launch, 128),
        )
        new_bounds = bind.allocator(bounds)
        if isinstance(gemm, RaggedK):
            ragged_k = self.bind_ragged_k(launch, config, bind, gemm)

            def sum_groups(a: Tensor, b: Tensor, offs: Tensor, y: Tensor, valid: Tensor) -> None:
                read(offs, bounds := new_bounds(), None, None, valid)
                ragged_k(a, None, b, bounds, y)

            return sum_groups
        ragged_m, new_tiles = self.bind_ragged_m(launch, config, bind, gemm), bind.allocator(gemm.tiles)

        in_order = tensor_getter(launch, "a", "b", "offs", "y", "valid")

        def run(*tensors: Tensor) -> None:
            a, b, offs, y, valid = in_order(tensors)
            read(offs, new_bounds(), tiles := new_tiles(), y, valid)
            ragged_m(a, None, tiles, b, None, None, y)

        return run
