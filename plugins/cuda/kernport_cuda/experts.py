"""The persistent grouped GEMMs for Hopper.

TMA moves the weights and the sorted rows, and clips a tile at its group's end, so no group is padded.
Hopper's TMA cannot gather, so the tokens come by asynchronous copies in the same pipeline.
"""

from dataclasses import replace

import triton
import triton.language as tl

from kernport import Bind, Config, Descriptor, Launch, Runner, TensorInfo
from kernport.kernels.blocks import load_wide
from kernport.kernels.experts.gate import gate_backward, gate_forward, gate_up_columns, split_gate
from kernport.kernels.experts.gemms import RaggedK, RaggedM
from kernport.kernels.experts.groups import locate_tile
from kernport.kernels.experts.tiled import Grouped
from kernport.kernels.matmul.operands import in_memory_order, is_transposed
from kernport.kernels.matmul.tiled import swizzle_tile
from kernport.kernels.rows import limited_grid
from kernport_cuda.matmul import load_block, subtiles_of

_WINDOW = tl.constexpr(2**30)


def _ragged(rows: TensorInfo | None, *block: int, parts: int = 1) -> Descriptor | None:
    """[rows, parts * columns] as a window of 2^30 rows that slides, and ends where a group does.

    The dims are a constant, the group's end, the part, the row in the window and the column. The first one's
    coordinate of 2^30 wraps the address around, to 2^30 rows before that end.
    """
    if rows is None:
        return None
    stride, columns = rows.strides[0], rows.shape[1] // parts
    shape = _WINDOW.value + 1, _WINDOW.value + 1, parts, _WINDOW.value, columns
    strides = 2**34 - stride, stride, columns if parts > 1 else stride, stride, 1
    return Descriptor.over(replace(rows, shape=shape, strides=strides), 1, 1, 1, *block)


@triton.jit
def _load_rows(
    desc: tl.tensor, start: tl.tensor, end: tl.tensor, part: tl.tensor, col: tl.tensor
) -> tl.tensor:
    tile = desc.load([_WINDOW, end, part, _WINDOW - end + start, col])
    return tile.reshape(tile.shape[3], tile.shape[4])


@triton.jit
def _store_rows(
    desc: tl.tensor, start: tl.tensor, end: tl.tensor, part: tl.tensor, col: tl.tensor, tile: tl.tensor
) -> None:
    if desc is not None:
        block = tile.to(desc.dtype).reshape(1, 1, 1, tile.shape[0], tile.shape[1])
        desc.store([_WINDOW, end, part, _WINDOW - end + start, col], block)


@triton.jit
def _gate_epilogue(
    acc: tl.tensor, h_desc: tl.tensor, y_desc: tl.tensor, start_m: tl.tensor, end: tl.tensor,
    start_n: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    STRIP: tl.constexpr = acc.shape[1] // 2 // PIECES
    gates, ups = split_gate(acc.to(y_desc.dtype), INTERLEAVED)
    gates, ups = subtiles_of(gates, PIECES), subtiles_of(ups, PIECES)
    for piece in tl.static_range(PIECES):
        col, gate, up = start_n + piece * STRIP, gates[piece], ups[piece]
        if INTERLEAVED:
            left, right = subtiles_of(tl.interleave(gate, up), 2)
            _store_rows(h_desc, start_m, end, 0, 2 * col, left)
            _store_rows(h_desc, start_m, end, 0, 2 * col + STRIP, right)
        else:
            _store_rows(h_desc, start_m, end, 0, col, gate)
            _store_rows(h_desc, start_m, end, 1, col, up)
        _store_rows(y_desc, start_m, end, 0, col, gate_forward(gate, up, alpha, limit, up_offset, ACTIVATION))


@triton.jit
def _gate_backward_epilogue(
    acc: tl.tensor, weights: tl.tensor, h_desc: tl.tensor, y_desc: tl.tensor, dh_desc: tl.tensor,
    start_m: tl.tensor, end: tl.tensor, start_n: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    up_offset: tl.tensor, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, PIECES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """It gives the rows' dots of the accumulator and the activation. Columns past the end have a zero gate."""
    STRIP: tl.constexpr = acc.shape[1] // PIECES
    strips, dots = subtiles_of(acc, PIECES), tl.zeros([acc.shape[0]], tl.float32)
    for piece in tl.static_range(PIECES):
        col = start_n + piece * STRIP
        if INTERLEAVED:
            gate, up = split_gate(_load_rows(h_desc, start_m, end, 0, 2 * col), True)
        else:
            gate, up = _load_rows(h_desc, start_m, end, 0, col), _load_rows(h_desc, start_m, end, 1, col)
        y, dgate, dup = gate_backward(strips[piece] * weights, gate, up, alpha, limit, up_offset, ACTIVATION)
        dots += tl.sum(strips[piece] * y, 1)
        if INTERLEAVED:
            _store_rows(dh_desc, start_m, end, 0, 2 * col, tl.interleave(dgate, dup))
        else:
            _store_rows(dh_desc, start_m, end, 0, col, dgate)
            _store_rows(dh_desc, start_m, end, 1, col, dup)
        _store_rows(y_desc, start_m, end, 0, col, y * weights)
    return dots


@triton.jit(do_not_specialize=["n_rows"])
def persistent_ragged_m_kernel(
    a: tl.tensor, sources_ptr: tl.tensor, tiles_ptr: tl.tensor, b_desc: tl.tensor, bias_ptr: tl.tensor,
    row_weights_ptr: tl.tensor, h_desc: tl.tensor, y_desc: tl.tensor, dh_desc: tl.tensor, dots_ptr: tl.tensor,
    n_rows: tl.tensor, N: tl.tensor, K: tl.tensor, a_row_stride: tl.tensor,
    alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    B_TRANSPOSED: tl.constexpr, EVEN_K: tl.constexpr, INDEX: tl.constexpr, PIECES: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    """`a` is a pointer if it is gathered, and else a descriptor."""
    SIDES: tl.constexpr = 2 if EPILOGUE == "gate" else 1
    n_row_tiles, offs_k = tl.load(tiles_ptr), tl.arange(0, BLOCK_K)[None, :]
    store_tile = tl.program_id(0)  # as in matmul.py
    for tile in tl.range(
        tl.program_id(0), n_row_tiles * tl.cdiv(N, BLOCK_N), tl.num_programs(0), flatten=FLATTEN
    ):
        group, start_m, end, start_n = locate_tile(tiles_ptr, tile, n_row_tiles, N, BLOCK_N, GROUP_M)
        if sources_ptr is not None:
            rows = start_m + tl.arange(0, BLOCK_M)
            a_starts = tl.load(sources_ptr + rows, rows < end, -1).to(INDEX)[:, None] * a_row_stride
        acc = tl.zeros([BLOCK_M, SIDES * BLOCK_N], tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            start_k = step * BLOCK_K
            if sources_ptr is None:
                x = _load_rows(a, start_m, end, 0, start_k)
            else:
                mask = a_starts >= 0
                if not EVEN_K:
                    mask &= offs_k < K - start_k
                x = tl.load(a + (a_starts + start_k + offs_k), mask, 0.0)
            if EPILOGUE == "gate" and not INTERLEAVED:
                w = b_desc.load([group, 0, start_n, start_k]).reshape(2 * BLOCK_N, BLOCK_K).T
            else:
                w = load_block(
                    b_desc, group, start_k, SIDES * start_n, BLOCK_K, SIDES * BLOCK_N, B_TRANSPOSED
                )
            acc = tl.dot(x, w, acc)
        group, start_m, end, start_n = locate_tile(tiles_ptr, store_tile, n_row_tiles, N, BLOCK_N, GROUP_M)
        store_tile += tl.num_programs(0)
        if bias_ptr is not None:
            if EPILOGUE == "gate":
                cols, in_bias = gate_up_columns(start_n, N, BLOCK_N, INTERLEAVED)
            else:
                cols = start_n + tl.arange(0, BLOCK_N)[None, :]
                in_bias = cols < N
            acc += load_wide(bias_ptr + group * SIDES * N + cols, in_bias)
        if EPILOGUE == "gate":
            _gate_epilogue(
                acc, h_desc, y_desc, start_m, end, start_n, alpha, limit, up_offset, ACTIVATION, INTERLEAVED, PIECES
            )  # fmt: skip
        elif EPILOGUE == "gate_backward":
            offs_m = start_m + tl.arange(0, BLOCK_M)
            weights = tl.load(row_weights_ptr + offs_m, offs_m < end, 0.0)[:, None]
            dots = _gate_backward_epilogue(
                acc, weights, h_desc, y_desc, dh_desc, start_m, end, start_n,
                alpha, limit, up_offset, ACTIVATION, INTERLEAVED, PIECES,
            )  # fmt: skip
            if dots_ptr is not None:
                tl.store(dots_ptr + (start_n // BLOCK_N).to(INDEX) * n_rows + offs_m, dots, offs_m < end)
        else:
            strips = subtiles_of(acc, PIECES)
            for piece in tl.static_range(PIECES):
                _store_rows(y_desc, start_m, end, 0, start_n + piece * (BLOCK_N // PIECES), strips[piece])


@triton.jit
def _next_sources(
    sources_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    rows = start + tl.arange(0, BLOCK_K)
    return tl.load(sources_ptr + rows, rows < end, -1)


@triton.jit
def _gather(
    ptr: tl.tensor, sources: tl.tensor, stride: tl.tensor, start: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    cols = start + tl.arange(0, BLOCK)[None, :]
    return tl.load(
        ptr + (sources.to(INDEX)[:, None] * stride + cols), (sources[:, None] >= 0) & (cols < width), 0.0
    )


@triton.jit
def persistent_ragged_k_kernel(
    a: tl.tensor, a_sources_ptr: tl.tensor, b: tl.tensor, b_sources_ptr: tl.tensor, bounds_ptr: tl.tensor,
    y_desc: tl.tensor, n_tiles: tl.tensor, M: tl.tensor, N: tl.tensor, a_row_stride: tl.tensor,
    b_row_stride: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr, INDEX: tl.constexpr, PIECES: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    """At most one operand is gathered. That one is a pointer, and the other a descriptor.

    The tile loop and the K loop are flattened by hand, because each step loads the next step's sources.
    """
    sources_ptr = a_sources_ptr if b_sources_ptr is None else b_sources_ptr
    per_group, n_steps = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), 0
    for first in range(tl.program_id(0), n_tiles, 128 * tl.num_programs(0)):
        tiles = first + tl.arange(0, 128) * tl.num_programs(0)
        bounds, is_own = bounds_ptr + tiles // per_group, tiles < n_tiles
        steps = tl.cdiv(tl.load(bounds + 1, is_own, 0) - tl.load(bounds, is_own, 0), BLOCK_K)
        n_steps += tl.sum(tl.where(is_own, tl.maximum(steps, 1), 0), 0)
    tile, store_tile = tl.program_id(0), tl.program_id(0)
    group, start_m, start_n = swizzle_tile(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    start_k, end = tl.load(bounds_ptr + group), tl.load(bounds_ptr + group + 1)
    if sources_ptr is not None:
        sources = _next_sources(sources_ptr, start_k, end, BLOCK_K)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for _ in range(n_steps):
        if a_sources_ptr is None:
            left = _load_rows(a, start_k, end, 0, start_m)
        else:
            left = _gather(a, sources, a_row_stride, start_m, M, BLOCK_M, INDEX)
        if b_sources_ptr is None:
            right = _load_rows(b, start_k, end, 0, start_n)
        else:
            right = _gather(b, sources, b_row_stride, start_n, N, BLOCK_N, INDEX)
        start_k += BLOCK_K
        is_last = start_k >= end
        if is_last:
            tile = tl.minimum(tile + tl.num_programs(0), n_tiles - 1)
            group, start_m, start_n = swizzle_tile(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
            start_k, end = tl.load(bounds_ptr + group), tl.load(bounds_ptr + group + 1)
        if sources_ptr is not None:
            sources = _next_sources(sources_ptr, start_k, end, BLOCK_K)
        acc = tl.dot(left.T, right, acc)
        if is_last:
            matrix, row, col = swizzle_tile(store_tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
            store_tile += tl.num_programs(0)
            strips = subtiles_of(acc.to(y_desc.dtype), PIECES)
            for piece in tl.static_range(PIECES):
                strip = strips[piece].reshape(1, BLOCK_M, BLOCK_N // PIECES)
                y_desc.store([matrix, row, col + piece * (BLOCK_N // PIECES)], strip)
            acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)


class Persistent(Grouped):
    def bind_ragged_m(self, launch: Launch, config: Config, bind: Bind, gemm: RaggedM) -> Runner:
        arguments = self.ragged_m_arguments(launch, config, gemm)
        block_m, block_n, block_k = config.meta["BLOCK_M"], arguments["BLOCK_N"], config.meta["BLOCK_K"]
        strip, is_interleaved = block_n // config.meta["PIECES"], arguments["INTERLEAVED"]
        b, block = in_memory_order(gemm.b), (block_k, block_n * (2 if gemm.epilogue == "gate" else 1))
        if gemm.epilogue == "gate" and not is_interleaved:
            (groups, _, k), (group_stride, row_stride, _) = b.shape, b.strides
            halves = replace(
                b, shape=(groups, 2, gemm.n, k), strides=(group_stride, gemm.n * row_stride, row_stride, 1)
            )
            weights = Descriptor.over(halves, 1, 2, block_n, block_k)
        else:
            weights = Descriptor.over(b, 1, *(block[::-1] if is_transposed(gemm.b) else block))
        h_strip = strip * (2 if is_interleaved and gemm.epilogue == "gate_backward" else 1)
        h, dh = (
            _ragged(each, block_m, h_strip, parts=1 if is_interleaved else 2) for each in (gemm.h, gemm.dh)
        )
        described = replace(
            gemm,
            a=gemm.a if gemm.sources else _ragged(gemm.a, block_m, block_k),
            b=weights,
            h=h,
            y=_ragged(gemm.y, block_m, strip),
            dh=dh,
        )
        grid = self.ragged_m_grid(launch, config, gemm)
        return bind(
            persistent_ragged_m_kernel,
            grid,
            described.tensors,
            **arguments,
            B_TRANSPOSED=is_transposed(gemm.b),
        )

    def bind_ragged_k(self, launch: Launch, config: Config, bind: Bind, gemm: RaggedK) -> Runner:
        arguments, (block_m, block_n) = (
            self.ragged_k_arguments(launch, config, gemm),
            self.tile(launch, config),
        )
        described = replace(
            gemm,
            a=gemm.a if gemm.a_sources else _ragged(gemm.a, config.meta["BLOCK_K"], block_m),
            b=gemm.b if gemm.b_sources else _ragged(gemm.b, config.meta["BLOCK_K"], block_n),
            y=Descriptor.over(gemm.y, 1, block_m, block_n // config.meta["PIECES"]),
        )
        grid, _ = limited_grid(launch, config, arguments["n_tiles"])
        return bind(persistent_ragged_k_kernel, grid, described.tensors, **arguments)
