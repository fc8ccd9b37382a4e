"""Counts what runs, for `kernport run`. It costs nothing until it starts, and counts only later plans."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from kernport.backends.scope import current_scope
from kernport.planning.plan import Plan

is_counting = False
calls = Counter[tuple[str, ...]]()
"""By the stage's name, its backend and its kernel."""
fallbacks = Counter[tuple[str, ...]]()
"""By what fell back, and why."""


def start() -> None:
    global is_counting
    is_counting = True
    calls.clear()
    fallbacks.clear()


def stage_name(op: str, backward: bool) -> str:
    return f"{op} (backward)" if backward else op


def counted(plan: Plan, run: Callable[..., Any]) -> Callable[..., Any]:
    name, kernel = stage_name(plan.op, plan.backward), plan.kernel
    key = (name, plan.backend, kernel + " (simulated)" * plan.simulated) if kernel else (name, plan.reason)

    def run_and_count(*tensors: Any) -> Any:
        (calls if kernel else fallbacks)[key] += 1
        return run(*tensors)

    return run_and_count


def count_fallback(what: str, reason: str) -> None:
    if is_counting and not current_scope().observer:
        fallbacks[what, reason] += 1
