"""Checks for backends, generated from each op's spec."""

from kernport.runtime.observation import observe
from kernport.testing.conformance import (
    Case,
    Outcome,
    Target,
    cases,
    find_targets,
    run_case,
    unreached_kernels,
)

__all__ = ["Case", "Outcome", "Target", "cases", "find_targets", "observe", "run_case", "unreached_kernels"]
