"""The host side of the merge sort, for sort and topk."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.rows import count_rows, elements_that_fit, limited_grid, row_arguments, tile_grid
from kernport.kernels.sorting.passes import chunk_minima, merge_runs, sort_tiles
from kernport.records import Bind, Config, Footprint, Launch, Runner, Schedule, TensorInfo
from kernport.tuning import powers_of_two
from kernport.tuning.sizes import ceil_div, clamp_to_power_of_two, next_power_of_two

_PROBES = 16
_SHORT_COLUMNS = 2**16
"""As many as a 32-bit word can tell apart."""


class Merged(Schedule):
    """A merge sort. A row that fits a tile is read once and written once.

    A longer one takes log2(width / BLOCK) more passes, each of which reads and writes a word per element.
    """

    config_keys = powers_of_two("BLOCK")

    def per_thread(self, launch: Launch) -> int:
        """Elements. Beyond these, a level of the network costs more than a merge pass."""
        return 8 if launch.tensor("indices").shape[2] <= 256 else 16

    def configs(self, launch: Launch) -> list[Config]:
        """One warp, because a stage between warps costs more than a whole merge pass."""
        model = launch.memory_model
        one = Config(meta={"BLOCK": 1, "PROGRAMS_PER_CORE": model.grid_cap}, num_warps=1)
        wanted = self.per_thread(launch) * launch.profile.warp_size if model.has_threads else 1024
        return [one.with_meta(BLOCK=elements_that_fit(launch, one, wanted))]

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        rows = ceil_div(count_rows(launch), launch.profile.cores)
        return {"BLOCK": rows * next_power_of_two(launch.sizes["width"])}

    def inner_axis(self, launch: Launch) -> str | None:
        return "BLOCK"

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return _tile(launch, config.meta["BLOCK"], launch.sizes["width"])

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        elements, itemsize = config.meta["BLOCK"], launch.tensor("x").dtype.itemsize
        return launch.memory_model.footprint(
            held=(12 if _is_paired(launch) else 8) * elements,
            live=4 * elements,
            intermediates=640 * elements,
            loaded=itemsize * elements,
            stored=(itemsize + 8) * elements,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sort = bind_sort(launch, config, bind)
        return lambda x, values, indices: sort(x, None, values, indices)


class Filtered(Merged):
    """topk of few among many. The best k elements lie in the k chunks whose own best elements are best.

    One pass reads the input for those. Then two small sorts, each of about sqrt(k * width) elements a row,
    pick the k chunks and the k elements among them.
    """

    def cannot(self, launch: Launch) -> str | None:
        width, k = launch.sizes["width"], launch.sizes["k"]
        if width < max(16 * k, 64):
            return "a filter would drop too little"
        is_small = width <= 256 and count_rows(launch) * width < 8192 * launch.profile.cores
        return "one launch costs less than three" if is_small else None

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        x, (groups, rows, width, k) = launch.tensor("x"), launch.sizes.values()
        # The pass over the input holds no network, and so has room for a larger tile.
        block_rows, block_n = _tile(launch, 4 * config.meta["BLOCK"], width)
        chunk = min(1 << ((width // k).bit_length() // 2), block_n)
        n_chunks, n_blocks = ceil_div(width, chunk), ceil_div(width, block_n)
        key = {4: torch.int32, 8: torch.int64}.get(x.dtype.itemsize, torch.int16)
        minima = TensorInfo.dense([groups, rows, n_chunks], key)
        chunks = TensorInfo.dense([groups, rows, k], torch.int64)

        grid, loop = tile_grid(launch, config, block_rows, n_blocks)
        find_minima = bind(
            chunk_minima, grid, [x, minima], **row_arguments(launch), **loop,
            n_blocks=n_blocks, n_chunks=n_chunks, flip=_flip(launch),
            BLOCK_ROWS=block_rows, BLOCK_N=block_n, CHUNK=chunk,
        )  # fmt: skip
        of_minima = replace(
            launch,
            sizes={**launch.sizes, "width": n_chunks},
            tensors={"x": minima, "values": None, "indices": chunks},
            scalars={"descending": False},
        )
        pick_chunks = bind_sort(of_minima, config, bind)
        pick_elements = bind_sort(launch, config, bind, chunks, chunk)
        new_minima, new_chunks = bind.allocator(minima), bind.allocator(chunks)

        def run(x: Any, values: Any, indices: Any) -> None:
            minima, chunks = new_minima(), new_chunks()
            find_minima(x, minima)
            pick_chunks(minima, None, None, chunks)
            pick_elements(x, chunks, values, indices)

        return run


def pass_arguments(launch: Launch, config: Config, block_n: int, is_large: bool) -> dict[str, Any]:
    """Those of every launch whose tiles have `block_n` columns."""
    threads = (config.num_warps or 1) * launch.profile.warp_size
    per_thread = block_n // threads if launch.memory_model.has_threads else 1
    y_strides = launch.tensor("indices").strides
    return row_arguments(launch) | {
        **dict(zip(("y_group_stride", "y_row_stride", "y_col_stride"), y_strides, strict=True)),
        "flip": _flip(launch),
        "LEVELS": block_n.bit_length() - 1,
        "LOCAL": clamp_to_power_of_two(per_thread, 1, 64).bit_length() - 1,
        "PAIRED": _is_paired(launch),
        "ANY_MASKS": launch.profile.any_masks,
        "INDEX": tl.int64 if is_large else tl.int32,
    }


def _flip(launch: Launch) -> int:
    return -1 if launch.scalars["descending"] else 0


def _is_paired(launch: Launch) -> bool:
    return launch.tensor("x").dtype.itemsize == 8 or launch.sizes["width"] >= 2**31


def _tile(launch: Launch, block: int, length: int) -> tuple[int, int]:
    block_n = min(block, next_power_of_two(length))
    if launch.sizes["groups"] == 1 and launch.memory_model.has_threads:  # a new batch size compiles nothing
        return block // block_n, block_n
    return min(block // block_n, next_power_of_two(launch.sizes["rows"])), block_n


def bind_sort(
    launch: Launch, config: Config, bind: Bind, chunks: TensorInfo | None = None, chunk: int = 1
) -> Runner:
    """The runner takes `x, chunks, values, indices`. With `chunks`, it sorts only the columns in those."""
    x, values, indices = launch.tensor("x"), launch.tensors["values"], launch.tensor("indices")
    width, k, n_rows = x.shape[2], indices.shape[2], count_rows(launch)
    length = k * chunk if chunks else width
    block_rows, block_n = _tile(launch, config.meta["BLOCK"], length)
    n_blocks = ceil_div(length, block_n)
    padded_width, kept = n_blocks * block_n, ceil_div(k, block_n) * block_n
    is_paired = _is_paired(launch)
    is_large = launch.needs_int64 or n_rows * padded_width >= 2**30
    column = torch.int64 if is_large else torch.int32

    def is_wide(run: int) -> bool:
        """Whether runs of this length need 64-bit words. Those of `chunks` hold columns from anywhere."""
        return is_paired or x.dtype.itemsize > 2 or (width if chunks else run) > _SHORT_COLUMNS

    def scratch(run: int) -> list[TensorInfo | None]:
        """The words of such runs, and their columns if those lie apart."""
        shape, word = [n_rows, padded_width], torch.int64 if is_wide(run) else torch.int32
        return [TensorInfo.dense(shape, word), TensorInfo.dense(shape, column) if is_paired else None]

    arguments = pass_arguments(launch, config, block_n, is_large)
    arguments |= {"k": k, "n_chunks": k, "padded_width": padded_width}

    def bind_pass(function: Any, tiles: Any, sources: Any, run: int, **scalars: Any) -> Any:
        grid, loop = tiles
        targets = [*scratch(run), None, None] if run < padded_width else [None, None, values, indices]
        scalars |= arguments | loop | {"WIDE": is_wide(run)}
        launcher = bind(function, grid, [x, *sources, *targets], **scalars)
        return launcher, [info and bind.allocator(info) for info in targets[:2]]

    tiles = tile_grid(launch, config, block_rows, n_blocks)
    passes = [
        bind_pass(sort_tiles, tiles, [chunks], block_n, n_blocks=n_blocks, BLOCK_ROWS=block_rows, CHUNK=chunk)
    ]
    run = block_n
    while run < padded_width:
        per_pair = min(2 * run, kept) // block_n
        per_row = padded_width // (2 * run) * per_pair + min(padded_width % (2 * run), kept) // block_n
        first_step = 1
        while first_step * _PROBES < min(run, kept):
            first_step *= _PROBES
        passes.append(
            bind_pass(
                merge_runs, limited_grid(launch, config, n_rows * per_row), scratch(run), 2 * run,
                n_blocks=per_row, run_length=run, kept=kept,
                tiles_per_pair=per_pair, first_step=first_step, PROBES=_PROBES,
                is_reversed=len(passes) % 2,
            )
        )  # fmt: skip
        run *= 2
    *inner, (last, _) = passes

    def sort(x: Any, chunks: Any, values: Any, indices: Any) -> None:
        sources = [chunks]
        for launcher, allocators in inner:
            targets = [allocate and allocate() for allocate in allocators]
            launcher(x, *sources, *targets, None, None)
            sources = targets
        last(x, *sources, None, None, values, indices)

    return sort
