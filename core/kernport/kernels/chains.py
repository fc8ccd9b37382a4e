"""A runner that is several launches, on the stage's tensors and on scratch."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Launch, Runner, TensorInfo
from kernport.tuning.sizes import clamp_to_power_of_two

# With its addresses and masks, which a scratchpad keeps as tiles.
_BYTES_AN_ELEMENT = 56


class Chain:
    """Binds the launches in their order. They name their tensors, and a name that the call lacks is None."""

    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        self.launch, self.config, self._bind = launch, config, bind
        self._infos: dict[str | None, TensorInfo | None] = {None: None}
        self._infos.update(launch.tensors.items())
        self._allocators: list[Callable[[], torch.Tensor]] = []
        self._launches: list[tuple[Runner, Callable[[Any], Any]]] = []

    def has(self, name: str) -> bool:
        return self._infos.get(name) is not None

    def info(self, name: str) -> TensorInfo:
        info = self._infos[name]
        assert info
        return info

    def elements(self, most: int) -> int:
        """For the tile of a launch that only moves or adds."""
        return clamp_to_power_of_two(self.launch.profile.budget_bytes // _BYTES_AN_ELEMENT, 256, most)

    def scratch(self, layout: TensorInfo) -> str:
        name = f"scratch {len(self._allocators)}"
        self._infos[name] = layout
        self._allocators.append(self._bind.allocator(layout))
        return name

    def add(
        self, function: Any, n_tiles: int, tensors: Sequence[str | tuple[str, TensorInfo] | None],
        /, **arguments: Any,
    ) -> None:  # fmt: skip
        """A name may come with another layout, such as a descriptor. `PROGRAMS_PER_CORE` caps this grid."""
        per_core = arguments.get("PROGRAMS_PER_CORE")
        config = self.config.with_meta(PROGRAMS_PER_CORE=per_core) if per_core else self.config
        grid, turns = limited_grid(self.launch, config, n_tiles)
        pairs = [item if isinstance(item, tuple) else (item, self._infos.get(item)) for item in tensors]
        infos, positions = [info for _, info in pairs], {name: at for at, name in enumerate(self._infos)}
        is_large = any(info.needs_int64 for info in infos if info)
        index = tl.int64 if is_large or self.launch.needs_int64 else tl.int32
        any_masks = self.launch.profile.any_masks
        run = self._bind(function, grid, infos, **turns, INDEX=index, ANY_MASKS=any_masks, **arguments)
        self._launches.append((run, itemgetter(*(positions.get(name, 0) for name, _ in pairs))))

    def runner(self) -> Runner:
        allocators, launches = self._allocators, self._launches

        def run(*given: Any) -> None:
            tensors = None, *given, *[allocate() for allocate in allocators]
            for launch, pick in launches:
                launch(*pick(tensors))

        return run
