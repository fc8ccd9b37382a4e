"""softmax and log_softmax along contiguous rows, each held in the VGPRs of as few waves as will do.

A reduction within a wave takes a few cross-lane moves; one across waves goes through LDS and barriers. Triton
would spread a long row over all the waves, so the tile here is [strips, rows, strip]: a strip is one vector
for each lane of a row's waves, and the other waves take other rows. A lane first reduces its own strips.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from kernport import (
    Bind,
    Config,
    Footprint,
    Launch,
    Runner,
    Schedule,
    ceil_div,
    clamp_to_power_of_two,
    next_power_of_two,
)
from kernport.kernels.rows import count_rows, tensor_infos
from kernport.kernels.softmaxes.formulas import (
    PADDING,
    as_logits,
    gradient_terms,
    input_gradient,
    is_log,
    normalize,
    total_terms,
    whole_tile_footprint,
)
from kernport.kernels.vectors import (
    body_start,
    cannot_vectorize,
    cut_row,
    row_offset,
    still_packed,
    vector_arguments,
)
from kernport_rocm.devices import SIMDS_PER_CU
from kernport_rocm.tuning import fits

_MIN_WIDTH = 257
_MAX_UNSHARED_WIDTH = 32768
# 32 VGPRs of tile: with its temporaries a lane then stays near the 64 that full occupancy allows.
_HELD_BYTES_PER_LANE = 128


@triton.jit
def _own_rows(program: tl.tensor, all_rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Waves past the end repeat the last row, and store the same values, so that rows need no mask."""
    return tl.minimum(program * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], all_rows - 1)


@triton.jit
def _strip_columns(STRIPS: tl.constexpr, STRIP: tl.constexpr) -> tl.tensor:
    return tl.arange(0, STRIPS)[:, None, None] * STRIP + tl.arange(0, STRIP)[None, None, :]


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0), 1, keep_dims=True)


@triton.jit(
    do_not_specialize=[
        "all_rows",
        "n_rows",
        "x_group_stride",
        "x_row_stride",
        "y_group_stride",
        "y_row_stride",
    ]
)
def waves_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, all_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    x_group_stride: tl.tensor, x_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, STRIPS: tl.constexpr, STRIP: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    rows = _own_rows(tl.program_id(0), all_rows, BLOCK_ROWS)
    offset = row_offset(rows, n_rows, x_group_stride, x_row_stride)
    x_rows = x_ptr + body_start(offset, ALIGN)
    y_rows = y_ptr + body_start(row_offset(rows, n_rows, y_group_stride, y_row_stride), ALIGN)
    body, ends, end_mask = cut_row(offset, width, ALIGN)
    cols = _strip_columns(STRIPS, STRIP)
    x = as_logits(tl.load(x_rows + cols, cols < body, PADDING), y_ptr)
    peak = tl.max(tl.max(x, 0), 1, keep_dims=True)
    if PEEL:
        loose = as_logits(tl.load(x_rows + ends, end_mask, PADDING), y_ptr)
        peak = tl.maximum(peak, tl.max(loose, 1, keep_dims=True))
    total = _row_sum(total_terms(x, peak, LOG))
    if PEEL:
        total += tl.sum(tl.exp(loose - peak), 1, keep_dims=True)
        tl.store(y_rows + ends, normalize(loose, peak, total, LOG), end_mask)
    tl.store(y_rows + cols, normalize(x, peak, total, LOG), cols < body)


@triton.jit(
    do_not_specialize=[
        "all_rows", "n_rows", "dy_group_stride", "dy_row_stride", "y_group_stride", "y_row_stride",
        "dx_group_stride", "dx_row_stride",
    ]
)  # fmt: skip
def waves_backward(
    dy_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    all_rows: tl.tensor, n_rows: tl.tensor, width: tl.tensor,
    dy_group_stride: tl.tensor, dy_row_stride: tl.tensor, y_group_stride: tl.tensor, y_row_stride: tl.tensor,
    dx_group_stride: tl.tensor, dx_row_stride: tl.tensor,
    LOG: tl.constexpr, BLOCK_ROWS: tl.constexpr, STRIPS: tl.constexpr, STRIP: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr,
) -> None:  # fmt: skip
    # The last rows written are still in the Infinity Cache.
    rows = _own_rows(tl.num_programs(0) - 1 - tl.program_id(0), all_rows, BLOCK_ROWS)
    offset = row_offset(rows, n_rows, dy_group_stride, dy_row_stride)
    dy_rows = dy_ptr + body_start(offset, ALIGN)
    y_rows = y_ptr + body_start(row_offset(rows, n_rows, y_group_stride, y_row_stride), ALIGN)
    dx_rows = dx_ptr + body_start(row_offset(rows, n_rows, dx_group_stride, dx_row_stride), ALIGN)
    body, ends, end_mask = cut_row(offset, width, ALIGN)
    cols = _strip_columns(STRIPS, STRIP)
    dy, y = tl.load(dy_rows + cols, cols < body, 0.0), tl.load(y_rows + cols, cols < body, 0.0)
    row_sum = _row_sum(gradient_terms(dy, y, LOG))
    if PEEL:
        loose_dy, loose_y = tl.load(dy_rows + ends, end_mask, 0.0), tl.load(y_rows + ends, end_mask, 0.0)
        row_sum += tl.sum(gradient_terms(loose_dy, loose_y, LOG), 1, keep_dims=True)
        tl.store(dx_rows + ends, input_gradient(loose_dy, loose_y, row_sum, LOG), end_mask)
    dx = input_gradient(still_packed(dy, width), still_packed(y, width), row_sum, LOG)
    tl.store(dx_rows + cols, dx, cols < body)


class Waves(Schedule):
    def cannot(self, launch: Launch) -> str | None:
        width = launch.sizes["width"]
        if width < _MIN_WIDTH:
            return "the rows are too short for a wave each"
        if width > _MAX_UNSHARED_WIDTH and 2 * count_rows(launch) <= launch.profile.cores:
            return "there are too few rows to fill the device"
        if not fits(launch, Config(meta={"BLOCK_ROWS": 1})):
            return "a row does not fit in a CU's VGPRs"
        return cannot_vectorize(launch)

    def configs(self, launch: Launch) -> list[Config]:
        profile = launch.profile
        row_bytes = self.footprint(launch, Config(meta={"BLOCK_ROWS": 1})).held
        waves = max(1, row_bytes // (_HELD_BYTES_PER_LANE * profile.warp_size))
        block_rows = max(1, SIMDS_PER_CU // waves)
        if count_rows(launch) < SIMDS_PER_CU * profile.cores:
            # Some SIMD would get no wave, so each row gets a CU of its own, and all its SIMDs.
            vectors = next_power_of_two(launch.sizes["width"]) // _wave_vector(launch)
            waves, block_rows = max(waves, min(SIMDS_PER_CU, vectors)), 1
        warps = clamp_to_power_of_two(waves * block_rows, 1, profile.max_warps)
        return [Config(meta={"BLOCK_ROWS": block_rows}, num_warps=warps)]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return {"BLOCK_ROWS": ceil_div(count_rows(launch), launch.profile.cores)}

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return config.meta["BLOCK_ROWS"], next_power_of_two(launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        return whole_tile_footprint(launch, config)

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        block_rows, block_n = self.tile(launch, config)
        waves_per_row = max(1, (config.num_warps or 1) // block_rows)
        strip = min(waves_per_row * _wave_vector(launch), block_n)
        return bind(
            waves_backward if launch.kernel.backward else waves_forward,
            (ceil_div(count_rows(launch), block_rows),),
            tensor_infos(launch),
            **vector_arguments(launch),
            all_rows=count_rows(launch),
            LOG=is_log(launch),
            STRIPS=block_n // strip,
            STRIP=strip,
        )


def _wave_vector(launch: Launch) -> int:
    """The elements that a wave moves with one 16-byte access a lane."""
    return launch.profile.warp_size * 16 // min(dtype.itemsize for dtype in launch.dtypes)
