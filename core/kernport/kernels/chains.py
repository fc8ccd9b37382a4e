"""A runner that is several launches, on the stage's tensors and on scratch."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl

from kernport.kernels.rows import limited_grid
from kernport.records import Bind, Config, Launch, Runner, TensorInfo

__all__ = ["Chain"]


class Chain:
    """Builds a schedule's runner from launches that name their tensors.

    In `prepare`, `add` the launches in their order, and return `runner()`.
    """

    def __init__(self, launch: Launch, config: Config, bind: Bind) -> None:
        self.launch, self.config, self._bind = launch, config, bind
        self._infos: dict[str | None, TensorInfo | None] = {None: None}
        self._infos.update(launch.tensors.items())
        self._allocators: list[Callable[[], torch.Tensor]] = []
        self._launches: list[tuple[Runner, Callable[[Any], Any]]] = []

    def has(self, name: str) -> bool:
        """Whether the call has this tensor, and it is not None."""
        return self._infos.get(name) is not None

    def info(self, name: str) -> TensorInfo:
        """The layout of a tensor that the chain `has`."""
        info = self._infos[name]
        assert info
        return info

    def scratch(self, layout: TensorInfo) -> str:
        """The name of a tensor that each call allocates, and does not fill."""
        name = f"scratch {len(self._allocators)}"
        self._infos[name] = layout
        self._allocators.append(self._bind.allocator(layout))
        return name

    def add(
        self, function: Any, n_tiles: int, tensors: Sequence[str | tuple[str, TensorInfo] | None],
        /, **arguments: Any,
    ) -> None:  # fmt: skip
        """Binds a Triton function, with a program for each tile as far as the device's grid allows.

        A name that the call lacks gives None, and one may come with another layout, such as a descriptor.
        Besides its `arguments` and the config's keys, the function may take `n_tiles`, `PERSISTENT`, `INDEX`
        and `ANY_MASKS`. A `PROGRAMS_PER_CORE` among the arguments overrules the config's for this grid.
        """
        per_core = arguments.get("PROGRAMS_PER_CORE")
        config = self.config.with_meta(PROGRAMS_PER_CORE=per_core) if per_core else self.config
        grid, loop_args = limited_grid(self.launch, config, n_tiles)
        pairs = [item if isinstance(item, tuple) else (item, self._infos.get(item)) for item in tensors]
        infos, positions = [info for _, info in pairs], {name: at for at, name in enumerate(self._infos)}
        is_large = any(info.needs_int64 for info in infos if info)
        index = tl.int64 if is_large or self.launch.needs_int64 else tl.int32
        any_masks = self.launch.profile.any_masks
        run = self._bind(function, grid, infos, **loop_args, INDEX=index, ANY_MASKS=any_masks, **arguments)
        self._launches.append((run, itemgetter(*(positions.get(name, 0) for name, _ in pairs))))

    def runner(self) -> Runner:
        """It takes the stage's tensors, allocates the scratch, and launches."""
        allocators, launches = self._allocators, self._launches

        def run(*given: Any) -> None:
            tensors = None, *given, *[allocate() for allocate in allocators]
            for launch, pick in launches:
                launch(*pick(tensors))

        return run
