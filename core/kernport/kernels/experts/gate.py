"""The experts' gated activation, for a GEMM's epilogue.

A tile of the first projection has the gate and the up columns of the same outputs: as its two halves, or
`INTERLEAVED`. Each of `alpha`, `limit` and `up_offset` may be None.
"""

import triton
import triton.language as tl

from kernport.kernels.gated import share_and_slope

GATE_SCALARS = ("alpha", "limit", "up_offset", "ACTIVATION", "INTERLEAVED")


@triton.jit
def gate_up_columns(
    start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The projection's [1, 2 * BLOCK] columns for the outputs from `start` on, and their mask."""
    cols = tl.arange(0, 2 * BLOCK)[None, :]
    if INTERLEAVED:
        cols += 2 * start
        mask = cols < 2 * width
    else:
        mask = start + cols % BLOCK < width
        cols = start + cols % BLOCK + cols // BLOCK * width
    return cols, mask


@triton.jit
def split_gate(tile: tl.tensor, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        pairs = tl.reshape(tile, tile.shape[0], tile.shape[1] // 2, 2)
    else:
        pairs = tl.permute(tl.reshape(tile, tile.shape[0], 2, tile.shape[1] // 2), 0, 2, 1)
    gate, up = tl.split(pairs)
    return gate, up


@triton.jit
def _clamped(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, up_offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A NaN stays."""
    if limit is not None:
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if up_offset is not None:
        up += up_offset
    return gate, up


@triton.jit
def _activated(gate: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    z = gate
    if alpha is not None:
        z *= alpha
    share, slope = share_and_slope(z, ACTIVATION)
    return gate * share, share + z * slope


@triton.jit
def gate_forward(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In float32. It takes the rounded projection, which is what the backward will find."""
    gate, up = _clamped(gate.to(tl.float32), up.to(tl.float32), limit, up_offset)
    activated, _ = _activated(gate, alpha, ACTIVATION)
    return activated * up


@triton.jit
def gate_backward(
    upstream: tl.tensor, gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    up_offset: tl.tensor, ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The forward's result, and the gradients of `gate` and `up`."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    clamped_gate, clamped_up = _clamped(gate, up, limit, up_offset)
    activated, derivative = _activated(clamped_gate, alpha, ACTIVATION)
    dgate, dup = upstream * clamped_up * derivative, upstream * activated
    if limit is not None:
        dgate, dup = tl.where(gate <= limit, dgate, 0.0), tl.where(tl.abs(up) <= limit, dup, 0.0)
    return activated * clamped_up, dgate, dup
