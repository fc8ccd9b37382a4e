"""Autocast's rules, for a device whose torch registers none. They are CUDA's."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from kernport.integrations.bare.forms import Call
from kernport.integrations.bare.overloads import find_overload
from kernport.integrations.overrides import tensors_among
from kernport.records import FLOAT_DTYPES

# The dispatcher knows which ops have a rule, but not the rule. All but these run in float32.
_LOWER_PRECISION = {
    "_convolution", "_scaled_dot_product_flash_attention", "_thnn_fused_gru_cell", "_thnn_fused_lstm_cell",
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "conv1d", "conv2d", "conv3d",
    "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum",
    "gru_cell", "linalg_multi_dot", "linalg_vecdot", "linear", "lstm_cell", "matmul", "mm", "mv", "prelu",
    "rnn_relu_cell", "rnn_tanh_cell", "scaled_dot_product_attention",
}  # fmt: skip
_WIDEST = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add",
    "tensordot", "vdot",
}  # fmt: skip


def autocast_kernels(device_type: str) -> Iterator[tuple[OpOverload, Call]]:
    return ((op, _rule(op, device_type)) for op in _ops_with_rules())


@cache
def _ops_with_rules() -> list[OpOverload]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return [op for name in names if name.startswith("aten::") and (op := find_overload(name))]


def _rule(op: OpOverload, device_type: str) -> Call:
    name, names = op.overloadpacket.__name__, [argument.name for argument in op._schema.arguments]
    dtype_position = names.index("dtype") if "dtype" in names else None

    def is_eligible(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES and value.device.type == device_type

    def cast(value: Any, dtype: torch.dtype) -> Any:
        if type(value) is list:
            return [cast(item, dtype) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            if dtype_position is not None:  # the op casts in its own pass
                if len(args) <= dtype_position and kwargs.get("dtype") is None and is_eligible(args[0]):
                    kwargs["dtype"] = torch.float32
                return op(*args, **kwargs)
            lower = torch.get_autocast_dtype(device_type)
            is_lower = name in _LOWER_PRECISION or (
                name in _WIDEST and all(x.dtype == lower for x in tensors_among(args) if is_eligible(x))
            )
            dtype = lower if is_lower else torch.float32
            return op(*[cast(arg, dtype) for arg in args], **{k: cast(v, dtype) for k, v in kwargs.items()})

    return kernel
