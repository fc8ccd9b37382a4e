"""Counts what runs, for `kernport run`. It must start before the first plan, and costs nothing until then."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from kernport.backends.scope import current_scope
from kernport.planning.plan import Plan

calls: Counter[tuple[str, str, str]] | None = None
"""By the stage's name, its backend and its kernel."""
fallbacks: Counter[tuple[str, str]] = Counter()
"""By what fell back, and why."""


def counted(plan: Plan, run: Callable[..., Any]) -> Callable[..., Any]:
    name = plan.op + " (backward)" * plan.backward
    kernel = plan.kernel and plan.kernel + " (simulated)" * plan.simulated
    key = (name, plan.backend, kernel) if kernel else (name, plan.reason)

    def run_and_count(*tensors: Any) -> Any:
        counter: Any = calls if kernel else fallbacks
        counter[key] += 1
        return run(*tensors)

    return run_and_count


def count_fallback(what: str, reason: str) -> None:
    if calls is not None and not current_scope().observer:
        fallbacks[what, reason] += 1
