"""grouped_mm: one launch turns the offsets into bounds and tiles, and one multiplies."""

import triton
import triton.language as tl
from torch import Tensor

from kernport.kernels.experts.gemms import RaggedK, RaggedM
from kernport.kernels.experts.groups import bounds_layout, one_hot_tile, tiles_layout, write_groups
from kernport.kernels.experts.tiled import Grouped, index_type
from kernport.kernels.matmul.epilogue import tensor_getter
from kernport.records import Bind, Config, Launch, Runner


@triton.jit(do_not_specialize=["n_rows"])
def read_offsets(
    offs_ptr: tl.tensor, bounds_ptr: tl.tensor, tiles_ptr: tl.tensor, y_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_groups: tl.tensor, n_rows: tl.tensor, N: tl.tensor, y_row_stride: tl.tensor, y_col_stride: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Bad offsets make every group empty. It also zeroes the rows of `y` that are in no group."""
    groups = tl.arange(0, BLOCK_GROUPS)
    ends = tl.load(offs_ptr + tl.minimum(groups, n_groups - 1))
    starts = tl.where(groups > 0, tl.load(offs_ptr + tl.minimum(tl.maximum(groups - 1, 0), n_groups - 1)), 0)
    is_valid = tl.min(((starts <= ends) & (ends <= n_rows)).to(tl.int32), 0)
    tl.store(valid_ptr, is_valid)
    starts, ends = starts * is_valid, ends * is_valid
    write_groups(bounds_ptr, tiles_ptr, starts, ends, n_groups, BLOCK_M, BLOCK)
    if y_ptr is not None:
        for start in range(tl.max(ends, 0) + tl.program_id(0) * BLOCK, n_rows, tl.num_programs(0) * BLOCK):
            rows = (start + tl.arange(0, BLOCK)).to(INDEX)[:, None]
            for start_n in range(0, N, BLOCK_GROUPS):
                cols = (start_n + groups).to(INDEX)[None, :]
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
        read = bind(
            read_offsets,
            (min(launch.profile.cores, launch.profile.max_flat_grid) if tiles else 1,),
            [launch.tensor("offs"), bounds, tiles, y, launch.tensor("valid")],
            n_groups=launch.sizes["experts"],
            n_rows=launch.sizes["rows"],
            **dict(
                zip(
                    ("N", "y_row_stride", "y_col_stride"),
                    (y.shape[1], *y.strides) if y else (0, 0, 0),
                    strict=True,
                )
            ),
            **one_hot_tile(launch),
            INDEX=index_type(y),
        )
        new_bounds = bind.allocator(bounds)
        if isinstance(gemm, RaggedK):
            ragged_k = self.bind_ragged_k(launch, config, bind, gemm)

            def sum_groups(a: Tensor, b: Tensor, offs: Tensor, y: Tensor, valid: Tensor) -> None:
                read(offs, bounds := new_bounds(), None, None, valid)
                ragged_k(a, None, b, None, bounds, y)

            return sum_groups
        ragged_m, new_tiles = self.bind_ragged_m(launch, config, bind, gemm), bind.allocator(gemm.tiles)

        in_order = tensor_getter(launch, "a", "b", "offs", "y", "valid")

        def run(*tensors: Tensor) -> None:
            a, b, offs, y, valid = in_order(tensors)
            read(offs, new_bounds(), tiles := new_tiles(), y, valid)
            ragged_m(a, None, tiles, b, None, None, None, y, None, None)

        return run
