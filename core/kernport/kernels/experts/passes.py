"""Binds the launches beside the grouped GEMMs. The config is for those, whose programs fill a core."""

from typing import Any

import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

SUM_STEPS = tl.constexpr(64)
"""In one block of a blocked summation over a group's rows."""

_TILE = 2048


def index_type(*tensors: TensorInfo | None) -> tl.dtype:
    """Of a launch's own tensors, since its scratch may be larger than any of the call's."""
    return tl.int64 if any(each.needs_int64 for each in tensors if each) else tl.int32


def pass_tile(launch: Launch, columns: int, bytes_per_element: int = 32) -> dict[str, int]:
    """`bytes_per_element` is for a device on which each step of the arithmetic makes a whole tile."""
    elements = clamp_to_power_of_two(launch.profile.budget_bytes // bytes_per_element, 1, _TILE)
    columns = min(next_power_of_two(max(columns, 16)), elements)
    return {"BLOCK_ROWS": elements // columns, "BLOCK_COLS": columns}


def bind_pass(
    launch: Launch, bind: Bind, function: Any, n_tiles: int, tensors: list[TensorInfo | None], **scalars: Any
) -> Runner:
    model = launch.memory_model
    grid, loop_args = limited_grid(launch, Config(meta={"PROGRAMS_PER_CORE": model.grid_cap}), n_tiles)
    scalars |= {"TOP_K": launch.sizes.get("top_k"), "INDEX": index_type(*tensors)}
    own = bind.using(num_warps=4, num_stages=None) if model.has_threads else bind
    return own(function, grid, tensors, **loop_args, **scalars)
