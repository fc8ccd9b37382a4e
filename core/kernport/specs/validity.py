"""How an op fails once its kernel has met an index out of range."""

from functools import cache

import torch

from kernport.records import TensorInfo

VALID = TensorInfo.dense((), torch.int32)
"""The output that a kernel clears then."""


def is_invalid(valid: torch.Tensor, message: str) -> bool:
    """As in PyTorch: a device that can assert does so, without waiting, and the caller then goes on."""
    if not valid.is_cpu and _asserts_on_device(valid.device):
        torch._assert_async(valid, message)
        return False
    return not valid


@cache
def _asserts_on_device(device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", key)
