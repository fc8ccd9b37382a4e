"""Autocast for a PrivateUse1 device, with CUDA's rules, which vendors copy."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_KEY = "AutocastPrivateUse1"
_LOWER_PRECISION = {
    "_convolution", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "conv1d", "conv2d",
    "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum",
    "gru_cell", "linalg_multi_dot", "linalg_vecdot", "linear", "lstm_cell", "matmul", "mm", "mv", "prelu",
    "rnn_relu_cell", "rnn_tanh_cell", "scaled_dot_product_attention",
}  # fmt: skip
_WIDEST = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add",
    "tensordot", "vdot",
}  # fmt: skip


def register_autocast(library: torch.library.Library) -> None:
    """The other ops that have a rule on CUDA run in float32. `library` is for the namespace `aten`."""
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, partial(_cast_and_call, op, name), _KEY)


def _cast_and_call(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    device_type = torch._C._get_privateuse1_backend_name()

    def is_eligible(value: Any) -> bool:
        is_here = isinstance(value, Tensor) and value.device.type == device_type
        return is_here and value.is_floating_point() and value.dtype != torch.float64

    dtype = torch.get_autocast_dtype(device_type) if name in _LOWER_PRECISION | _WIDEST else torch.float32
    if name in _WIDEST:
        dtype = reduce(torch.promote_types, (x.dtype for x in tree_leaves(args) if is_eligible(x)), dtype)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        args, kwargs = tree_map_only(is_eligible, lambda x: x.to(dtype), (args, kwargs))
        return op(*args, **kwargs)
