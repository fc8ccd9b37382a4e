"""A stand-in for Cambricon's stack: a real `mlu` device type in torch, whose memory is the host's.

Importing it cannot be undone, so only subprocesses have this folder on their path.
"""

from torch_mlu import device, triton_fork  # noqa: F401
