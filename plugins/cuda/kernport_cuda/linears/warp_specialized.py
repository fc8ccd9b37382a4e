"""A persistent GEMM with the gate as its epilogue, in Gluon. Three groups of warps run side by side:

- One warp issues the TMA loads, through a ring of `STAGES` buffers.
- Eight run the tensor cores. They hand a finished tile over in shared memory, and start the next.
- Three take that tile through the gate, to and from global memory, each 8 rows at a time.

So the tensor cores never wait for the epilogue's loads and stores, which take a third as long as the GEMM.
Twelve warps are the most with enough registers for a 64 x 256 `wgmma`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kernport.kernels.gated import share_and_slope
from kernport.kernels.matmul.tiled import swizzle_tile
from kernport_cuda.linears.segmented import BLOCK_K, BLOCK_M, BLOCK_N, GROUP_M

# The second names are Triton 3.6's.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_view = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

STAGES = gl.constexpr(3)
HALF_N = gl.constexpr(BLOCK_N.value // 2)
_STRIP_ROWS = gl.constexpr(8)
_STRIPS = gl.constexpr(BLOCK_M.value // _STRIP_ROWS.value)
_SPLIT = gl.constexpr(11)
"""A partition's warps are a power of two, so two take this many strips of a tile, and one the others."""
_WARP_COLUMNS = gl.constexpr(64)
"""Of a unit, the part of a strip that is in registers at once: two 16-byte vectors a thread."""
_ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BLOCK_N.value, 16]))
_HANDOVER = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def _count_tiles(M: tl.tensor, N: tl.tensor, TILE_N: gl.constexpr) -> tl.tensor:
    return gl.cdiv(M, BLOCK_M) * gl.cdiv(N, TILE_N)


@gluon.jit
def _load_warp(
    products: tl.tuple, depths: tl.tuple, M: tl.tensor, N: tl.tensor, ring: tl.tuple, TILE_N: gl.constexpr
) -> None:  # fmt: skip
    """A forward's product has gate's and up's weights, and the K at which up's starts."""
    a_ring, b_ring, filled, emptied = ring
    count = 0
    for tile in range(gl.program_id(0), _count_tiles(M, N, TILE_N), gl.num_programs(0)):
        _, start_m, start_n = swizzle_tile(tile, M, N, BLOCK_M, TILE_N, GROUP_M)
        for at in gl.static_range(len(products)):
            product = products[at]
            for start_k in range(0, depths[at], BLOCK_K):
                stage = count % STAGES
                mbarrier.wait(emptied.index(stage), (count // STAGES & 1) ^ 1)
                barrier, b = filled.index(stage), b_ring.index(stage)
                mbarrier.expect(barrier, (BLOCK_M + BLOCK_N) * BLOCK_K * 2)
                _tma_load(product[0], [start_m, start_k], barrier, a_ring.index(stage))
                if TILE_N == BLOCK_N:
                    _tma_load(product[1], [start_k, start_n], barrier, b)
                else:
                    up_k = start_k - product[3]
                    _tma_load(product[1], [start_n, start_k], barrier, b.slice(0, HALF_N))
                    _tma_load(product[2], [start_n, up_k], barrier, b.slice(HALF_N, HALF_N))
                count += 1


@gluon.jit
def _mma_warps(
    steps: tl.tensor, M: tl.tensor, N: tl.tensor, ring: tl.tuple, handover: tl.tuple, TILE_N: gl.constexpr
) -> None:
    a_ring, b_ring, filled, emptied = ring
    strips, is_full, is_free = handover
    count, phase = 0, 1
    for _ in range(gl.program_id(0), _count_tiles(M, N, TILE_N), gl.num_programs(0)):
        acc = hopper.warpgroup_mma_init(gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _ACCUMULATOR))
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(filled.index(stage), count // STAGES & 1)
            b = b_ring.index(stage) if TILE_N == BLOCK_N else b_ring.index(stage).permute([1, 0])
            acc = hopper.warpgroup_mma(a_ring.index(stage), b, acc, is_async=True)
            acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))  # the step before
            mbarrier.arrive(emptied.index((count + (STAGES - 1)) % STAGES), pred=step > 0)
            count += 1
        result = hopper.warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(emptied.index((count + (STAGES - 1)) % STAGES))
        mbarrier.wait(is_free, phase)
        _view(strips, strips.dtype, [BLOCK_M, BLOCK_N], _HANDOVER).store(result.to(strips.dtype))
        mbarrier.arrive(is_full)
        phase ^= 1


@gluon.constexpr_function
def _unit_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4 // warps, 8 * warps], [warps, 1], [1, 0])


@gluon.jit
def _read_unit(strips: tl.tensor, strip: tl.tensor, UNIT: gl.constexpr) -> tl.tensor:
    COLUMNS: gl.constexpr = _WARP_COLUMNS * gl.num_warps()
    return strips.index(strip).slice(UNIT * COLUMNS, COLUMNS, 1).load(_unit_layout(gl.num_warps()))


@gluon.jit
def _locate_unit(
    tile: tl.tuple, strip: tl.tensor, UNIT: gl.constexpr, INDEX: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its offsets and its mask. `tile` is the first row and column, and the end of each."""
    start_m, start_n, end_m, N = tile
    COLUMNS: gl.constexpr = _WARP_COLUMNS * gl.num_warps()
    LAYOUT: gl.constexpr = _unit_layout(gl.num_warps())
    rows = start_m + strip * _STRIP_ROWS + gl.arange(0, _STRIP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    cols = start_n + UNIT * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    width = N // 8 * 8  # it is, and so the compiler knows
    return rows.to(INDEX) * width + cols, (rows < end_m) & (cols < width)


@gluon.jit
def _activate(x: tl.tensor, ACTIVATION: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """It and its derivative. So few warps are short of issue slots, and half precision needs no more."""
    if ACTIVATION == "silu":
        denominator = 1 + gl.exp2(x * -1.4426950408889634)
        share = gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], gl.float32, True, 1
        )
        return x * share, share + x * share * (1 - share)
    else:
        share, slope = share_and_slope(x, ACTIVATION)
        return x * share, share + x * slope


@gluon.jit
def _gate(
    pointers: tl.tuple, strips: tl.tensor, is_full: tl.tensor, phase: tl.tensor, tile: tl.tuple,
    FIRST: gl.constexpr, END: gl.constexpr, ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    UNITS: gl.constexpr = HALF_N // (_WARP_COLUMNS * gl.num_warps())
    mbarrier.wait(is_full, phase)
    for strip in range(FIRST, END):
        for unit in gl.static_range(UNITS):
            offsets, mask = _locate_unit(tile, strip, unit, INDEX)
            gate, up = _read_unit(strips, strip, unit), _read_unit(strips, strip, UNITS + unit)
            if len(pointers) > 1:
                gl.store(pointers[1] + offsets, gate, mask)
                gl.store(pointers[2] + offsets, up, mask)
            activation, _ = _activate(gate.to(gl.float32), ACTIVATION)
            gl.store(pointers[0] + offsets, activation * up.to(gl.float32), mask)


@gluon.jit
def _load_unit(
    pointers: tl.tuple, tile: tl.tuple, strip: tl.tensor, UNIT: gl.constexpr, INDEX: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets, mask = _locate_unit(tile, strip, UNIT, INDEX)
    return gl.load(pointers[0] + offsets, mask), gl.load(pointers[1] + offsets, mask)


@gluon.jit
def _gate_backward(
    pointers: tl.tuple, strips: tl.tensor, is_full: tl.tensor, phase: tl.tensor, tile: tl.tuple,
    FIRST: gl.constexpr, END: gl.constexpr, ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    """No other warp hides the latency of `gate` and `up`, so each unit is loaded a strip ahead."""
    UNITS: gl.constexpr = BLOCK_N // (_WARP_COLUMNS * gl.num_warps())
    loaded = ()  # type: tl.tuple
    for unit in gl.static_range(UNITS):
        loaded = loaded + _load_unit(pointers, tile, FIRST, unit, INDEX)
    mbarrier.wait(is_full, phase)
    for strip in range(FIRST, END):
        ahead = ()  # type: tl.tuple
        for unit in gl.static_range(UNITS):
            dy, up = _read_unit(strips, strip, unit).to(gl.float32), loaded[2 * unit + 1].to(gl.float32)
            offsets, mask = _locate_unit(tile, strip, unit, INDEX)
            activation, derivative = _activate(loaded[2 * unit].to(gl.float32), ACTIVATION)
            if len(pointers) > 4:
                gl.store(pointers[4] + offsets, activation * up, mask)
            gl.store(pointers[2] + offsets, dy * (up * derivative), mask)
            gl.store(pointers[3] + offsets, dy * activation, mask)
            ahead = ahead + _load_unit(pointers, tile, strip + 1, unit, INDEX)
        loaded = ahead


@gluon.jit
def _epilogue_warps(
    pointers: tl.tuple, M: tl.tensor, N: tl.tensor, handover: tl.tuple, FIRST: gl.constexpr,
    END: gl.constexpr, TILE_N: gl.constexpr, ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    """For those strips of each tile."""
    strips, is_full, is_free = handover
    phase = 0
    for number in range(gl.program_id(0), _count_tiles(M, N, TILE_N), gl.num_programs(0)):
        _, start_m, start_n = swizzle_tile(number, M, N, BLOCK_M, TILE_N, GROUP_M)
        tile = start_m, start_n, gl.minimum(start_m + END * _STRIP_ROWS, M), N
        if TILE_N == BLOCK_N:
            _gate_backward(pointers, strips, is_full, phase, tile, FIRST, END, ACTIVATION, INDEX)
        else:
            _gate(pointers, strips, is_full, phase, tile, FIRST, END, ACTIVATION, INDEX)
        mbarrier.arrive(is_free)
        phase ^= 1


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def _gemm(
    products: tl.tuple, depths: tl.tuple, pointers: tl.tuple, M: tl.tensor, N: tl.tensor, steps: tl.tensor,
    TILE_N: gl.constexpr, ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    a, b = products[0][0], products[0][1]
    a_ring = gl.allocate_shared_memory(a.dtype, [STAGES, BLOCK_M, BLOCK_K], a.layout)
    if TILE_N == BLOCK_N:
        b_ring = gl.allocate_shared_memory(a.dtype, [STAGES, BLOCK_K, BLOCK_N], b.layout)
    else:
        b_ring = gl.allocate_shared_memory(a.dtype, [STAGES, BLOCK_N, BLOCK_K], b.layout)
    strips = gl.allocate_shared_memory(a.dtype, [_STRIPS, _STRIP_ROWS, BLOCK_N], _HANDOVER)
    ring = a_ring, b_ring, _barriers(STAGES, 1), _barriers(STAGES, 1)
    flags = _barriers(1, 1), _barriers(1, 2)
    handover = strips, flags[0].index(0), flags[1].index(0)
    gl.warp_specialize(
        [
            (_mma_warps, (steps, M, N, ring, handover, TILE_N)),
            (_epilogue_warps, (pointers, M, N, handover, 0, _SPLIT, TILE_N, ACTIVATION, INDEX)),
            (_epilogue_warps, (pointers, M, N, handover, _SPLIT, _STRIPS, TILE_N, ACTIVATION, INDEX)),
            (_load_warp, (products, depths, M, N, ring, TILE_N)),
        ],
        [2, 1, 1],
        [168, 168, 40],
    )


@gluon.jit(do_not_specialize=["M", "N", "K", "rank", "gate_rank", "steps"])
def gate_up_kernel(
    x: tl.tensor, gate_weight: tl.tensor, up_weight: tl.tensor, rows: tl.tensor, gate_b: tl.tensor,
    up_b: tl.tensor, y_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, rank: tl.tensor, gate_rank: tl.tensor, steps: tl.tensor,
    ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    """A tile's halves are gate's and up's columns. TMA fills each B with zeros where the other's rows are."""
    products = ((x, gate_weight, up_weight, gl.to_tensor(0)),)  # type: tl.tuple
    if rows is not None:
        products = products + ((rows, gate_b, up_b, gate_rank),)
    pointers = (y_ptr,) if gate_ptr is None else (y_ptr, gate_ptr, up_ptr)
    _gemm(products, (K, rank), pointers, M, N, steps, HALF_N, ACTIVATION, INDEX)


@gluon.jit(do_not_specialize=["M", "N", "K", "rank", "steps"])
def down_dgrad_kernel(
    dy: tl.tensor, weight: tl.tensor, drows: tl.tensor, lora_a: tl.tensor, gate_ptr: tl.tensor,
    up_ptr: tl.tensor, dgate_ptr: tl.tensor, dup_ptr: tl.tensor, y_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, rank: tl.tensor, steps: tl.tensor,
    ACTIVATION: gl.constexpr, INDEX: gl.constexpr,
) -> None:  # fmt: skip
    products = ((dy, weight),) if drows is None else ((dy, weight), (drows, lora_a))
    pointers = (gate_ptr, up_ptr, dgate_ptr, dup_ptr)  # type: tl.tuple
    if y_ptr is not None:
        pointers = pointers + (y_ptr,)
    _gemm(products, (K, rank), pointers, M, N, steps, BLOCK_N, ACTIVATION, INDEX)
