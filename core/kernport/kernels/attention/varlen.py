"""varlen_attention's schedules: attention's kernels, after a launch that lists the sequences' tiles.

No tile size, split or compile-time flag depends on a length, so one binary serves every packing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.attention.backward import N_ROW_STATS, attention_backward_dq
from kernport.kernels.attention.forward import attention_forward
from kernport.kernels.attention.launches import attention_arguments, padded_head_dims, rows_in_l2
from kernport.kernels.attention.schedules import Attention, AttentionBackward
from kernport.kernels.attention.sequences import ENTRY, STATS_VECTOR, list_tiles
from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Grid, Launch, Runner, TensorInfo
from kernport.tuning.sizes import ceil_div

_CHUNK, _ENTRIES = 1024, 32
_ANY_LENGTH = 2**20
_MIN_KV_HEADS = 4
"""With fewer, several programs split a GQA group in the dK/dV launch."""
_SUMMED_COLUMNS = 1024


def _grid(launch: Launch, config: Config, held: str, tiles_per_entry: int) -> tuple[Grid, dict[str, Any]]:
    """A guess, since most sequences may be empty. Further tiles are the shortest, and take a second trip."""
    n_entries = ceil_div(5 * launch.sizes[held], 4 * config.meta["BLOCK_M"])
    grid, _ = limited_grid(launch, config, tiles_per_entry * n_entries)
    return grid, {"n_tiles": 0, "n_batch_heads": None, "PERSISTENT": True}


def _bind_list(
    launch: Launch, config: Config, bind: Bind, held: str
) -> tuple[TensorInfo, Callable[..., Any]]:
    """The layout of the list of tiles, and a function that makes one."""
    sizes, tensors = launch.sizes, launch.tensors
    # Each sequence may end in a partial tile.
    capacity = ceil_div(sizes[held], config.meta["BLOCK_M"]) + sizes["sequences"] + 1
    layout = TensorInfo.dense([1 + capacity, ENTRY.value], torch.int32)
    warps, scan = (8, 4 * _CHUNK) if launch.memory_model.has_threads else (config.num_warps, _CHUNK)
    write = bind.using(num_warps=warps, num_stages=1)(
        list_tiles, (min(sizes["sequences"] + 1, launch.cores),),
        [tensors["cu_q"], tensors["cu_k"], tensors["mask"], layout, tensors.get("valid")],
        n_sequences=sizes["sequences"], n_queries=sizes["queries"], n_keys=sizes["keys"],
        HOLDS_KEYS=held == "keys", ENTRIES=_ENTRIES, SCAN=scan, CHUNK=_CHUNK,
    )  # fmt: skip
    allocate = bind.allocator(layout)

    def make_list(cu_q: Any, cu_k: Any, mask: Any, valid: Any = None) -> Any:
        write(cu_q, cu_k, mask, tiles := allocate(), valid)
        return tiles

    return layout, make_list


class Varlen(Attention):
    """The launch has one batch item with all the tokens, and a `mask` is a key mask."""

    def tile_axes(self, launch: Launch) -> Mapping[str, int]:
        return dict.fromkeys(("BLOCK_M", "BLOCK_N"), _ANY_LENGTH)


class VarlenTiled(Varlen):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, tensors, (block_m, block_n) = launch.sizes, launch.tensors, self.tile(launch, config)
        tiles, make_list = _bind_list(launch, config, bind, "queries")
        grid, loop_args = _grid(launch, config, "queries", sizes["heads"])
        q = self.source_layout(launch.tensor("q"), block_m, padded_head_dims(launch)[0])
        mask, y, stats, sinks = (tensors[name] for name in ("mask", "y", "stats", "sinks"))
        attend = bind(
            attention_forward, grid,
            [q, *self._sources(launch, block_n, "k", "v"), mask, None, y, stats, None, tiles, sinks],
            **attention_arguments(launch), **loop_args, section=rows_in_l2(launch) * sizes["group"],
            n_splits=None, keys_per_split=None, PACK_GQA=1,
        )  # fmt: skip

        def run(*tensors: Any) -> None:
            q, k, v, sinks, cu_q, cu_k, mask, y, stats, valid = tensors
            attend(q, k, v, mask, None, y, stats, None, make_list(cu_q, cu_k, mask, valid), sinks)

        return run


class VarlenBackward(Varlen, AttentionBackward):
    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        sizes, (block_m, block_n) = launch.sizes, self.tile(launch, config)
        *_, sinks, _, _, mask, y, stats, dq, dk, dv, dsinks = launch.tensors.values()
        group = sizes["group"]
        n_splits = max(1, min(group, _MIN_KV_HEADS * group // sizes["heads"]))
        # The last step reads past its sequence.
        n_stats = sizes["queries"] + STATS_VECTOR.value * (sizes["sequences"] + 1) + block_n
        n_padded = ceil_div(n_stats, 16) * 16
        layout = TensorInfo.dense([sizes["heads"], N_ROW_STATS.value, 1, n_padded], torch.float32)
        scalars = attention_arguments(launch) | {"n_padded": n_padded, "MASK_TAIL": False}
        scalars["REFINES"] = launch.tensor("q").dtype == torch.float32
        if max(layout.span, *(n_splits * each.span for each in (dk, dv) if each), 0) >= 2**30:
            scalars["INDEX"] = tl.int64
        tiles, make_list = _bind_list(launch, config, bind, "queries")
        grid, loop_args = _grid(launch, config, "queries", sizes["heads"])
        q, dy = self._sources(launch, block_m, "q", "dy")
        k, v = self._sources(launch, block_n, "k", "v")
        run_dq = bind(
            attention_backward_dq, grid,
            [dy, q, k, v, mask, None, y, stats, layout, dq, None, tiles, sinks, dsinks],
            **scalars, **loop_args, section=rows_in_l2(launch) * sizes["group"],
        )  # fmt: skip
        allocate = bind.allocator(layout)
        # Where queries and keys have the same lengths, one list serves both.
        make_key_list = run_dkdv = None
        if dk or dv:
            if launch.tensors["cu_k"]:
                tiles, make_key_list = _bind_list(launch, config, bind, "keys")
            grid, loop_args = _grid(launch, config, "keys", sizes["heads"] // group * n_splits)
            scalars |= loop_args | {"section": rows_in_l2(launch) // group, "n_q_splits": n_splits}
            scratch = [None, layout, tiles]
            run_dkdv = self._bind_dkdv_passes(launch, config, bind, grid, scratch, scalars, _SUMMED_COLUMNS)

        def run(*tensors: Any) -> None:
            *inputs, sinks, cu_q, cu_k, mask, y, stats, dq, dk, dv, dsinks = tensors
            tiles, row_stats = make_list(cu_q, cu_k, mask), allocate()
            run_dq(*inputs, mask, None, y, stats, row_stats, dq, None, tiles, sinks, dsinks)
            if run_dkdv:
                tiles = make_key_list(cu_q, cu_k, mask) if make_key_list else tiles
                run_dkdv(inputs, mask, None, row_stats, tiles, (dk, dv))

        return run
