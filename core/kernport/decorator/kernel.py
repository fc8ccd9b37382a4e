"""The decorator, and the warm path of what it returns: one look-up, the grid and the launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from kernport.backends import caches
from kernport.backends.scope import current_token
from kernport.decorator.declaration import NOT_GIVEN, Declaration, GridRule, declare
from kernport.decorator.planning import settle
from kernport.launch.binding import integer_kind
from kernport.launch.codegen import listed, unrolled
from kernport.planning import plan_cache
from kernport.planning.plan import Plan
from kernport.records import Config


@overload
def portable(function: Any, /) -> PortableKernel: ...
@overload
def portable(
    *,
    axes: Mapping[str, str] | None = None,
    tile: Sequence[str] | None = None,
    configs: Sequence[Config] = (),
    live_tiles: int | None = None,
    loops: bool = False,
) -> Callable[[Any], PortableKernel]: ...
def portable(
    function: Any = None,
    /,
    *,
    axes: Mapping[str, str] | None = None,
    tile: Sequence[str] | None = None,
    configs: Sequence[Config] = (),
    live_tiles: int | None = None,
    loops: bool = False,
) -> Any:
    """Give a `@triton.jit` kernel the active backend's warp count, pruning, cached launch and simulation.

    axes: the tile sizes that the backend may choose, each with the argument that gives its extent.
    tile: the parameters that make up the tile, the one along memory last. By default, those named `BLOCK*`.
    configs: the candidates, best first. A launch option that the device lacks is left out.
    live_tiles: how many float32 tiles the kernel has at once. By default, one more than it has tensors.
    loops: it has a grid-stride loop along the grid's first axis, so the backend may launch fewer programs.
    """

    def decorate(jitted: Any) -> PortableKernel:
        return PortableKernel(declare(jitted, axes, tile, configs, live_tiles, loops))

    return decorate if function is None else decorate(function)


class PortableKernel:
    """Launch it as `kernel[grid](...)`, which returns the plan. `function` is the undecorated kernel."""

    function: Any

    def __init__(self, declaration: Declaration) -> None:
        self.function = declaration.function
        self._launch = _launch_function(declaration)
        update_wrapper(self, self.function.fn, updated=())  # type: ignore[arg-type]

    def __getitem__(self, grid: GridRule) -> Callable[..., Plan]:
        launch = partial(self._launch, grid)
        # Planning reads addresses and compiles, which no graph can hold.
        return torch.compiler.disable(launch) if is_dynamo_compiling() else launch


def _launch_function(declaration: Declaration) -> Callable[..., Plan]:
    """It has the kernel's own parameters, so that Python binds them."""
    names = list(declaration.defaults)
    extents = set(declaration.axes.values())
    key = [
        f"({name}, {name}.__class__)"
        if name in declaration.constants
        else f"_kp_{'extent' if name in extents else 'kind'}({name})"
        for name in names
    ]
    # A kernel may take these two as parameters, which Triton then fills from the options.
    counts = [name for name in ("num_warps", "num_stages") if name not in names]

    def cold(key: Hashable, token: str, grid: GridRule, *values: Any) -> Callable[..., Plan]:
        run = settle(declaration, token, grid, dict(zip([*names, *counts], values, strict=True)))
        caches.keep(plan_cache.plans, key, run)
        return run

    launch = unrolled(
        f"""
        def unrolled(
            _kp_grid, /, {listed(f"{name}=_kp_defaults[{name!r}]" for name in names)}
            {listed(["*", *(f"{name}=_kp_not_given" for name in counts)] if counts else [])}
        ):
            _kp_token = _kp_current_token()
            _kp_key = _kp_cold, _kp_token, {listed([*key, *counts])}
            _kp_run = _kp_find(_kp_key) or _kp_cold(_kp_key, _kp_token, _kp_grid, {listed([*names, *counts])})
            return _kp_run(_kp_grid, {listed(names)})
        """,
        _kp_defaults=declaration.defaults,
        _kp_not_given=NOT_GIVEN,
        _kp_current_token=current_token,
        _kp_find=plan_cache.plans.get,
        _kp_cold=cold,
        _kp_kind=_kind,
        _kp_extent=_extent,
    )
    launch.__qualname__ = declaration.name  # for Python's own errors about arguments
    return launch


def _kind(value: Any) -> object:
    """All that Triton specializes on, and a tensor's size to within a factor of two."""
    if type(value) is int:
        return integer_kind(value)
    if isinstance(value, torch.Tensor):
        size = value.untyped_storage().nbytes().bit_length()
        return type(value), value.dtype, value.device, value.data_ptr() & 15 == 0, size
    return type(value)


def _extent(value: Any) -> Hashable:
    return _kind(value), (value - 1).bit_length() if type(value) is int else None
