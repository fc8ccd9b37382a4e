"""Multi-tensor launches: the blocks of many flat tensors are numbered through, and share one grid.

Threads find their tensors in tables of addresses, so one launch takes any number. A scratchpad's compiler may
have no cast from an integer to a pointer, so there a few tensors at a time are the kernel's arguments.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import itemgetter
from textwrap import indent
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import WalkSchedule, has_vector_loads
from kernport.launch.codegen import listed, numbered
from kernport.launch.sources import jit_source
from kernport.records import Bind, Config, Launch, Table, TensorInfo, dtype_name
from kernport.tuning.sizes import ceil_div

# A scratchpad's compiler plans buffers for each.
_SLOTS = 4
_VECTOR = 8

_SOURCE = """
def {name}_batched(
    {pointers}{numbers}
    {constants}
):
    for trip in range(count_turns(n_blocks, PERSISTENT)):
        block = pick_tile(trip, n_blocks, False, INDEX)
"""

Step = Callable[[Sequence[Any]], None]
"""A launch that picks its own from all of the call's tensors."""


class Segment(NamedTuple):
    """The Triton function for one block of one slot.

    Its parameters are the `shared` pointers, the slot's `flat` tensors and its `scalars`, `size`, `block`
    within the slot, `BLOCK`, `VECTOR` and the `constants`. A slot's are the call's `<name><number>`, or None.
    """

    function: Any
    shared: tuple[str, ...]
    flat: tuple[str, ...]
    scalars: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    per_block: str | None = None
    """A shared pointer to one element for each block of the call. The function gets that of its block."""


@triton.jit
def find_slot(firsts_ptr: tl.tensor, n_slots: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The last one that starts at or before `block`, by binary search."""
    slot, count = n_slots * 0, n_slots
    while count > 1:
        half = count // 2
        slot = tl.where(tl.load(firsts_ptr + slot + half) <= block, slot + half, slot)
        count -= half
    return slot


def _jit(segment: Segment, own: Sequence[str], numbers: Sequence[str], body: str) -> Any:
    numbers = ["n_blocks", "offset", *numbers]
    constants = "BLOCK", "VECTOR", *segment.constants, "INDEX", "PERSISTENT"
    source = _SOURCE.format(
        name=segment.function.fn.__name__,
        pointers=listed([*segment.shared, *own]),
        numbers=listed(numbers),
        constants=listed(f"{name}: tl.constexpr" for name in constants),
    )
    helpers = count_turns, pick_tile, find_slot, segment.function
    return jit_source(source + indent(body, " " * 8), helpers, do_not_specialize=numbers)


def _call(segment: Segment, own: Sequence[str], size: str, first: str) -> str:
    shared = [f"{name} + offset + block" if name == segment.per_block else name for name in segment.shared]
    position = f"{size}.to(INDEX)", f"block - {first}.to(INDEX)"
    arguments = *shared, *own, *position, "BLOCK", "VECTOR", *segment.constants
    return f"{segment.function.fn.__name__}({listed(arguments)})\n"


@cache
def _with_tables(segment: Segment, pointees: tuple[TensorInfo | None, ...]) -> Any:
    """`bounds` holds each slot's first block, and then each one's size."""

    def pointer(name: str, info: TensorInfo) -> str:
        cast = f"tl.load({name} + slot).to(tl.pointer_type(tl.{dtype_name(info.dtype)}))"
        return f"tl.multiple_of({cast}, 16)" if info.aligned else cast

    names = segment.flat + segment.scalars
    own = [pointer(name, info) if info else "None" for name, info in zip(names, pointees, strict=True)]
    call = _call(segment, own, "tl.load(bounds + n_slots + slot)", "tl.load(bounds + slot)")
    return _jit(segment, [*names, "bounds"], ["n_slots"], f"slot = find_slot(bounds, n_slots, block)\n{call}")


@cache
def _with_arguments(segment: Segment) -> Any:
    owns = [[f"{name}_{slot}" for name in segment.flat + segment.scalars] for slot in range(_SLOTS)]
    sizes, firsts = numbered("size_", _SLOTS), numbered("first_", _SLOTS)
    branches = [
        f"if ({first} <= block) & (block < {end}):\n    {_call(segment, own, size, first)}"
        for own, size, first, end in zip(owns, sizes, firsts, [*firsts[1:], "n_blocks"], strict=True)
    ]
    return _jit(segment, [name for own in owns for name in own], [*sizes, *firsts], "".join(branches))


def padded(numbers: Sequence[int], n_slots: int) -> Iterator[list[int]]:
    """The numbers, in batches. The last one's spare slots repeat its last number."""
    for start in range(0, len(numbers), n_slots):
        yield [numbers[min(at, len(numbers) - 1)] for at in range(start, start + n_slots)]


class Batches:
    """Binds a call's launches. Its tensors are followed by None and then by the `scratch`."""

    def __init__(self, launch: Launch, config: Config, bind: Bind, **scratch: TensorInfo) -> None:
        self._launch, self._config, self._bind = launch, config, bind
        self._layouts = {**launch.tensors, "": None, **scratch}
        self.places = {name: place for place, name in enumerate(self._layouts)}
        self._offset = 0

    def bind_small(self, function: Any, names: Sequence[str | list[str]], warps: int, **scalars: Any) -> Step:
        """One program. A list of names is a table."""
        has_threads = self._launch.memory_model.has_threads
        bind = self._bind.using(num_warps=warps, num_stages=None) if has_threads else self._bind
        return self._picking(bind(function, (1,), list(map(self._layout, names)), **scalars), names)

    def bind_segments(self, segment: Segment, numbers: Sequence[int], **constants: Any) -> list[Step]:
        """For the slots with these numbers. Those that agree in dtypes and alignment share launches."""
        kinds = defaultdict[tuple[Any, ...], list[int]](list)
        for number in numbers:
            own = [info for name in segment.flat if (info := self._layouts.get(f"{name}{number}"))]
            if own[0].shape[0]:
                kinds[all(info.aligned for info in own), tuple(info.dtype for info in own)].append(number)
        has_threads = self._launch.memory_model.has_threads
        return [
            self._bind_batch(segment, slots, aligned, constants)
            for (aligned, _), alike in kinds.items()
            for slots in ([alike] if has_threads else padded(alike, _SLOTS))
        ]

    def _bind_batch(
        self, segment: Segment, slots: Sequence[int], aligned: bool, constants: Mapping[str, Any]
    ) -> Step:
        launch = self._launch
        sizes = [launch.tensor(f"{segment.flat[0]}{number}").shape[0] for number in dict.fromkeys(slots)]
        sizes += [0] * (len(slots) - len(sizes))
        *firsts, n_blocks = 0, *accumulate(ceil_div(size, self._config.meta["BLOCK"]) for size in sizes)
        grid, arguments = limited_grid(launch, self._config, n_blocks)
        arguments |= {
            "n_blocks": n_blocks,
            "offset": self._offset,
            "VECTOR": _VECTOR if has_vector_loads(launch) else 1,
            "INDEX": tl.int64 if any(count >= 2**30 for count in (n_blocks, *sizes)) else tl.int32,
            **constants,
        }
        self._offset += n_blocks
        shared, roles = [self._layouts[name] for name in segment.shared], segment.flat + segment.scalars
        if not launch.memory_model.has_threads:
            names = [f"{role}{number}" for number in slots for role in roles]
            arguments |= zip(
                numbered("size_", _SLOTS) + numbered("first_", _SLOTS), sizes + firsts, strict=True
            )
            layouts = [*shared, *(self._layout(name, aligned) for name in names)]
            run = self._bind(_with_arguments(segment), grid, layouts, **arguments)
            return self._picking(run, [*segment.shared, *names])

        lists = [[f"{role}{number}" for number in slots] for role in roles]
        tables, bounds = [self._layout(names, aligned) for names in lists], (*firsts, *sizes)
        function = _with_tables(segment, tuple(getattr(table, "pointee", None) for table in tables))
        layouts = [*shared, *tables, Table.over(len(bounds))]
        run = self._bind(function, grid, layouts, n_slots=len(slots), **arguments)
        return self._picking(run, [*segment.shared, *lists], bounds)

    def _layout(self, name: str | list[str], aligned: bool = True) -> TensorInfo | None:
        """One binary serves any mix of unaligned tensors."""
        info = self._layouts.get(name if isinstance(name, str) else name[0])
        info = info and replace(info, aligned=aligned and info.aligned)
        if isinstance(name, str) or not info:
            return info
        return Table.over(len(name), replace(TensorInfo.dense((), info.dtype), aligned=info.aligned))

    def _picking(self, run: Callable[..., None], names: Sequence[str | list[str]], *constants: Any) -> Step:
        getters = [self._getter(name) for name in names]
        return lambda tensors: run(*[get(tensors) for get in getters], *constants)

    def _getter(self, name: str | list[str]) -> Callable[[Sequence[Any]], Any]:
        if isinstance(name, str) or name[0] not in self.places:
            return itemgetter(self.places.get(name if isinstance(name, str) else "", self.places[""]))
        places = [self.places[each] for each in name]
        is_run = places[-1] - places[0] + 1 == len(
            places
        )  # as one place is, of which a getter makes no tuple
        return itemgetter(slice(places[0], places[-1] + 1)) if is_run else itemgetter(*places)


class Batched(WalkSchedule):
    """Its tile is `BLOCK` consecutive elements of one tensor."""

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK"],)
