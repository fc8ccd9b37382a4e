"""Records the plans that run, at no cost to calls outside an observation."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernport.runtime.plan import Plan
from kernport.runtime.scope import scoped

_records: dict[int, list[Plan]] = {}
_numbers = itertools.count(1)


@contextmanager
def observe() -> Iterator[list[Plan]]:
    """Collect the plan of each forward and backward that runs, and fill outputs with NaN before a launch."""
    number = next(_numbers)
    _records[number] = []
    try:
        with scoped(observer=number):
            yield _records[number]
    finally:
        del _records[number]


def recorded(observer: int, plan: Plan, run: Callable[..., Any]) -> Callable[..., Any]:
    def run_and_record(*tensors: Any) -> Any:
        outputs = run(*tensors)
        _records.get(observer, []).append(plan)
        return outputs

    return run_and_record
