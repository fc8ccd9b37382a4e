"""What the decorator knows of a kernel before any call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernport.errors import unknown_name
from kernport.launch.binding import is_constexpr
from kernport.records import Config
from kernport.records.kernel import KERNEL_NAMES
from kernport.tuning.validity import option_fault

GridRule = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


class _NotGiven:
    pass


NOT_GIVEN = _NotGiven()


@dataclass(frozen=True, kw_only=True)
class Declaration:
    function: Any
    defaults: Mapping[str, Any]
    """Every parameter, in order. One that a config sets has `NOT_GIVEN`, whatever the signature says."""
    constants: Sequence[str]
    axes: Mapping[str, str]
    tile: Sequence[str]
    configs: Sequence[Config]
    live_tiles: int | None
    loops: bool
    uses_dot: bool

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)


def declare(
    function: Any,
    axes: Mapping[str, str] | None,
    tile: Sequence[str] | None,
    configs: Sequence[Config],
    live_tiles: int | None,
    loops: bool,
) -> Declaration:
    if not inspect.isfunction(getattr(function, "fn", None)) or hasattr(function, "base_fn"):
        raise TypeError(f"kernport.portable goes directly above @triton.jit, but got {function!r}")
    if not all(isinstance(config, Config) for config in configs):
        raise TypeError(f"configs takes kernport.Config records, but got {list(configs)!r:.80}")
    if fault := next(filter(None, map(option_fault, configs)), None):
        raise ValueError(f"in the configs of {function.fn.__name__}, {fault}")
    if live_tiles is not None and (type(live_tiles) is not int or live_tiles < 1):
        raise ValueError(f"live_tiles must be a positive integer, not {live_tiles!r}")
    parameters, axes = inspect.signature(function.fn).parameters, dict(axes or {})
    constants = [name for name, parameter in parameters.items() if is_constexpr(parameter)]
    if tile is None:
        tile = _default_tile(function, constants, axes)
    elif isinstance(tile, str):
        tile = [tile]
    configured = {key for config in configs for key in config.meta}
    for kind, names, known in (
        ("constexpr parameter", [*axes, *tile, *configured], constants),
        ("parameter", axes.values(), parameters),
        ("axis of the tile", axes, tile),
    ):
        if unknown := [name for name in names if name not in known]:
            raise unknown_name(kind, unknown[0], known)
    KERNEL_NAMES.add(function.fn.__name__)
    chosen = {*axes, *configured}
    return Declaration(
        function=function,
        defaults={
            name: NOT_GIVEN if name in chosen or parameter.default is parameter.empty else parameter.default
            for name, parameter in parameters.items()
        },
        constants=constants,
        axes=axes,
        tile=tuple(tile),
        configs=tuple(replace(config, source=f"the configs of {function.fn.__name__}") for config in configs),
        live_tiles=live_tiles,
        loops=loops,
        uses_dot="dot" in function.fn.__code__.co_names,
    )


def _default_tile(function: Any, constants: Sequence[str], axes: Mapping[str, str]) -> list[str]:
    tile = [name for name in constants if name.startswith("BLOCK") or name in axes]
    # Three are usually a matmul's M, N and K, whose tile is not their product.
    if not (axes or tile) or len(tile) > 2:
        raise ValueError(
            f"the tile of {function.fn.__name__} is unclear, with {len(tile)} parameters named BLOCK*; "
            "list those that make it up as tile=[...]"
        )
    return tile
