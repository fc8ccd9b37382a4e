"""Portable Triton kernels, and the helpers from which a vendor builds its own.

They use only Triton 3.2's language, which some vendors' forks are based on. These modules import Triton,
so a plugin imports them only from the modules that its `Kernel.code` names. What a module lists in
`__all__` is public, and nothing else.
"""
