"""One Triton launch with everything settled but its tensors."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from kernport.errors import KernelError
from kernport.records import Config, Descriptor, DeviceProfile, Grid, Launch, Runner, TensorInfo, dtype_name
from kernport.symbolic.numbers import example, pinned
from kernport.symbolic.trace import is_tracing
from kernport.tuning.limits import check_config, check_grid


@dataclass(frozen=True, kw_only=True)
class Binding:
    function: Any
    grid: tuple[int, int, int]
    tensors: Sequence[TensorInfo | None]
    scalars: Mapping[str, Any]
    """The function's other parameters, in its order."""
    options: Mapping[str, Any]

    def for_the_compiler(self) -> Binding:
        """With the traced call's own numbers in place of any symbols."""
        tensors = [
            info and replace(info, **{name: example(value) for name, value in vars(info).items()})
            for info in self.tensors
        ]
        scalars = {name: example(value) for name, value in self.scalars.items()}
        return replace(self, grid=example(self.grid), tensors=tensors, scalars=scalars)

    def stand_ins(self) -> list[Any]:
        return self.arguments([info and _StandIn(info) for info in self.tensors])

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        """The tensors as Triton takes them."""
        return [
            describer(info)(tensor) if isinstance(info, Descriptor) else tensor
            for info, tensor in zip(self.tensors, tensors, strict=True)
        ]


def describer(info: Descriptor) -> Callable[[Any], Any]:
    """From a tensor to Triton's descriptor of it. Its checks take microseconds, so they run only once."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    kind, arguments = (
        TensorDescriptor,
        [_StandIn(info), list(info.shape), list(info.strides), list(info.block)],
    )
    if info.for_gluon:
        from triton.experimental.gluon import language
        from triton.experimental.gluon.nvidia import hopper

        kind, dtype = hopper.TensorDescriptor, getattr(language, dtype_name(info.dtype))
        arguments.append(language.NVMMASharedLayout.get_default_for(list(info.block), dtype))
    fields = vars(kind(*arguments))
    del fields["base"]

    def describe(tensor: Any) -> Any:
        descriptor = object.__new__(kind)
        descriptor.__dict__.update(fields, base=tensor)
        return descriptor

    return describe


Load = Callable[[Binding], Runner]
"""Makes a binding runnable: on a device, in the interpreter, or only as far as a binary."""
Prepare = Callable[[Launch, Config], tuple[Runner, tuple[Grid, ...]]]
"""`prepare`, for one device."""
Allocator = Callable[[TensorInfo], Callable[[], torch.Tensor]]


def _allocate_nothing(layout: TensorInfo) -> Callable[[], torch.Tensor]:
    return partial(layout.empty, "meta")


class Binder:
    """The `Bind` that a schedule gets."""

    def __init__(
        self, profile: DeviceProfile, config: Config, load: Load, allocator: Allocator = _allocate_nothing
    ) -> None:
        self._profile, self._config, self._load, self._allocator = profile, config, load, allocator
        self.grids: list[Grid] = []

    def using(self, **changes: Any) -> Binder:
        other = copy(self)  # it shares the list of grids
        other._config = replace(self._config, **changes)
        return other

    def allocator(self, layout: TensorInfo) -> Callable[[], torch.Tensor]:
        return self._allocator(layout)

    def __call__(
        self, function: Any, grid: Grid, tensors: Sequence[TensorInfo | None], /, **scalars: Any
    ) -> Runner:
        check_grid(self._profile, grid)
        self.grids.append(grid)
        given = ChainMap(scalars, dict(self._config.meta))
        wanted = parameters_of(function.fn)[len(tensors) :]
        values = {parameter.name: given.get(parameter.name, parameter.default) for parameter in wanted}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise TypeError(f"{function.fn.__name__} got no value for {', '.join(missing)}")
        x, y, z = (*grid, 1, 1)[:3]
        options = self._config.launch_options
        binding = Binding(function=function, grid=(x, y, z), tensors=tensors, scalars=values, options=options)
        return self._load(_with_one_binary(binding) if is_tracing() else binding)


def _with_one_binary(binding: Binding) -> Binding:
    """Guards all that Triton specializes on, so that the calls of a plan template can share a binary."""
    scalars, parameters = dict(binding.scalars), parameters_of(binding.function.fn)
    unspecialized = getattr(binding.function, "do_not_specialize", None) or ()
    for position, parameter in enumerate(parameters):
        value = scalars.get(parameter.name)
        if is_constexpr(parameter) or isinstance(value, tuple):
            if parameter.name in scalars:
                scalars[parameter.name] = pinned(value)
        elif isinstance(value, int):
            integer_kind(
                value, specialized=not (parameter.name in unspecialized or position in unspecialized)
            )
    for info in filter(None, binding.tensors):
        bool(info.span * info.dtype.itemsize < 2**31)  # some backends then use 32-bit buffer offsets
        pinned(getattr(info, "block", ()))
    return replace(binding, scalars=scalars)


def integer_kind(value: int, *, specialized: bool = True) -> tuple[bool, ...]:
    """Integer arguments that agree in this share a binary."""
    return (
        -(2**31) <= value < 2**31,
        value >= 2**63,
        specialized and value == 1,
        specialized and value % 16 == 0,
    )


def is_constexpr(parameter: inspect.Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def prepare(
    launch: Launch, config: Config, load: Load, allocator: Allocator = _allocate_nothing
) -> tuple[Runner, tuple[Grid, ...]]:
    """The kernel's runner with this config, and the grid of each of its launches."""
    check_config(launch, config)
    binder = Binder(launch.profile, config, load, allocator)
    return launch.kernel.schedule.prepare(launch, config, binder), tuple(binder.grids)


def list_bindings(launch: Launch, config: Config) -> list[Binding]:
    """The kernel's launches with this config. Nothing is compiled."""
    bindings = []

    def load(binding: Binding) -> Runner:
        bindings.append(binding)
        return load_nothing(binding)

    prepare(launch, config, load)
    return bindings


def load_nothing(binding: Binding) -> Runner:
    """For plans that are only looked at."""

    def refuse(*tensors: Any) -> None:
        raise KernelError(f"{binding.function.fn.__name__} was planned, but not loaded")

    return refuse


@cache
def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


class _StandIn:
    """What Triton's compiler asks of a tensor."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self.dtype = info.dtype

    def data_ptr(self) -> int:
        return 0 if self._info.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return self._info.span * self.dtype.itemsize
