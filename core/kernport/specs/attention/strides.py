"""For `enable()`: the layout of PyTorch's result, which depends on the backend that it would choose."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from kernport.specs.attention.formulas import interleaves_heads, output_interleaves
from kernport.specs.walks import by_position

_by_name = by_position("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FLASH_HEAD_DIM_MULTIPLE = 8
"""On a GPU, FlashAttention pads the head dim to a multiple of this, and returns a slice."""


def from_aten(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """The op's output follows its query's layout, so this gives the query the layout of PyTorch's output."""
    named = _by_name(*args, **kwargs) or {}
    query, wanted = named["query"], _pytorch_interleaves(named)
    if wanted is not None and wanted != output_interleaves(query, named["key"]):
        named["query"] = query.transpose(1, 2).contiguous().transpose(1, 2) if wanted else query.contiguous()
    return named


def matches_pytorch(named: dict[str, Any]) -> bool:
    return _pytorch_interleaves(named) == output_interleaves(named["query"], named["key"])


def _pytorch_interleaves(named: dict[str, Any]) -> bool | None:
    """True if its output is [batch, queries, heads, head dim] in memory, False if contiguous, else None."""
    query: Tensor = named["query"]
    try:
        backend = SDPBackend(torch._fused_sdp_choice(**named))
    except NotImplementedError:  # a device without fused kernels
        return False
    except RuntimeError:  # no backend takes the call, and PyTorch says why
        return None
    if backend == SDPBackend.MATH:
        return False
    if query.dim() != 4:
        return None
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        return min(query.shape[1:3]) > 1
    if (
        backend == SDPBackend.FLASH_ATTENTION
        and not query.is_cpu
        and query.shape[-1] % _FLASH_HEAD_DIM_MULTIPLE
    ):
        return None
    interleaves = interleaves_heads(query)
    # cuDNN's result keeps the query's order for another value head dim only in some torch releases.
    if interleaves and named["value"].shape[-1] != query.shape[-1]:
        return None
    return interleaves if _is_in_order(query.transpose(1, 2) if interleaves else query) else None


def _is_in_order(tensor: Tensor) -> bool:
    """Whether a dense tensor like it is contiguous, and cannot pass for channels-last."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return min(tensor.stride()[:-1]) > 1 and all(a > b for a, b in pairwise(strides))
