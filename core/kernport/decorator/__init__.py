"""`kernport.portable`: a user's own Triton kernel, launched as the active backend launches its own."""

from kernport.decorator.kernel import PortableKernel, portable

__all__ = ["PortableKernel", "portable"]
