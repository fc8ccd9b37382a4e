"""Checks for backends, generated from each op's spec."""

from kernport.runtime.observation import observe
from kernport.testing.comparison import compare_with_pytorch
from kernport.testing.conformance import (
    Case,
    Outcome,
    Target,
    cases,
    find_targets,
    run_case,
    unreached_kernels,
)

__all__ = [
    "Case",
    "Outcome",
    "Target",
    "cases",
    "compare_with_pytorch",
    "find_targets",
    "observe",
    "run_case",
    "unreached_kernels",
]
