"""The product on Hopper: one program an SM, which the copy engine feeds through tensor descriptors.

The loops over tiles and over the depth are pipelined as one, so the next tile's operands arrive while a
result is finished. The copy engine also handles every edge, which leaves the registers to the sums.
"""

from dataclasses import replace

import triton
import triton.language as tl

from kernport import Bind, Config, Descriptor, Launch, Runner, TensorInfo, clamp_to_power_of_two
from kernport.kernels.matmul.finishing import bind_with_terms, finish_sums
from kernport.kernels.matmul.operands import in_memory_order, is_transposed, with_packed_operands
from kernport.kernels.matmul.tiled import Tiled, accumulate, choose_precision, place_tile
from kernport.kernels.rows import limited_grid
from kernport.tuning import ConfigKey
from kernport_cuda.hopper import old_triton

_WARP_GROUP_ROWS = 64
_WARP_GROUP_SUMS = 128 * 128
_STAGED_BYTES = 32768
_BARRIER_BYTES = 1024


@triton.jit
def _load_block(
    matrices: tl.tensor, batch: tl.tensor, row: tl.tensor, col: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if TRANSPOSED:
        return tl.trans(matrices.load([batch, col, row]).reshape(COLS, ROWS))
    else:
        return matrices.load([batch, row, col]).reshape(ROWS, COLS)


@triton.jit
def _halves(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = tl.split(sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1))
    return left, right


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "depth", "a_batch_step", "b_batch_step"])
def multiply_persistently(
    a_matrices: tl.tensor, b_matrices: tl.tensor, bias_ptr: tl.tensor, a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor, y_matrices: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor, depth: tl.tensor,
    a_batch_step: tl.tensor, b_batch_step: tl.tensor,
    bias_row_stride: tl.tensor, bias_col_stride: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    BIAS: tl.constexpr, A_SCALE: tl.constexpr, B_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """A tile leaves in `PIECES` of its columns, so that staging it takes less room from the pipeline."""
    WIDTH: tl.constexpr = BLOCK_N // PIECES
    steps = tl.cdiv(depth, BLOCK_K)
    # Counted apart, so that the stores need not carry the loads' position through the pipeline.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), n_tiles, tl.num_programs(0), flatten=True):
        batch, top, left = place_tile(tile, n_rows, n_cols, BLOCK_M, BLOCK_N, GROUP_M)
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            a = _load_block(
                a_matrices, batch * a_batch_step, top, step * BLOCK_K, BLOCK_M, BLOCK_K, A_TRANSPOSED
            )
            b = _load_block(
                b_matrices, batch * b_batch_step, step * BLOCK_K, left, BLOCK_K, BLOCK_N, B_TRANSPOSED
            )
            sums = accumulate(a, b, sums, PRECISION)
        batch, top, left = place_tile(finished, n_rows, n_cols, BLOCK_M, BLOCK_N, GROUP_M)
        finished += tl.num_programs(0)
        if PIECES == 1:
            pieces = (sums,)
        elif PIECES == 2:
            pieces = _halves(sums)
        else:
            first, second = _halves(sums)
            pieces = _halves(first) + _halves(second)
        rows = (top + tl.arange(0, BLOCK_M)[:, None]).to(INDEX)
        for piece in tl.static_range(PIECES):
            cols = (left + piece * WIDTH + tl.arange(0, WIDTH)[None, :]).to(INDEX)
            y = finish_sums(
                pieces[piece], rows, cols, n_rows, n_cols, bias_ptr, a_scale_ptr, b_scale_ptr,
                bias_row_stride, bias_col_stride, alpha, beta, BIAS, A_SCALE, B_SCALE, LIMIT,
            )  # fmt: skip
            y_matrices.store(
                [batch, top, left + piece * WIDTH], y.to(y_matrices.dtype).reshape(1, BLOCK_M, WIDTH)
            )


def _view(matrices: TensorInfo) -> TensorInfo:
    """A descriptor has no stride of 0, so a broadcast batch becomes one matrix."""
    runs = in_memory_order(matrices)
    if runs.strides[0]:
        return runs
    return replace(runs, shape=(1, *runs.shape[1:]), strides=(runs.strides[1], *runs.strides[1:]))


def _describe(matrices: TensorInfo, rows: int, columns: int) -> Descriptor:
    block = (columns, rows) if is_transposed(matrices) else (rows, columns)
    return Descriptor.over(_view(matrices), 1, *block)


class Persistent(Tiled):
    config_keys = Tiled.config_keys | {"PIECES": ConfigKey(choices=(1, 2, 4))}

    def cannot(self, launch: Launch) -> str | None:
        packed, (rows, columns, parts) = with_packed_operands(launch), self.tiling(launch)
        a, b, y = (packed.tensor(name) for name in "aby")
        if parts > 1 or min(rows, columns) < _WARP_GROUP_ROWS:
            return "the result has too few tiles of a warp group's size"
        if not all(Descriptor.can_describe(_view(matrices)) for matrices in (a, b, y)):
            return "a matrix's rows are not aligned runs"
        is_along_depth = is_transposed(b) and not is_transposed(a)
        is_direct = choose_precision(packed) not in ("stepwise", "tf32", "widened")
        if not (is_direct and (is_along_depth or a.dtype.itemsize == 2)):
            return "the matrix units cannot read these operands straight from shared memory"
        return old_triton()

    def configs(self, launch: Launch) -> list[Config]:
        (config,) = super().configs(launch)
        elements, profile = launch.tile_elements(config), launch.profile
        # Two programs of one warp group each hide one another's waits, where their sums fit in its registers.
        most_elements = _WARP_GROUP_SUMS // (2 if choose_precision(launch) == "promoted" else 1)
        programs = 2 if elements <= most_elements and self.count_tiles(launch, config) > profile.cores else 1
        result_bytes = elements * launch.tensor("y").dtype.itemsize
        pieces = clamp_to_power_of_two(result_bytes * programs // _STAGED_BYTES, 1, 4)
        room = profile.shared_bytes // programs - result_bytes // pieces - _BARRIER_BYTES
        return [
            replace(
                config.with_meta(PIECES=pieces, PROGRAMS_PER_CORE=programs),
                num_warps=4 if programs == 2 else config.num_warps,
                num_stages=min(6, room // launch.footprint(config).loaded),
            )
        ]

    def cannot_use(self, launch: Launch, config: Config) -> str | None:
        if config.meta["PARTS"] > 1:
            return "it does not split the depth, so PARTS must be 1"
        if config.meta["BLOCK_N"] // config.meta["PIECES"] * launch.tensor("y").dtype.itemsize < 16:
            return "a descriptor stores at least 16 bytes of a row, so there are too many PIECES"
        return super().cannot_use(launch, config)

    def bind_product(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        (rows, columns), step = self.tile(launch, config), config.meta["BLOCK_K"]
        a, b, y = (launch.tensor(name) for name in "aby")
        grid, loop_args = limited_grid(launch, config, self.count_tiles(launch, config))
        result = _describe(y, rows, columns // config.meta["PIECES"])
        return bind_with_terms(
            launch,
            bind,
            multiply_persistently,
            grid,
            [_describe(a, rows, step), _describe(b, step, columns), result],
            **self.arguments(launch, config),
            **loop_args,
            a_batch_step=int(a.strides[0] > 0),
            b_batch_step=int(b.strides[0] > 0),
        )
