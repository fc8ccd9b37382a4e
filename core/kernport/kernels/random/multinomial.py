"""multinomial, by the fixed-point sums and the exponential race that its spec describes."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernport.kernels.random import philox, runs
from kernport.kernels.rows import index_type, limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div, next_power_of_two

# That of NaN and infinity. A negative weight gets it too.
_INVALID_EXPONENT = tl.constexpr(255)
# A sample's words and 64-bit sums take as much room as this many weights.
_SAMPLE_COST = 8


@triton.jit
def split(weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The integer mantissas and the exponents of the weights in fp32."""
    signed = weights.to(tl.float32).to(tl.int32, bitcast=True)
    bits = signed & (2**31 - 1)
    exponents = tl.maximum(bits >> 23, 1)
    return bits - ((exponents - 1) << 23), tl.where((signed < 0) & (bits > 0), _INVALID_EXPONENT, exponents)


@triton.jit
def load_groups(
    rows_ptr: tl.tensor, groups: tl.tensor, width: tl.tensor, col_stride: tl.tensor,
    GROUP: tl.constexpr, ANY_MASKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One group's weights in each row of the tile, in units of its largest exponent; and that exponent."""
    cols = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if ANY_MASKS:
        weights = tl.load(rows_ptr[:, None] + cols * col_stride, cols < width, 0.0)
    else:
        weights = tl.load(rows_ptr[:, None] + tl.minimum(cols, width - 1) * col_stride)
        weights = tl.where(cols < width, weights.to(tl.float32), 0.0)
    mantissas, exponents = split(weights)
    largest = tl.max(exponents, 1)
    return mantissas >> tl.minimum(largest[:, None] - exponents, 31), largest


@triton.jit(do_not_specialize=["n_tiles", "count", "n_groups"])
def weigh_groups(
    x_ptr: tl.tensor, packed_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, count: tl.tensor, n_groups: tl.tensor,
    width: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    BLOCK_GROUPS: tl.constexpr, GROUP: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Stores each group's sum, with its exponent in the upper half, and sets `valid` for the next pass."""
    if tl.program_id(0) == 0:
        tl.store(valid_ptr, 1)
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        index = pick_tile(turn, n_tiles, False, INDEX) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        inside = tl.minimum(index, count - 1)
        rows_ptr = x_ptr + inside // n_groups * row_stride
        weights, exponents = load_groups(rows_ptr, inside % n_groups, width, col_stride, GROUP, ANY_MASKS)
        tl.store(packed_ptr + index, (exponents.to(tl.int64) << 32) + tl.sum(weights, 1), index < count)


@triton.jit
def aligned_sums(
    pointers: tl.tensor, mask: tl.tensor, largest: tl.tensor, GUARD_BITS: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """The groups' sums in units of their row's largest exponent."""
    packed = tl.load(pointers, mask, 0)
    shifts = tl.minimum(largest - (packed >> 32).to(tl.int32), 63).to(tl.int64)
    return packed.to(tl.int32).to(tl.int64) << GUARD_BITS >> shifts


@triton.jit
def fraction_of(totals: tl.tensor, low_words: tl.tensor, high_words: tl.tensor) -> tl.tensor:
    """A uniform integer below each total, from 64 random bits."""
    targets = philox.scaled_down(tl.zeros(totals.shape, tl.uint64), low_words, totals >> 32, totals)
    return philox.scaled_down(targets, high_words, totals >> 32, totals).to(tl.int64, bitcast=True)


@triton.jit
def pick_classes(
    rows_ptr: tl.tensor, groups: tl.tensor, low_words: tl.tensor, high_words: tl.tensor,
    width: tl.tensor, col_stride: tl.tensor, GROUP: tl.constexpr, ANY_MASKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights, _ = load_groups(rows_ptr, groups, width, col_stride, GROUP, ANY_MASKS)
    targets = fraction_of(tl.sum(weights, 1).to(tl.int64), low_words, high_words).to(tl.int32)
    passed = tl.sum((tl.cumsum(weights, 1) <= targets[:, None]).to(tl.int32), 1)
    return tl.minimum(groups * GROUP + passed, width - 1)  # only an invalid row gets past its last class


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "n_groups"])
def scan_groups(
    x_ptr: tl.tensor, seed_ptr: tl.tensor, packed_ptr: tl.tensor,
    sums_ptr: tl.tensor, y_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_groups: tl.tensor,
    width: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr, GUARD_BITS: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Checks each row. It stores the groups' running `sums` for `search`, or draws a row's one sample."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        rows = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        cols, is_row = tl.arange(0, BLOCK_N)[None, :], rows[:, None] < n_rows
        offsets = rows[:, None] * n_groups + cols
        largest = tl.zeros([BLOCK_ROWS], tl.int32)
        for start in range(0, n_groups, BLOCK_N):
            packed = tl.load(packed_ptr + start + offsets, is_row & (start + cols < n_groups), 0)
            largest = tl.maximum(largest, tl.max((packed >> 32).to(tl.int32), 1))
        totals = tl.zeros([BLOCK_ROWS], tl.int64)
        for start in range(0, n_groups, BLOCK_N):
            mask = is_row & (start + cols < n_groups)
            sums = aligned_sums(packed_ptr + start + offsets, mask, largest[:, None], GUARD_BITS)
            if sums_ptr is not None:
                tl.store(sums_ptr + start + offsets, totals[:, None] + tl.cumsum(sums, 1), mask)
            totals += tl.sum(sums, 1)
        if tl.max((((largest == _INVALID_EXPONENT) | (totals == 0)) & (rows < n_rows)).to(tl.int32)) != 0:
            tl.store(valid_ptr, 0)
        if y_ptr is not None:
            first, second, third, fourth = philox.draw(seed_ptr, tile, 0, 4 * BLOCK_ROWS)
            left, groups = fraction_of(totals, first, second), tl.zeros([BLOCK_ROWS], tl.int32)
            for start in range(0, n_groups, BLOCK_N):
                mask = is_row & (start + cols < n_groups)
                sums = aligned_sums(packed_ptr + start + offsets, mask, largest[:, None], GUARD_BITS)
                groups += tl.sum((tl.cumsum(sums, 1) <= left[:, None]).to(tl.int32), 1)
                left -= tl.sum(sums, 1)
            classes = pick_classes(
                x_ptr + tl.minimum(rows, n_rows - 1) * row_stride, tl.minimum(groups, n_groups - 1).to(INDEX),
                third, fourth, width, col_stride, GROUP, ANY_MASKS,
            )  # fmt: skip
            tl.store(y_ptr + rows[:, None], classes[:, None], is_row)


@triton.jit(do_not_specialize=["n_tiles", "count", "num_samples", "n_groups", "n_steps"])
def search(
    x_ptr: tl.tensor, seed_ptr: tl.tensor, sums_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, count: tl.tensor, num_samples: tl.tensor, n_groups: tl.tensor, n_steps: tl.tensor,
    width: tl.tensor, row_stride: tl.tensor, col_stride: tl.tensor,
    BLOCK_GROUPS: tl.constexpr, GROUP: tl.constexpr,
    ANY_MASKS: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each sample has one counter's words: two for a binary search of the groups, and two for its class."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        index = tile * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        rows = tl.minimum(index, count - 1) // num_samples
        first, second, third, fourth = philox.draw(seed_ptr, tile, 0, 4 * BLOCK_GROUPS)
        targets = fraction_of(tl.load(sums_ptr + rows * n_groups + (n_groups - 1)), first, second)
        groups = tl.zeros([BLOCK_GROUPS], INDEX)
        for step in range(n_steps):
            probes = tl.minimum(groups + (1 << (n_steps - 1 - step)), n_groups - 1)
            groups = tl.where(tl.load(sums_ptr + rows * n_groups + (probes - 1)) <= targets, probes, groups)
        rows_ptr = x_ptr + rows * row_stride
        classes = pick_classes(rows_ptr, groups, third, fourth, width, col_stride, GROUP, ANY_MASKS)
        tl.store(y_ptr + index, classes, index < count)


@triton.jit(do_not_specialize=runs.VARY_WITH_SIZE)
def race_keys(
    x_ptr: tl.tensor, seed_ptr: tl.tensor, y_ptr: tl.tensor,
    n_tiles: tl.tensor, count: tl.tensor, width: tl.tensor, x_r0: tl.tensor, x_c0: tl.tensor,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        tile = pick_tile(turn, n_tiles, False, INDEX)
        index, is_full = tile * BLOCK + tl.arange(0, BLOCK)[None, :], (tile + 1) * BLOCK <= count
        offsets = runs.run_offsets(
            index, width, None, None, None, None, x_r0, None, None, x_c0, None, None, VECTOR
        )
        mantissas, exponents = split(runs.load_run(x_ptr + offsets, index, count, is_full))
        quotients = mantissas.to(tl.float32) / philox.exponentials(
            philox.random_words(seed_ptr, tile, 0, BLOCK)
        )
        keys = (quotients.to(tl.int32, bitcast=True) >> 1) + (exponents << 22)
        runs.store_run(y_ptr + index, tl.where(mantissas > 0, keys, 0), index, count, is_full)


class _Grouped(runs.Runs):
    def default_block(self, launch: Launch) -> int:
        return 2048


class InverseCdf(_Grouped):
    """Reads the weights once, and one group again for each sample. It writes only a sum for each group."""

    def cannot(self, launch: Launch) -> str | None:
        return "it draws with replacement" if launch.scalars["races"] else None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        y, (sums, arguments) = launch.tensor("y"), _groups(launch, config)
        if launch.scalars["num_samples"] == 1:
            draw = _bind_scan(launch, config, bind, None, y)
            return lambda x, seed, y, valid: draw(x, seed, None, y, valid)
        scan, new_sums = _bind_scan(launch, config, bind, sums, None), bind.allocator(sums)
        count = arguments["n_rows"] * launch.scalars["num_samples"]
        grid, loop = limited_grid(launch, config, ceil_div(count, arguments["BLOCK_GROUPS"]))
        tensors = [launch.tensor("x"), launch.tensor("seed"), sums, y]
        n_steps = (arguments["n_groups"] - 1).bit_length()
        search_all = bind(search, grid, tensors, **arguments, **loop, count=count, n_steps=n_steps)

        def run(x: Any, seed: Any, y: Any, valid: Any) -> None:
            scan(x, seed, running := new_sums(), None, valid)
            search_all(x, seed, running, y)

        return run


class Race(_Grouped):
    """Reads the weights once to check the rows and once for the keys, which it writes for `topk`."""

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.scalars["races"] else "a search is cheaper for this call"

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        check = _bind_scan(launch, config, bind, None, None)
        tensors = [launch.tensor(name) for name in ("x", "seed", "y")]
        write_keys = self.bind_runs(launch, config, bind, race_keys, tensors, ("x",))

        def run(x: Any, seed: Any, y: Any, valid: Any) -> None:
            check(x, seed, None, None, valid)
            write_keys(x, seed, y)

        return run


def _groups(launch: Launch, config: Config) -> tuple[TensorInfo, dict[str, Any]]:
    """The layout of a sum for each group, and the arguments that the launches share."""
    x, group = launch.tensor("x"), launch.scalars["GROUP"]
    (n_rows, width), (row_stride, col_stride) = (1, *x.shape)[-2:], (0, *x.strides)[-2:]
    n_groups = ceil_div(width, group)
    return TensorInfo.dense([n_rows, n_groups], torch.int64), {
        **launch.scalars,
        "n_rows": n_rows,
        "n_groups": n_groups,
        "width": width,
        "row_stride": row_stride,
        "col_stride": col_stride,
        "BLOCK_GROUPS": max(config.meta["BLOCK"] // max(group, _SAMPLE_COST), 1),
        "ANY_MASKS": launch.profile.any_masks,
        "INDEX": index_type(launch),
    }


def _bind_scan(
    launch: Launch, config: Config, bind: Bind, sums: TensorInfo | None, y: TensorInfo | None
) -> Runner:
    """`weigh_groups` and then `scan_groups`. The runner takes `x, seed, sums, y, valid`."""
    x, seed, valid = (launch.tensor(name) for name in ("x", "seed", "valid"))
    packed, arguments = _groups(launch, config)
    n_rows, n_groups = packed.shape
    grid, loop = limited_grid(launch, config, ceil_div(n_rows * n_groups, arguments["BLOCK_GROUPS"]))
    weigh = bind(weigh_groups, grid, [x, packed, valid], **arguments, **loop, count=n_rows * n_groups)
    elements = max(config.meta["BLOCK"] // 2, 1)  # of 8 bytes
    block_n = min(elements, next_power_of_two(n_groups))
    block_rows = min(elements // block_n, arguments["BLOCK_GROUPS"])
    grid, loop = limited_grid(launch, config, ceil_div(n_rows, block_rows))
    tensors = [x, seed, packed, sums, y, valid]
    scan = bind(scan_groups, grid, tensors, **arguments, **loop, BLOCK_ROWS=block_rows, BLOCK_N=block_n)
    new_packed = bind.allocator(packed)

    def run(x: Any, seed: Any, sums: Any, y: Any, valid: Any) -> None:
        weigh(x, packed := new_packed(), valid)
        scan(x, seed, packed, sums, y, valid)

    return run
