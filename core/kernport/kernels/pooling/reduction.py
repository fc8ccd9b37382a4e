"""The forward for large windows: a tile is outputs by taps, and is reduced along the taps."""

import triton
import triton.language as tl

from kernport.kernels.pooling.gather import UNALIGNED, VARYING, divided, keep_larger
from kernport.kernels.pooling.windows import count_pixels, load_tap, pixels_of
from kernport.kernels.tiles import count_turns, known_multiple, pick_tile
from kernport.kernels.walks import widen


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=[*UNALIGNED, "n_outputs"])
def reduce_windows(
    x_ptr: tl.tensor, y_ptr: tl.tensor, indices_ptr: tl.tensor, n_tiles: tl.tensor, n_outputs: tl.tensor,
    channels: tl.tensor, height: tl.tensor, width: tl.tensor,
    n_stride: tl.tensor, c_stride: tl.tensor, h_stride: tl.tensor, w_stride: tl.tensor,
    h_size: tl.tensor, h_extent: tl.tensor, h_step: tl.tensor, h_padding: tl.tensor, h_dilation: tl.tensor,
    w_size: tl.tensor, w_extent: tl.tensor, w_step: tl.tensor, w_padding: tl.tensor, w_dilation: tl.tensor,
    h_trips: tl.tensor, w_trips: tl.tensor, pitch: tl.tensor, divisor: tl.tensor,
    MAX: tl.constexpr, IDENTITY: tl.constexpr, COUNTS_PAD: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr,
    H_UNROLL: tl.constexpr, W_UNROLL: tl.constexpr,
    C_RUN: tl.constexpr, W_RUN: tl.constexpr, ANY_MASKS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """The loads are vectors of `C_RUN` channels, or of `W_RUN` pixels."""
    for trip in range(count_turns(n_tiles, PERSISTENT)):
        first = pick_tile(trip, n_tiles, False, INDEX) * BLOCK_OUTPUTS
        outputs = first + tl.arange(0, BLOCK_OUTPUTS)[:, None]
        mask = outputs < known_multiple(n_outputs, C_RUN)
        index = outputs if ANY_MASKS else tl.minimum(outputs, n_outputs - 1)
        if CHANNELS_LAST:
            pixels, c = index // known_multiple(channels, C_RUN), index % known_multiple(channels, C_RUN)
            n, h, w = pixels // width // height, pixels // width % height, pixels % width
        else:
            planes, h, w = index // width // height, index // width % height, index % width
            n, c = planes // channels, planes % channels
        top, h_taps = pixels_of(h, h_size, height, h_extent, h_step, h_padding, h_dilation, 1)
        left, w_taps = pixels_of(w, w_size, width, w_extent, w_step, w_padding, w_dilation, 1)
        starts = (
            n * n_stride + tl.minimum(top, h_size - 1) * h_stride + tl.minimum(left, w_size - 1) * w_stride
        )
        corners = x_ptr + known_multiple(known_multiple(starts, C_RUN) + c * c_stride, W_RUN)
        lanes = tl.arange(0, BLOCK_H * BLOCK_W)[None, :]
        acc = widen(tl.full([BLOCK_OUTPUTS, BLOCK_H * BLOCK_W], IDENTITY, x_ptr.dtype.element_ty))
        position = tl.zeros([BLOCK_OUTPUTS, BLOCK_H * BLOCK_W], INDEX)
        for h_trip in range(h_trips):
            for w_trip in range(w_trips):
                for block in tl.static_range(H_UNROLL * W_UNROLL):
                    i = (h_trip * H_UNROLL + block // W_UNROLL) * BLOCK_H + lanes // BLOCK_W
                    j = (w_trip * W_UNROLL + block % W_UNROLL) * BLOCK_W + lanes % BLOCK_W
                    dh, dw = i.to(INDEX) * h_dilation, j.to(INDEX) * w_dilation
                    step = known_multiple(known_multiple(dh * h_stride, W_RUN) + dw * w_stride, C_RUN)
                    in_window = (i < h_taps) & (j < known_multiple(w_taps, W_RUN))
                    if ANY_MASKS:
                        pointers = corners + step
                        if C_RUN * W_RUN == 1 and BLOCK_H * BLOCK_W > 1:  # lays a warp along the taps
                            pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, 1]), [1, 2])
                        values = widen(tl.load(pointers, mask & in_window, IDENTITY))
                    else:
                        values = widen(load_tap(corners, step, mask, in_window, IDENTITY, 1, False))
                    if MAX:
                        acc, position = keep_larger(acc, position, values, dh * pitch + dw)
                    else:
                        acc += values
        if MAX:
            result, position = _largest(acc, position)
            if indices_ptr is not None:
                position += top * pitch + left
                tl.store(indices_ptr + outputs, position.to(indices_ptr.dtype.element_ty), mask)
        elif divisor is None:
            h_pixels = count_pixels(h, h_size, height, h_extent, h_step, h_padding, COUNTS_PAD)
            w_pixels = count_pixels(w, w_size, width, w_extent, w_step, w_padding, COUNTS_PAD)
            result = divided(tl.sum(acc, 1, keep_dims=True), h_pixels * w_pixels)
        else:
            result = divided(tl.sum(acc, 1, keep_dims=True), divisor)
        tl.store(y_ptr + outputs, result.to(y_ptr.dtype.element_ty), mask)


@triton.jit
def _largest(values: tl.tensor, positions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Combines the lanes as `keep_larger` would."""
    best = tl.max(values, 1, keep_dims=True)
    end: tl.constexpr = 2**31 - 1 if positions.dtype == tl.int32 else 2**63 - 1
    position = tl.min(tl.where(values == best, positions, end), 1, keep_dims=True)
    if values.dtype.is_floating():
        last_nan = tl.max(tl.where(values != values, positions, -1), 1, keep_dims=True)
        best = tl.where(last_nan < 0, best, float("nan"))
        position = tl.where(last_nan < 0, position, last_nan)
    return best, position
