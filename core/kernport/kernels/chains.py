"""A runner made of several launches, which share the stage's tensors and a scratch workspace."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Launch, Runner, TensorInfo

__all__ = ["Chain"]


class Chain:
    """Builds a schedule's runner from a sequence of launches that refer to their tensors by name.

    Make one from the arguments of `Schedule.prepare`, `add` the launches in order, and return `runner()`:

        chain = Chain(launch, config, bind)
        partials = chain.scratch(TensorInfo.dense([n_tiles], torch.float32))
        chain.add(sum_tiles, n_tiles, ["x", partials], width=width)
        chain.add(sum_partials, 1, [partials, "y"], n_partials=n_tiles)
        return chain.runner()
    """

    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        self.launch, self.config, self._bind = launch, config, bind
        self._infos: dict[str | None, TensorInfo | None] = {None: None}
        self._infos.update(launch.tensors.items())
        self._allocators: list[Callable[[], torch.Tensor]] = []
        self._launches: list[tuple[Runner, Callable[[Any], Any]]] = []

    def has(self, name: str) -> bool:
        """Whether `name` is a scratch tensor, or a tensor of the stage that is not None in this call."""
        return self._infos.get(name) is not None

    def info(self, name: str) -> TensorInfo:
        """The layout of the tensor `name`, for which `has` must be true."""
        info = self._infos[name]
        assert info
        return info

    def scratch(self, layout: TensorInfo) -> str:
        """Declares a workspace tensor with this layout, and returns its name for `add`.

        Each call allocates it anew, uninitialized.
        """
        name = f"scratch {len(self._allocators)}"
        self._infos[name] = layout
        self._allocators.append(self._bind.allocator(layout))
        return name

    def add(
        self, function: Any, n_tiles: int, tensors: Sequence[str | tuple[str, TensorInfo] | None],
        /, **arguments: Any,
    ) -> None:  # fmt: skip
        """Appends a launch of the Triton `function` over `n_tiles` tiles, on the grid of `rows.limited_grid`.

        `tensors` names the function's leading parameters. None, or a name that the call lacks, passes None.
        A pair of a name and a layout passes that tensor with another layout, such as a TMA `Descriptor`.

        The other parameters come by name from `arguments` and the config's keys, and may include `n_tiles`,
        `PERSISTENT`, `INDEX` and `ANY_MASKS` (the profile's `any_masks`). A `PROGRAMS_PER_CORE` among the
        `arguments` overrides the config's for this grid.
        """
        per_core = arguments.get("PROGRAMS_PER_CORE")
        config = self.config.with_meta(PROGRAMS_PER_CORE=per_core) if per_core else self.config
        grid, loop_args = limited_grid(self.launch, config, n_tiles)
        pairs = [item if isinstance(item, tuple) else (item, self._infos.get(item)) for item in tensors]
        infos, positions = (
            [info for _, info in pairs],
            {name: position for position, name in enumerate(self._infos)},
        )
        is_large = any(info.needs_int64 for info in infos if info)
        index = tl.int64 if is_large or self.launch.needs_int64 else tl.int32
        any_masks = self.launch.profile.any_masks
        run = self._bind(function, grid, infos, **loop_args, INDEX=index, ANY_MASKS=any_masks, **arguments)
        first, *others = (positions.get(name, 0) for name, _ in pairs)
        # For a single index, `itemgetter` would give the tensor itself.
        select = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
        self._launches.append((run, select))

    def runner(self) -> Runner:
        """The `Runner`: it takes the stage's tensors, allocates the scratch, and launches in order."""
        allocators, launches = self._allocators, self._launches

        def run(*given: Any) -> None:
            tensors = None, *given, *[allocate() for allocate in allocators]
            for launch, select in launches:
                launch(*select(tensors))

        return run
