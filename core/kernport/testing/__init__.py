"""Checks for backends, generated from each op's spec."""

from kernport.runtime.observation import observe

__all__ = ["observe"]
