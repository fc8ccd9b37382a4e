"""AdamW on many tensors. Each element is read and written once, with the gradient's scaling folded in."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import triton
import triton.language as tl

from kernport.kernels.blocks import load_wide
from kernport.kernels.optimizers.batches import Batched, Batches, Segment, Step, padded
from kernport.kernels.pointwise.adam import adam_step
from kernport.kernels.pointwise.arithmetic import maximum, minimum
from kernport.kernels.walks import tail_columns, tile_columns
from kernport.launch.codegen import listed, numbered
from kernport.launch.sources import jit_source
from kernport.records import Bind, Config, Footprint, Launch, Runner

_OWN = "param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
# The tiles that the formula keeps alive at once, on a scratchpad.
_INTERMEDIATES = 16
_STEP_SLOTS = 16

# All loads come before any store, so that a spare slot counts no step twice.
_BEGIN = """
def begin_step(settings_ptr, norm_ptr, found_inf_ptr, clip_ptr, {pointers}):
    advance = clip_and_advance(settings_ptr, norm_ptr, found_inf_ptr, clip_ptr)
    {loads}
    {stores}
"""


@triton.jit
def clip_and_advance(
    settings_ptr: tl.tensor, norm_ptr: tl.tensor, found_inf_ptr: tl.tensor, clip_ptr: tl.tensor
) -> tl.tensor:
    """Stores clipping's factor, which a NaN norm makes NaN. Gives what to add to the step counts."""
    if norm_ptr is None:
        tl.store(clip_ptr, 1.0)
    else:
        tl.store(clip_ptr, minimum(tl.load(settings_ptr + 5) / (tl.load(norm_ptr) + 1e-6), 1.0))
    if found_inf_ptr is None:
        return 1.0
    else:
        return tl.where(tl.load(found_inf_ptr) == 0, 1.0, 0.0)


@triton.jit(do_not_specialize=["count"])
def begin_step(
    settings_ptr: tl.tensor, norm_ptr: tl.tensor, found_inf_ptr: tl.tensor, clip_ptr: tl.tensor,
    steps_ptr: tl.tensor, count: tl.tensor, BLOCK_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    advance = clip_and_advance(settings_ptr, norm_ptr, found_inf_ptr, clip_ptr)
    for start in range(0, count, BLOCK_STEPS):
        at = start + tl.arange(0, BLOCK_STEPS)
        pointers = tl.load(steps_ptr + at, at < count, 0).to(tl.pointer_type(tl.float32))
        tl.store(pointers, tl.load(pointers, at < count) + advance, at < count)


@cache
def _begin_with_arguments() -> Any:
    source = _BEGIN.format(
        pointers=listed(numbered("step_ptr", _STEP_SLOTS)),
        loads="\n    ".join(f"step{at} = tl.load(step_ptr{at})" for at in range(_STEP_SLOTS)),
        stores="\n    ".join(f"tl.store(step_ptr{at}, step{at} + advance)" for at in range(_STEP_SLOTS)),
    )
    return jit_source(source, [clip_and_advance])


def _bind_begin(launch: Launch, batches: Batches, numbers: range) -> list[Step]:
    """In launches of their own: within the update, a program could not tell whether a count had advanced."""
    shared = "settings", "grad_norm", "found_inf", "clip"
    if launch.memory_model.has_threads:
        table = [f"step{at}" for at in numbers]
        return [batches.bind_small(begin_step, [*shared, table], 4, count=len(table), BLOCK_STEPS=512)]
    return [
        batches.bind_small(_begin_with_arguments(), [*shared, *(f"step{at}" for at in slots)], 1)
        for slots in padded(numbers, _STEP_SLOTS)
    ]


@triton.jit
def _update(
    settings_ptr: tl.tensor, clip_ptr: tl.tensor, scale_ptr: tl.tensor, param_ptr: tl.tensor,
    grad_ptr: tl.tensor, average_ptr: tl.tensor, square_ptr: tl.tensor, largest_ptr: tl.tensor,
    step_ptr: tl.tensor, cols: tl.tensor, mask: tl.tensor, MAXIMIZE: tl.constexpr,
) -> None:  # fmt: skip
    param, grad = load_wide(param_ptr + cols, mask), load_wide(grad_ptr + cols, mask)
    average, square = load_wide(average_ptr + cols, mask), load_wide(square_ptr + cols, mask)
    largest = None if largest_ptr is None else load_wide(largest_ptr + cols, mask)
    lr, rest1, rest2 = tl.load(settings_ptr), tl.load(settings_ptr + 1), tl.load(settings_ptr + 2)
    eps, decay = tl.load(settings_ptr + 3), tl.load(settings_ptr + 4)
    step, clip = tl.load(step_ptr), tl.load(clip_ptr)
    if scale_ptr is not None:
        grad *= 1 / tl.load(scale_ptr)
        tl.store(grad_ptr + cols, grad, mask)
    param, average, square = adam_step(
        param, grad * clip, average, square, step, lr, 1 - rest1, 1 - rest2, eps, decay, largest,
        True, MAXIMIZE, rest1, rest2,
    )  # fmt: skip
    tl.store(param_ptr + cols, param, mask)
    tl.store(average_ptr + cols, average, mask)
    tl.store(square_ptr + cols, square, mask)
    if largest_ptr is not None:
        tl.store(largest_ptr + cols, maximum(square, largest), mask)


@triton.jit
def adamw(
    settings_ptr: tl.tensor, clip_ptr: tl.tensor, scale_ptr: tl.tensor, found_inf_ptr: tl.tensor,
    param_ptr: tl.tensor, grad_ptr: tl.tensor, average_ptr: tl.tensor, square_ptr: tl.tensor,
    largest_ptr: tl.tensor, step_ptr: tl.tensor, size: tl.tensor, block: tl.tensor,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr, MAXIMIZE: tl.constexpr,
) -> None:  # fmt: skip
    if found_inf_ptr is not None:  # a skipped step masks every access
        size = tl.where(tl.load(found_inf_ptr) == 0, size, 0)
    cols, mask = tile_columns(block, size, BLOCK, VECTOR)
    _update(
        settings_ptr, clip_ptr, scale_ptr, param_ptr, grad_ptr, average_ptr, square_ptr, largest_ptr,
        step_ptr, cols, mask, MAXIMIZE,
    )  # fmt: skip
    if VECTOR > 1:  # noqa: SIM102 - decided at compile time
        if (block == 0) & (size % VECTOR != 0):
            tail, tail_mask = tail_columns(block, size, VECTOR)
            _update(
                settings_ptr, clip_ptr, scale_ptr, param_ptr, grad_ptr, average_ptr, square_ptr, largest_ptr,
                step_ptr, tail, tail_mask, MAXIMIZE,
            )  # fmt: skip


_SEGMENT = Segment(adamw, ("settings", "clip", "grad_scale", "found_inf"), _OWN, ("step",), ("MAXIMIZE",))


def _on_copies(launch: Launch, bind: Bind, batches: Batches, number: int) -> Step:
    """For a parameter whose tensors lie in memory in different ways. Its copies last only for its launch."""
    (update,) = batches.bind_segments(_SEGMENT, [number], MAXIMIZE=launch.scalars["MAXIMIZE"])
    copies = [
        (batches.places[name], bind.allocator(layout), role != "grad" or bool(launch.tensors["grad_scale"]))
        for role in _OWN
        if (layout := launch.scalars["copies"].get(name := f"{role}{number}"))
    ]

    def run(tensors: Sequence[Any]) -> None:
        staged = list(tensors)
        for place, allocate, _ in copies:
            staged[place] = allocate().copy_(tensors[place].detach())
        update(staged)
        for place, _, is_written in copies:
            if is_written:
                tensors[place].detach().copy_(staged[place])

    return run


class AdamW(Batched):
    def default_block(self, launch: Launch) -> int:
        return 1024

    def takes_addresses(self, launch: Launch) -> bool:
        return launch.memory_model.has_threads and not launch.scalars["copies"]

    def footprint(self, launch: Launch, config: Config) -> Footprint:
        tile, n_tensors = 4 * config.meta["BLOCK"], 4 + ("max_exp_avg_sq0" in launch.tensors)
        return launch.memory_model.footprint(
            held=n_tensors * tile,
            live=tile,
            intermediates=_INTERMEDIATES * tile,
            loaded=n_tensors * tile,
            stored=n_tensors * tile,
        )

    def prepare(self, launch: Launch, config: Config, bind: Bind) -> Runner:
        batches, numbers = Batches(launch, config, bind), range(launch.scalars["count"])
        steps, copies = _bind_begin(launch, batches, numbers), launch.scalars["copies"]
        copied = [at for at in numbers if any(f"{role}{at}" in copies for role in _OWN)]
        in_place = sorted({*numbers} - {*copied})
        steps += batches.bind_segments(_SEGMENT, in_place, MAXIMIZE=launch.scalars["MAXIMIZE"])
        steps += [_on_copies(launch, bind, batches, at) for at in copied]

        def run(*tensors: Any) -> None:
            tensors = (*tensors, None)
            for step in steps:
                step(tensors)

        return run
