"""Records the plans that run, at no cost to calls outside an observation."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from kernport.backends.scope import Scope, scoped
from kernport.launch.allocation import DeviceAllocator
from kernport.planning.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Observation:
    plans: list[Plan] = field(default_factory=list)
    allocator: DeviceAllocator | None = None
    """Makes the outputs and the scratch."""
    falls_back: bool = False
    """Whether a stage that no kernel takes gets the reference, even under `strict()`."""
    is_dry: bool = False
    """Whether simulated kernels are only planned. Their outputs stay unwritten, so no value is checked."""
    run_reference: Callable[..., Any] | None = None
    """Gets such a stage's reference and its tensors, and may run it elsewhere."""


_observations: dict[int | None, Observation] = {}
_numbers = itertools.count(1)


def observe() -> AbstractContextManager[list[Plan]]:
    """Collect the plan of each forward and backward that runs, and fill outputs with NaN before a launch."""
    return observing(Observation())


@contextmanager
def observing(observation: Observation) -> Iterator[list[Plan]]:
    number = next(_numbers)
    _observations[number] = observation
    try:
        with scoped(observer=number):
            yield observation.plans
    finally:
        del _observations[number]


def observation_of(scope: Scope) -> Observation:
    """A blank one outside an observation, and for a backward that runs after its end."""
    return _observations.get(scope.observer) or Observation()


def recorded(scope: Scope, plan: Plan, run: Callable[..., Any]) -> Callable[..., Any]:
    def run_and_record(*tensors: Any) -> Any:
        outputs = run(*tensors)
        observation_of(scope).plans.append(plan)
        return outputs

    return run_and_record
