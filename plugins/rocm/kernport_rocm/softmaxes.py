"""softmax and log_softmax along contiguous rows, each held in the VGPRs of as few waves as possible.

A reduction within a wave is a few cross-lane moves; one across waves goes through LDS and barriers. So a row
of up to 2048 gets one 64-lane wave, and uses no LDS. At the other end, a CU has 512 KiB of VGPRs but only a
small share of L2, so a row of up to 65536 stays in registers rather than being read twice.
"""

import triton
import triton.language as tl

from kernport import (
    Bind,
    Config,
    Footprint,
    Launch,
    Runner,
    Schedule,
    clamp_to_power_of_two,
    next_power_of_two,
)
from kernport.kernels.rows import count_rows, row_tensors
from kernport.kernels.softmaxes.formulas import (
    PADDING,
    as_logits,
    exp_terms,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    whole_tile_footprint,
)
from kernport.kernels.vectors import (
    body_start,
    cannot_vectorize,
    peel_row,
    row_offset,
    still_packed,
    vector_arguments,
)
from kernport_rocm.devices import SIMDS_PER_CU
from kernport_rocm.tuning import fits

_MIN_WIDTH = 257
_MAX_UNSPLIT_WIDTH = 32768
# 32 VGPRs of tile: with its temporaries, a lane then stays within the 64 that full occupancy allows.
_HELD_BYTES_PER_LANE = 128


@triton.jit
def _body_pointer(
    ptr: tl.tensor, row: tl.tensor, n_rows: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return ptr + body_start(row_offset(row, n_rows, group_stride, row_stride), ALIGN)


@triton.jit(do_not_specialize=["n_rows", "x_group_stride", "x_row_stride", "y_group_stride", "y_row_stride"])
def waves_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    body, edge_cols, edge_mask = peel_row(row_offset(row, n_rows, x_group_stride, x_row_stride), width, ALIGN)
    x_row = _body_pointer(x_ptr, row, n_rows, x_group_stride, x_row_stride, ALIGN)
    y_row = _body_pointer(y_ptr, row, n_rows, y_group_stride, y_row_stride, ALIGN)
    cols = tl.arange(0, BLOCK_N)
    x = as_logits(tl.load(x_row + cols, cols < body, PADDING), y_ptr)
    row_max = tl.max(x)
    if PEEL:
        edge_x = as_logits(tl.load(x_row + edge_cols, edge_mask, PADDING), y_ptr)
        row_max = tl.maximum(row_max, tl.max(edge_x))
    sum_exp = tl.sum(exp_terms(x, row_max, LOG))
    if PEEL:
        sum_exp += tl.sum(tl.exp(edge_x - row_max))
        tl.store(y_row + edge_cols, normalize(edge_x, row_max, sum_exp, LOG), edge_mask)
    tl.store(y_row + cols, normalize(x, row_max, sum_exp, LOG), cols < body)


@triton.jit(
    do_not_specialize=[
        "n_rows", "dy_group_stride", "dy_row_stride", "y_group_stride", "y_row_stride",
        "dx_group_stride", "dx_row_stride",
    ]
)  # fmt: skip
def waves_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_N: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr, DEFER_Y: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows written are still in the cache
    body, edge_cols, edge_mask = peel_row(
        row_offset(row, n_rows, dy_group_stride, dy_row_stride), width, ALIGN
    )
    dy_row = _body_pointer(dy_ptr, row, n_rows, dy_group_stride, dy_row_stride, ALIGN)
    y_row = _body_pointer(y_ptr, row, n_rows, y_group_stride, y_row_stride, ALIGN)
    dx_row = _body_pointer(dx_ptr, row, n_rows, dx_group_stride, dx_row_stride, ALIGN)
    cols = tl.arange(0, BLOCK_N)
    dy = tl.load(dy_row + cols, cols < body, 0.0)
    if DEFER_Y:
        row_sum = tl.sum(dy.to(tl.float32))
    else:
        y = tl.load(y_row + cols, cols < body, 0.0)
        row_sum = tl.sum(gradient_terms(dy, y, LOG))
    if PEEL:
        edge_dy, edge_y = (
            tl.load(dy_row + edge_cols, edge_mask, 0.0),
            tl.load(y_row + edge_cols, edge_mask, 0.0),
        )
        row_sum += tl.sum(gradient_terms(edge_dy, edge_y, LOG))
        tl.store(dx_row + edge_cols, input_gradient(edge_dy, edge_y, row_sum, LOG), edge_mask)
    if DEFER_Y:
        y = tl.load(y_row + cols, cols < body)
    dx = input_gradient(still_packed(dy, width), still_packed(y, width), row_sum, LOG)
    tl.store(dx_row + cols, dx, cols < body)


class Waves(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        width = launch.sizes["width"]
        if width < _MIN_WIDTH:
            return "the rows are too short for a wave each"
        if width > _MAX_UNSPLIT_WIDTH and 2 * count_rows(launch) <= launch.profile.cores:
            return "there are too few rows to fill the device"
        if not fits(launch, Config()):
            return "a row does not fit in a CU's VGPRs"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        profile = launch.profile
        waves = launch.footprint(Config()).held // (_HELD_BYTES_PER_LANE * profile.warp_size)
        if count_rows(launch) < SIMDS_PER_CU * profile.cores:
            # One wave per row would leave SIMDs idle, so use a CU's four, at 16 bytes per lane or more.
            vectors = _block_n(launch) * launch.dtypes[0].itemsize // (16 * profile.warp_size)
            waves = max(waves, min(SIMDS_PER_CU, vectors))
        return [Config(num_warps=clamp_to_power_of_two(waves, 1, profile.max_warps))]

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (_block_n(launch),)

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        # No temporaries: a lane upcasts and computes a few elements at a time.
        return Footprint(held=whole_tile_footprint(launch, config).held)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        return bind(
            waves_backward if launch.kernel.backward else waves_forward,
            (count_rows(launch),),
            row_tensors(launch),
            **vector_arguments(launch),
            LOG=is_log(launch),
            BLOCK_N=_block_n(launch),
            # log_softmax's sum needs no `y`, and where VGPRs are short, loading it first would spill.
            DEFER_Y=is_log(launch)
            and 4 * self.footprint(launch, config).held > launch.profile.register_bytes,
        )


def _block_n(launch: Launch) -> int:
    return next_power_of_two(launch.sizes["width"])
