"""The products that a vendor may replace. These are its library's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.kernels.matmul.library import gemm
from kernport.records import Bind, Launch, TensorInfo


class Product(NamedTuple):
    """`left @ right`, as tensors or layouts. `right` is a weight, or the transpose of one."""

    left: Any
    right: Any


Sum = Callable[[Tensor, Tensor | None, Sequence[Product]], None]
"""Writes a bias or None, plus the products, to its first argument."""
LowRank = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""From `dy`, `lora_b` and `rows`, it fills the gradients of `rows` and `lora_b`."""


@dataclass(frozen=True)
class Gemms:
    launch: Launch
    bind: Bind

    def sum(self, y: TensorInfo, bias: TensorInfo | None, products: Sequence[Product]) -> Sum:
        return chained_sum

    def low_rank(self, dy: TensorInfo, lora_b: TensorInfo, rows: TensorInfo, dlora_b: TensorInfo) -> LowRank:
        def run(dy: Tensor, lora_b: Tensor, rows: Tensor, drows: Tensor, dlora_b: Tensor) -> None:
            gemm(drows, dy, lora_b)
            wgrad(dlora_b, dy, rows)

        return run


def chained_sum(y: Tensor, bias: Tensor | None, products: Sequence[Product]) -> None:
    """Each GEMM accumulates in place. A low-rank product comes first, so its rounding is a small one."""
    first, *others = products
    if bias is None:
        gemm(y, *first)
    else:
        torch.addmm(bias.to(y.dtype), *first, out=y)
    for product in others:
        gemm(y, *product, accumulate=True)


def wgrad(out: Tensor, dy: Tensor, x: Tensor) -> None:
    """In the weight's own dtype. For float32 that takes no cast pass."""
    if out.dtype in (x.dtype, torch.float32):
        gemm(out, dy.T, x)
    else:
        gemm(wide := torch.empty_like(out, dtype=torch.float32), dy.T, x)
        out.copy_(wide)
