"""Checks for backends, generated from each op's spec."""

from kernport.planning.observation import observe
from kernport.testing.bare import bare_device
from kernport.testing.comparison import compare_with_pytorch

__all__ = ["bare_device", "compare_with_pytorch", "observe"]
