"""The losses as modules."""

import math
from typing import Any

import torch
from torch import Tensor

from kernport.ops import cross_entropy, jsd, kl_div, linear_cross_entropy


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """As `torch.nn.CrossEntropyLoss`, with the extra options of `kernport.ops.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
        overwrite_input: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap, self.z_loss, self.overwrite_input = softcap, z_loss, overwrite_input

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
            overwrite_input=self.overwrite_input,
        )


class LinearCrossEntropyLoss(torch.nn.Module):
    """As `torch.nn.LinearCrossEntropyLoss`, which older releases lack. `linear` is the LM head."""

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        softcap: float | None = None,
        z_loss: float = 0.0,
        low_memory: bool = False,
    ) -> None:
        super().__init__()
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(f"weight must have the shape [{num_classes}], but has {list(weight.shape)}")
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(f"label_smoothing must be between 0 and 1, but is {label_smoothing}")
        self.register_buffer("weight", weight)
        self.linear = torch.nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)
        self.num_classes, self.out_features, self.reduction = num_classes, tuple(out_features), reduction
        self.ignore_index, self.label_smoothing, self.options = ignore_index, label_smoothing, options
        self.softcap, self.z_loss, self.low_memory = softcap, z_loss, low_memory

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        linear_weight: Tensor = self.linear.weight
        if self.out_features:
            linear_weight = linear_weight.unflatten(0, (self.num_classes, *self.out_features))
        return linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
            softcap=self.softcap,
            z_loss=self.z_loss,
            low_memory=self.low_memory,
        )


class KLDivLoss(torch.nn.KLDivLoss):
    """As `torch.nn.KLDivLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class JSDLoss(torch.nn.Module):
    """`kernport.ops.jsd` between a student's and a teacher's log-probabilities."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        if not 0 <= beta <= 1:
            raise ValueError(f"beta must be between 0 and 1, but is {beta}")
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, input: Tensor, target: Tensor, labels: Tensor | None = None) -> Tensor:
        return jsd(input, target, self.beta, labels, self.ignore_index)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, ignore_index={self.ignore_index}"
