from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "meta", dict(self.meta))
        object.__setattr__(self, "options", dict(self.options))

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
