"""multinomial, by the fixed-point sums and the exponential race that its spec describes."""

from collections.abc import Callable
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


@triton.jit(do_not_specialize=["n_tiles", "n_rows", "n_groups"])
def accumulate_groups(
    packed_ptr: tl.tensor, sums_ptr: tl.tensor, valid_ptr: tl.tensor,
    n_tiles: tl.tensor, n_rows: tl.tensor, n_groups: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, GUARD_BITS: tl.constexpr,
    INDEX: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """Turns each row's group sums into running sums, and checks the row."""
    for turn in range(count_turns(n_tiles, PERSISTENT)):
        rows = pick_tile(turn, n_tiles, False, INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        largest = tl.zeros([BLOCK_ROWS, 1], tl.int32)
        for start in range(0, n_groups, BLOCK_N):
            cols = start + tl.arange(0, BLOCK_N)[None, :]
            packed = tl.load(packed_ptr + rows * n_groups + cols, (rows < n_rows) & (cols < n_groups), 0)
            largest = tl.maximum(largest, tl.max((packed >> 32).to(tl.int32), 1)[:, None])
        total = tl.zeros([BLOCK_ROWS, 1], tl.int64)
        for start in range(0, n_groups, BLOCK_N):
            cols = start + tl.arange(0, BLOCK_N)[None, :]
            mask = (rows < n_rows) & (cols < n_groups)
            packed = tl.load(packed_ptr + rows * n_groups + cols, mask, 0)
            shifts = tl.minimum(largest - (packed >> 32).to(tl.int32), 63).to(tl.int64)
            sums = packed.to(tl.int32).to(tl.int64) << GUARD_BITS >> shifts
            tl.store(sums_ptr + rows * n_groups + cols, total + tl.cumsum(sums, 1), mask)
            total += tl.sum(sums, 1)[:, None]
        if tl.max((((largest == _INVALID_EXPONENT) | (total == 0)) & (rows < n_rows)).to(tl.int32)) != 0:
            tl.store(valid_ptr, 0)


@triton.jit
def fraction_of(totals: tl.tensor, low_words: tl.tensor, high_words: tl.tensor) -> tl.tensor:
    """A uniform integer below each total, from 64 random bits."""
    targets = philox.scaled_down(tl.zeros(totals.shape, tl.uint64), low_words, totals >> 32, totals)
    return philox.scaled_down(targets, high_words, totals >> 32, totals).to(tl.int64, bitcast=True)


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
        weights, _ = load_groups(x_ptr + rows * row_stride, groups, width, col_stride, GROUP, ANY_MASKS)
        in_group = fraction_of(tl.sum(weights, 1).to(tl.int64), third, fourth).to(tl.int32)
        passed = tl.sum((tl.cumsum(weights, 1) <= in_group[:, None]).to(tl.int32), 1)
        # Only an invalid row gets past its last class.
        tl.store(y_ptr + index, tl.minimum(groups * GROUP + passed, width - 1), index < count)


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


class InverseCdf(runs.Runs):
    """Reads the weights once, and one group again for each sample. It writes only a sum for each group."""

    def cannot(self, launch: Launch) -> str | None:
        return "it draws with replacement" if launch.scalars["races"] else None

    def default_block(self, launch: Launch) -> int:
        return 2048

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        accumulate, sums, arguments = _bind_sums(launch, config, bind)
        count = sums.shape[0] * launch.scalars["num_samples"]
        grid, loop = limited_grid(launch, config, ceil_div(count, arguments["BLOCK_GROUPS"]))
        tensors = [launch.tensor("x"), launch.tensor("seed"), sums, launch.tensor("y")]
        n_steps = (sums.shape[1] - 1).bit_length()
        run = bind(search, grid, tensors, **arguments, **loop, count=count, n_steps=n_steps)
        return lambda x, seed, y, valid: run(x, seed, accumulate(x, valid), y)


class Race(runs.Runs):
    """Reads the weights once to check the rows and once for the keys, which it writes for `topk`."""

    def cannot(self, launch: Launch) -> str | None:
        return None if launch.scalars["races"] else "a search is cheaper for this call"

    def default_block(self, launch: Launch) -> int:
        return 2048

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        check, _, _ = _bind_sums(launch, config, bind)
        tensors = [launch.tensor(name) for name in ("x", "seed", "y")]
        write_keys = self.bind_runs(launch, config, bind, race_keys, tensors, ("x",))

        def run(x: Any, seed: Any, y: Any, valid: Any) -> None:
            check(x, valid)
            write_keys(x, seed, y)

        return run


def _bind_sums(
    launch: Launch, config: Config, bind: Bind
) -> tuple[Callable[[Any, Any], Any], TensorInfo, dict[str, Any]]:
    """The function from `x` and `valid` to the groups' running sums; their layout; and the arguments."""
    x, valid, group, block = (
        launch.tensor("x"),
        launch.tensor("valid"),
        launch.scalars["GROUP"],
        config.meta["BLOCK"],
    )
    (n_rows, width), (row_stride, col_stride) = (1, *x.shape)[-2:], (0, *x.strides)[-2:]
    n_groups = ceil_div(width, group)
    sums = TensorInfo.dense([n_rows, n_groups], torch.int64)
    arguments = {
        **launch.scalars,
        "n_rows": n_rows,
        "n_groups": n_groups,
        "width": width,
        "row_stride": row_stride,
        "col_stride": col_stride,
        "BLOCK_GROUPS": max(block // group, 1),
        "ANY_MASKS": launch.profile.any_masks,
        "INDEX": index_type(launch),
    }
    count = n_rows * n_groups
    grid, loop = limited_grid(launch, config, ceil_div(count, arguments["BLOCK_GROUPS"]))
    weigh = bind(weigh_groups, grid, [x, sums, valid], **arguments, **loop, count=count)
    elements = max(block // 2, 1)  # of 8 bytes
    block_n = min(elements, next_power_of_two(n_groups))
    grid, loop = limited_grid(launch, config, ceil_div(n_rows, elements // block_n))
    tile = {"BLOCK_ROWS": elements // block_n, "BLOCK_N": block_n}
    scan = bind(accumulate_groups, grid, [sums, sums, valid], **arguments, **loop, **tile)
    new_sums = bind.allocator(sums)

    def accumulate(x: Any, valid: Any) -> Any:
        packed, running = new_sums(), new_sums()
        weigh(x, packed, valid)
        scan(packed, running, valid)
        return running

    return accumulate, sums, arguments
