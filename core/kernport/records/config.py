from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from kernport.symbolic.numbers import pinned
from kernport.symbolic.trace import is_tracing

# Far past any real size, and still safe in a pruner's floating-point arithmetic.
_MOST = 2**40
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Launch parameters. They change how fast a kernel runs, never what it computes."""

    meta: Mapping[str, Any] = field(default_factory=dict)
    """The kernel's own keys, such as `BLOCK_N`."""
    num_warps: int | None = None
    """None leaves it to the backend's heuristic."""
    num_stages: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The vendor's launch options, such as `maxnreg`."""
    when: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """In a table: the only calls that this config is for, and is tried first on. Empty means any call."""
    source: str = field(default="", compare=False, repr=False)
    """The table and the entry that it came from, for errors."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "meta", dict(self.meta))
        object.__setattr__(self, "options", dict(self.options))
        if is_tracing():  # a plan template has one config
            for values in self.meta, self.options, vars(self):
                values.update({name: pinned(value) for name, value in values.items()})  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((frozenset(self.meta.items()), self.num_warps, self.num_stages))

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in {**self.meta, **self.launch_options}.items())

    @property
    def launch_options(self) -> dict[str, Any]:
        """All that goes to Triton rather than to the kernel."""
        counts = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        return {key: count for key, count in counts.items() if count is not None} | dict(self.options)

    def with_meta(self, **meta: Any) -> Config:
        return replace(self, meta={**self.meta, **meta})


@dataclass(frozen=True, kw_only=True)
class ConfigKey:
    """The values of one config key that some call can use. By default, the positive integers."""

    kind: type = int
    """`bool`, `int`, `float`, `str`, or `object` for any."""
    least: float = 1
    most: float = _MOST
    power_of_two: bool = False
    choices: tuple[Any, ...] = ()
    """The only values, if there are any here."""

    def fault(self, name: str, value: Any) -> str | None:
        """What is wrong with the value. A pruner may round it to a power of two, so that is left open."""
        wanted = self._wanted(value)
        return wanted and f"{name} must be {wanted}, not {_shown(value)}"

    def _wanted(self, value: Any) -> str | None:
        if self.kind is bool:
            return None if isinstance(value, Integral) and value in (0, 1) else _KINDS[bool]
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        fits = {int: is_number and isinstance(value, Integral), float: is_number}
        if not fits.get(self.kind, isinstance(value, self.kind)):
            return _KINDS.get(self.kind, self.kind.__name__)
        if self.choices:
            return None if value in self.choices else f"one of {', '.join(map(repr, self.choices))}"
        if is_number and not self.least <= value <= self.most:
            return f"at most {self.most:,}" if value > self.most else f"at least {self.least:,}"
        return None


def powers_of_two(*names: str) -> dict[str, ConfigKey]:
    """For `Schedule.config_keys`: keys that size a `tl.arange`."""
    return dict.fromkeys(names, ConfigKey(power_of_two=True))


def _shown(value: Any) -> str:
    # Python refuses to print an integer of thousands of digits.
    is_huge = isinstance(value, int) and value.bit_length() > 64
    return f"a number of {value.bit_length()} bits" if is_huge else reprlib.repr(value)
