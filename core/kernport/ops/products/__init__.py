"""The matrix products. Their gradients are made of one another."""

from kernport.ops.products.matrices import addmm, bmm, mm, mv
from kernport.ops.products.scaled import scaled_mm

__all__ = ["addmm", "bmm", "mm", "mv", "scaled_mm"]
