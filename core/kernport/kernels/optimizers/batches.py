"""Multi-tensor launches: the blocks of many flat tensors are numbered through, and share one grid.

The tensors are arguments, not a table of addresses. That needs no copy to the device, so a step can be
captured in a graph, and no cast from an integer to a pointer, which some compilers lack.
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
from kernport.kernels.sources import jit_source, search_slots
from kernport.kernels.tiles import count_turns, pick_tile
from kernport.kernels.walks import WalkSchedule, has_vector_loads
from kernport.launch.codegen import listed, numbered
from kernport.records import Bind, Config, Launch, TensorInfo
from kernport.tuning.sizes import ceil_div

# With six pointers and two sizes each, their arguments fit in the 4 KiB that a launch may have.
_MANY_SLOTS = 64
_FEW_SLOTS = 4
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


@cache
def _kernel(segment: Segment, n_slots: int, inlines: bool) -> Any:
    """Where a compiler has function calls, the slots share one copy of the segment, which compiles sooner."""
    constants = ["BLOCK", "VECTOR", *segment.constants]
    shared = [f"{name} + offset + block" if name == segment.per_block else name for name in segment.shared]
    owns = [[f"{name}_{slot}" for name in segment.flat + segment.scalars] for slot in range(n_slots)]
    calls = [
        f"segment({listed([*shared, *own])}size_{slot}.to(INDEX), block - first_{slot}, {listed(constants)})"
        for slot, own in enumerate(owns)
    ]
    numbers = ["n_blocks", "offset", *numbered("size_", n_slots), *numbered("first_", n_slots)]
    source = _SOURCE.format(
        name=segment.function.fn.__name__,
        pointers=listed([*segment.shared, *(name for own in owns for name in own)]),
        numbers=listed(numbers),
        constants=listed(f"{name}: tl.constexpr" for name in (*constants, "INDEX", "PERSISTENT")),
    )
    function = segment.function if inlines else triton.jit(segment.function.fn, noinline=True)
    source += indent(search_slots(calls, range(n_slots)), " " * 8)
    return jit_source(source, [count_turns, pick_tile], [("segment", function)], do_not_specialize=numbers)


def count_slots(launch: Launch, n_tensors: int) -> int:
    """One of two counts, so that few binaries serve all lists. A scratchpad's compiler plans each slot."""
    return _MANY_SLOTS if n_tensors > _FEW_SLOTS and launch.memory_model.has_threads else _FEW_SLOTS


def padded(launch: Launch, numbers: Sequence[int]) -> Iterator[list[int]]:
    """The numbers, in batches. The last one's spare slots repeat its last number."""
    n_slots = count_slots(launch, len(numbers))
    for start in range(0, len(numbers), n_slots):
        yield [numbers[min(at, len(numbers) - 1)] for at in range(start, start + n_slots)]


class Batches:
    """Binds a call's launches. Its tensors are followed by None and then by the `scratch`."""

    def __init__(self, launch: Launch, config: Config, bind: Bind, **scratch: TensorInfo) -> None:
        self._launch, self._config, self._bind = launch, config, bind
        self._layouts = {**launch.tensors, "": None, **scratch}
        self.places = {name: place for place, name in enumerate(self._layouts)}
        self._offset = 0

    def bind(self, function: Any, names: Sequence[str], **scalars: Any) -> Step:
        """One program, on the named tensors."""
        bind = self._bind
        if self._launch.memory_model.has_threads:
            bind = bind.using(num_warps=scalars.pop("num_warps"), num_stages=None)
        return self._picking(bind(function, (1,), [self._layouts[x] for x in names], **scalars), names)

    def bind_segments(self, segment: Segment, numbers: Sequence[int], **constants: Any) -> list[Step]:
        """For the slots with these numbers. Those that agree in dtypes and alignment share launches."""
        kinds = defaultdict[tuple[Any, ...], list[int]](list)
        for number in numbers:
            own = [info for name in segment.flat if (info := self._layouts.get(f"{name}{number}"))]
            if own[0].shape[0]:
                kinds[all(info.aligned for info in own), tuple(info.dtype for info in own)].append(number)
        return [
            self._bind_batch(segment, slots, aligned, constants)
            for (aligned, _), alike in kinds.items()
            for slots in padded(self._launch, alike)
        ]

    def _bind_batch(
        self, segment: Segment, slots: Sequence[int], aligned: bool, constants: Mapping[str, Any]
    ) -> Step:
        launch = self._launch
        own = [f"{name}{number}" for number in slots for name in segment.flat + segment.scalars]
        sizes = [launch.tensor(f"{segment.flat[0]}{number}").shape[0] for number in dict.fromkeys(slots)]
        sizes += [0] * (len(slots) - len(sizes))
        *firsts, n_blocks = 0, *accumulate(ceil_div(size, self._config.meta["BLOCK"]) for size in sizes)
        layouts = [self._layouts[name] for name in segment.shared]
        layouts += [x if aligned else x and replace(x, aligned=False) for x in map(self._layouts.get, own)]
        grid, loop = limited_grid(launch, self._config, n_blocks)
        run = self._bind(
            _kernel(segment, len(slots), not launch.memory_model.has_threads), grid, layouts,
            n_blocks=n_blocks, offset=self._offset, VECTOR=_VECTOR if has_vector_loads(launch) else 1,
            INDEX=tl.int64 if max(n_blocks, *sizes) >= 2**30 else tl.int32,
            **dict(zip(numbered("size_", len(slots)), sizes, strict=True)),
            **dict(zip(numbered("first_", len(slots)), firsts, strict=True)),
            **loop, **constants,
        )  # fmt: skip
        self._offset += n_blocks
        return self._picking(run, [*segment.shared, *own])

    def _picking(self, run: Callable[..., None], names: Sequence[str]) -> Step:
        pick = itemgetter(*(self.places.get(name, self.places[""]) for name in names))
        return lambda tensors: run(*pick(tensors))


class Batched(WalkSchedule):
    """Its tile is `BLOCK` consecutive elements of one tensor."""

    def tile(self, launch: Launch, config: Config) -> tuple[int, ...]:
        return (config.meta["BLOCK"],)
