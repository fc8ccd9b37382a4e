"""Picks the fastest candidate config, once per bucket. The caller supplies the timing function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernport.records import Config, Launch
from kernport.tuning.buckets import bucket_of
from kernport.tuning.cache import load_result, save_result
from kernport.tuning.table_entries import entry_for

# A smaller win over the default config is probably noise.
_MARGIN = 0.02
# No launch takes a day, so such a time comes from a damaged file.
_MAX_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Tuning:
    seconds: Mapping[Config, float]
    """Each candidate that could run, starting with the default config (`rule`)."""
    timed_now: bool
    saved: bool = True

    @property
    def rule(self) -> Config:
        return next(iter(self.seconds))

    @property
    def winner(self) -> Config:
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] < (1 - _MARGIN) * self.seconds[self.rule] else self.rule


class Autotuner:
    """A cached result only picks among the current candidates, so it cannot introduce a bad config."""

    def __init__(self, launch: Launch, candidates: Sequence[Config], source: str, triton: str) -> None:
        profile = launch.profile
        key = {
            "device": {"name": profile.name, "arch": profile.arch, "cores": profile.cores},
            "kernel": launch.kernel.name,
            "source": source,
            "triton": triton,
            "bucket": bucket_of(launch),
            "candidates": list(map(entry_for, candidates)),
        }
        self._candidates = candidates
        self._key: dict[str, Any] = json.loads(json.dumps(key, default=str))  # as it reads back

    def load_cached(self) -> Tuning | None:
        times = load_result(self._key)
        if not isinstance(times, list) or len(times) != len(self._candidates):
            return None
        if not all(time is None or _is_seconds(time) for time in times):
            return None
        return self._tuning(times, timed_now=False)

    def run(self, time: Callable[[Config], float | None]) -> Tuning | None:
        """`time` gives a candidate's seconds, or None if it cannot run."""
        times = list(map(time, self._candidates))
        if all(seconds is None for seconds in times):
            return None
        return self._tuning(times, timed_now=True, saved=save_result(self._key, times))

    def _tuning(self, times: Sequence[float | None], **facts: bool) -> Tuning | None:
        ran = {config: time for config, time in zip(self._candidates, times, strict=True) if time is not None}
        return Tuning(seconds=ran, **facts) if ran else None


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _MAX_SECONDS
