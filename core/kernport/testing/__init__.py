"""Checks for backends, generated from each op's spec."""

from kernport.runtime.observation import observe
from kernport.testing.comparison import compare_with_pytorch
from kernport.testing.conformance import Case, Outcome, cases, run_case, unreached_kernels
from kernport.testing.targets import Target, find_targets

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
