"""Optimizers. Arguments and state dicts are those of `torch.optim`."""

from kernport.optim.adamw import AdamW

__all__ = ["AdamW"]
