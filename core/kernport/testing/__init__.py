"""Checks for backends, generated from each op's spec."""

from kernport.planning.observation import observe
from kernport.testing.comparison import compare_with_pytorch

__all__ = ["compare_with_pytorch", "observe"]
