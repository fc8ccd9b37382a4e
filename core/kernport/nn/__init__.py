"""The ops as modules. Arguments and state dicts are those of `torch.nn`."""

from kernport.nn.gated import GatedMLP
from kernport.nn.losses import CrossEntropyLoss, JSDLoss, KLDivLoss, LinearCrossEntropyLoss
from kernport.nn.norms import LayerNorm, RMSNorm

__all__ = [
    "CrossEntropyLoss",
    "GatedMLP",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
]
