"""A benchmark run's results. Times are microseconds, and `both` is forward plus backward."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernport.bench.peers import IMPLEMENTATIONS, OURS
from kernport.records import Benchmark


@dataclass(frozen=True, kw_only=True)
class Timing:
    forward_us: float
    both_us: float | None
    """None for a peer whose backward fails."""
    peak_bytes: int | None = None
    """Allocated during forward plus backward, beyond the inputs and the upstream gradient."""
    no_grad_us: float | None = None
    """In a row of host costs: the forward of inputs that require no gradient."""


@dataclass(frozen=True, kw_only=True)
class Row:
    op: str
    shape: tuple[int, ...]
    dtype: str
    dim: int
    variant: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Timing]
    floor: Timing | None = None
    """The memory roofline: minimum traffic divided by copy bandwidth. None in a row of host costs."""
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each peer that raised."""

    @property
    def label(self) -> str:
        call = Benchmark(
            shape=self.shape, dtype=getattr(torch, self.dtype), dim=self.dim, variant=self.variant
        )
        return f"{self.op} {call.label}"

    @property
    def speedup(self) -> float | None:
        """Forward plus backward, over the fastest peer."""
        peers = [timing.both_us for name, timing in self.timings.items() if name != OURS and timing.both_us]
        ours = self.timings[OURS].both_us
        return min(peers) / ours if peers and ours else None

    @property
    def forward_speedup(self) -> float | None:
        peers = [timing.forward_us for name, timing in self.timings.items() if name != OURS]
        return min(peers) / self.timings[OURS].forward_us if peers else None

    @property
    def forward_floor_share(self) -> float | None:
        return self.floor.forward_us / self.timings[OURS].forward_us if self.floor else None

    def floor_share(self, name: str = OURS) -> float | None:
        least, taken = self.floor and self.floor.both_us, self.timings[name].both_us
        return least / taken if least and taken else None


@dataclass(frozen=True, kw_only=True)
class Report:
    device: str
    versions: dict[str, str]
    copy_bytes_per_second: float
    rows: list[Row]
    host: list[Row]
    """Wall time of warm small calls."""

    @property
    def mean_speedup(self) -> float | None:
        speedups = [row.speedup for row in self.rows if row.speedup]
        return statistics.geometric_mean(speedups) if speedups else None


def timed_names(rows: Sequence[Row]) -> list[str]:
    """The implementations that any of the rows has, in the order in which tables and charts show them."""
    return [name for name in IMPLEMENTATIONS if any(name in row.timings for row in rows)]
