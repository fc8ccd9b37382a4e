"""Checks for backends, generated from each op's spec."""

from kernport.runtime.observation import observe
from kernport.testing.comparison import compare_with_pytorch

__all__ = ["compare_with_pytorch", "observe"]
