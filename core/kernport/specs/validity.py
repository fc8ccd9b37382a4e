"""How an op fails after its kernel finds an out-of-range index."""

from functools import cache

import torch

from kernport.records import TensorInfo

VALID = TensorInfo.dense((), torch.int32)
"""The flag that a kernel then sets to 0."""


def is_invalid(valid: torch.Tensor, message: str) -> bool:
    """As in PyTorch, uses a device-side assert where there is one, and returns False without a sync."""
    if not valid.is_cpu and _asserts_on_device(valid.device):
        torch._assert_async(valid, message)
        return False
    return not valid


@cache
def _asserts_on_device(device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", key)
