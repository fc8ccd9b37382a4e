"""scaled_dot_product_attention. Its stages get query, key and value with one batch shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from kernport.dispatch.interception import wants_gradient
from kernport.records import (
    FLOAT_DTYPES,
    AtenOp,
    Backward,
    Benchmark,
    OpSpec,
    Options,
    Stage,
    Tensors,
    dtype_name,
    kernel_family,
)
from kernport.records.untimed import library_by_default
from kernport.specs.attention import formulas, problems, samples, strides
from kernport.specs.catalog import define
from kernport.specs.common import NOT_FLOATING, is_floating
from kernport.specs.precision import allows_tf32, lowered
from kernport.specs.walks import IRREGULAR, Staged

_NAME = "scaled_dot_product_attention"
# Tensor cores do about this many multiply-adds while memory delivers one element.
_MACS_PER_ELEMENT = 128


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`. Its gradients are the same on every call."""
    _check_lengths(key, value)
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _check_lengths(key: Any, value: Any) -> None:
    """Not all of PyTorch's kernels check this."""
    if not is_floating(key, value) or key.is_nested or value.is_nested or min(key.dim(), value.dim()) < 2:
        return
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_NAME} expects a value for each key, but got {value.shape[-2]} for {key.shape[-2]}"
        )


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Staged:
    if not is_floating(query, key, value):
        return NOT_FLOATING
    if type(dropout_p) is not float and isinstance(dropout_p, Tensor):
        return IRREGULAR
    if dropout_p != 0:
        return "it has dropout"
    if query.is_nested or key.is_nested or value.is_nested:
        return "a tensor is nested"
    if _is_any_autocast_enabled():
        query, key, value, attn_mask = lowered(query, key, value, attn_mask)
    q, k, v = query.shape, key.shape, value.shape
    if not (
        type(is_causal) is type(enable_gqa) is bool
        and (scale is None or isinstance(scale, (float, int)))
        and query.dtype == key.dtype == value.dtype
        and min(len(q), len(k), len(v)) >= 2 + enable_gqa
        and q[-1] == k[-1]
        and k[-2] == v[-2]
        and (attn_mask is None or (not is_causal and _is_ordinary_mask(attn_mask, query, key)))
    ):
        return IRREGULAR
    # Refused this early so that a traced call, too, keeps PyTorch's backward and its linear memory.
    if query.dtype not in FLOAT_DTYPES:
        return f"no kernel takes {dtype_name(query.dtype)}"
    if k[-1] > problems.MAX_HEAD_DIM or v[-1] > problems.MAX_HEAD_DIM:
        return f"a head is wider than {problems.MAX_HEAD_DIM}"
    is_grouped = enable_gqa and len(q) == len(k) and q[:-3] == k[:-3] and k[-3] > 0 and q[-3] % k[-3] == 0
    dtype = query.dtype
    if k[:-2] != v[:-2] or not (is_grouped or q[:-2] == k[:-2]):
        if _sums_gradients(query, key, value):  # the copies' gradients must not be rounded before the sum
            query, key, value = query.float(), key.float(), value.float()
            attn_mask = attn_mask.float() if attn_mask is not None and attn_mask.dtype == dtype else attn_mask
        if not (broadcast := _broadcast_batches(query, key, value, enable_gqa)):
            return IRREGULAR
        query, key, value = broadcast
    keeps = wants_gradient(query, key, value, attn_mask)
    options = is_causal, None if scale is None else float(scale), allows_tf32(query, "matmul")
    return (query, key, value, attn_mask), (*options, keeps, dtype)


def _sums_gradients(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether autograd would sum a broadcast input's gradient. Over a GQA group, the kernels do that."""
    is_mqa = key.shape[:-2] == value.shape[:-2] == (*query.shape[:-3], 1)
    return wants_gradient(query, key, value) and not is_mqa


def _is_ordinary_mask(mask: Any, query: Tensor, key: Tensor) -> bool:
    """It may not have dims that the scores lack. PyTorch's subclasses stand for masks that have no values."""
    if not isinstance(mask, Tensor) or mask.is_nested or hasattr(mask, "variant"):
        return False
    q, k = query.shape, key.shape
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    if not 2 <= mask.dim() <= max(len(q), len(k)):
        return False
    for dim in range(-mask.dim(), 0):
        of_query, of_key = q[dim] if dim >= -len(q) else 1, k[dim] if dim >= -len(k) else 1
        size = k[-2] if dim == -1 else of_query if dim == -2 or of_query != 1 else of_key
        if mask.shape[dim] != 1 and mask.shape[dim] != size:
            return False
    return True


def _broadcast_batches(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Tensor, ...] | None:
    """Views, whose gradients autograd sums back. Key and value keep as few heads as GQA allows."""
    rank = max(query.dim(), key.dim(), value.dim())
    shapes = [(1,) * (rank - tensor.dim()) + tuple(tensor.shape[:-2]) for tensor in (query, key, value)]
    common = []
    for dim, sizes in enumerate(zip(*shapes, strict=True)):
        common.append(sizes[0] if sizes[0] != 1 else sizes[1] if sizes[1] != 1 else sizes[2])
        if grouped and dim == rank - 3:
            if min(sizes) == 0 or sizes[0] % sizes[1] or sizes[0] % sizes[2]:
                return None
        elif any(size != 1 and size != common[-1] for size in sizes):
            return None
    *batch, heads = common
    k_heads, v_heads = shapes[1][-1], shapes[2][-1]
    kv_heads = max(k_heads, v_heads) if heads else 0
    if kv_heads and (kv_heads % k_heads or kv_heads % v_heads):
        kv_heads = math.lcm(k_heads, v_heads)
    if k_heads != 1 and k_heads != kv_heads:
        key = key.repeat_interleave(kv_heads // k_heads, -3)
    if v_heads != 1 and v_heads != kv_heads:
        value = value.repeat_interleave(kv_heads // v_heads, -3)
    pairs = (query, heads), (key, kv_heads), (value, kv_heads)
    return tuple([tensor.expand(*batch, count, *tensor.shape[-2:]) for tensor, count in pairs])


def _save(
    tensors: Tensors, options: Options, outputs: Tensors, needs: Sequence[bool]
) -> tuple[Tensors, Options]:
    causal, scale, tf32, _, _ = options
    needs_query, needs_key, needs_value, needs_mask, *_ = needs
    return (*tensors, *outputs), (causal, scale, tf32, (needs_query, needs_key, needs_value, needs_mask))


def _present(output: Tensor, options: Options) -> Tensor:
    _, _, _, _, result_dtype = options
    return output.to(result_dtype)


def _work(query: Tensor, key: Tensor, *others: Any, **keywords: Any) -> tuple[torch.device, int]:
    if query.is_nested or key.is_nested or key.dim() < 2:
        return query.device, 0
    return query.device, 2 * key.numel() + query.numel() * key.shape[-2] // _MACS_PER_ELEMENT


_CODE = "kernport.kernels.attention.schedules"
_KERNELS = [
    *kernel_family(_NAME, stages="forward", uses_dot=True, split=f"{_CODE}:Split", tiled=f"{_CODE}:Tiled"),
    *kernel_family(_NAME, stages="backward", uses_dot=True, tiled=f"{_CODE}:TiledBackward"),
]

scaled_dot_product_attention = define(
    OpSpec(
        name=_NAME,
        reference=_scaled_dot_product_attention,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale, "
            "bool allows_tf32, bool keeps, ScalarType result_dtype) -> (Tensor, Tensor?)",
            reference=formulas.forward,
            describe=problems.describe,
        ),
        backward=Backward(
            schema="(Tensor upstream, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor output, "
            "Tensor? stats, bool causal, float? scale, bool allows_tf32, bool[] needs) "
            "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
            reference=formulas.backward,
            describe=problems.describe_backward,
            save=_save,
        ),
        results=1,
        present=_present,
        falls_back_whole=True,
        kernels=library_by_default(_KERNELS, "bmm", "bmm.out"),
        aten=[
            AtenOp(name=_NAME, arguments=strides.from_aten, work=_work, same_strides=strides.matches_pytorch)
        ],
        samples=samples.SAMPLES,
        error_samples=samples.ERROR_SAMPLES,
        example=samples.example,
        benchmarks=[
            Benchmark(shape=(4, 32, 4096, 128), variant={"causal": True}),
            Benchmark(shape=(16, 16, 1024, 64)),
            Benchmark(shape=(2, 32, 4096, 128), variant={"window": 1024, "shared_heads": 8}),
            Benchmark(shape=(4, 32, 1, 128), variant={"keys": 32768, "shared_heads": 8}),
        ],
        small_shape=(1, 4, 32, 64),
    )
)
