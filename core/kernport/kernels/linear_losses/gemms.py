"""The head's three GEMMs: forward, dgrad and wgrad. They go to the vendor's library, which is fastest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernport.kernels.matmul.library import gemm


def logits_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Writes the logits to `out`."""
    for classes in _aligned_slices(len(weight)):
        if bias is None:
            torch.mm(x, weight[classes].T, out=out[:, classes])
        else:
            torch.addmm(bias[classes], x, weight[classes].T, out=out[:, classes])


def dgrad_gemm(out: Tensor, dlogits: Tensor, weight: Tensor, *, accumulate: bool = False) -> None:
    """The input's gradient. `out` may be float32 for fp16 and bf16 operands."""
    for step, classes in enumerate(_aligned_slices(len(weight))):
        a = dlogits[:, classes]
        if a.is_cpu:  # with AMX, a bf16 GEMM picks up a NaN from the padding after an odd row
            a = a.contiguous()
        gemm(out, a, weight[classes], accumulate or step > 0)


def wgrad_gemm(out: Tensor, dlogits: Tensor, x: Tensor, *, accumulate: bool = False) -> None:
    """The weight's gradient. As in `dgrad_gemm`, `accumulate` adds it to what `out` holds."""
    for classes in _aligned_slices(len(out)):
        gemm(out[classes], dlogits[:, classes].T, x, accumulate)


def class_chunk_gradients(
    gradients: Sequence[Tensor | None], dlogits: Tensor, x: Tensor, weight: Tensor, start: int
) -> None:
    """The share of the classes from `start` on in the gradients of the input, the weight and the bias."""
    (dx, dw, dbias), classes = gradients, slice(start, start + dlogits.shape[1])
    if dx is not None:
        dgrad_gemm(dx, dlogits, weight[classes], accumulate=start > 0)
    if dw is not None:
        wgrad_gemm(dw[classes], dlogits, x)
    if dbias is not None:
        dbias[classes] = dlogits.sum(0, dtype=torch.float32)


def float32_accumulator(dx: Tensor | None, n_tokens: int) -> Tensor | None:
    """The accumulator for a gradient: the gradient itself, if it is float32."""
    if dx is None:
        return None
    rows = dx.view(n_tokens, -1)
    return rows if dx.dtype == torch.float32 else torch.empty_like(rows, dtype=torch.float32)


def _aligned_slices(n_classes: int) -> list[slice]:
    """A vocabulary like 50257 gets GEMM kernels that are seven times slower, so its remainder is split off.

    The remainder comes first, so that the only rounding that matters is the one after the large GEMM.
    """
    aligned = n_classes // 8 * 8
    return [slice(aligned, n_classes), slice(aligned)] if 0 < aligned < n_classes else [slice(n_classes)]
