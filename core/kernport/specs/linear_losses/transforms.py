"""What a model does to its head's output before the softmax: a scale, then a soft cap, then a temperature."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.specs.common import as_constant, widened
from kernport.specs.cross_entropy.formulas import is_valid_softcap
from kernport.symbolic.numbers import as_float


class Transform(NamedTuple):
    """A `softcap` of 0 is none."""

    logit_scale: float
    softcap: float
    temperature: float

    def apply(self, raw: Tensor) -> Tensor:
        """In float32 or wider."""
        logits = widened(raw) if self.logit_scale == 1 else widened(raw) * self.logit_scale
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits if self.temperature == 1 else logits / self.temperature

    def chain(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """From the gradient of the `logits` that `apply` gave to that of its input."""
        gradient = gradient * (self.logit_scale / self.temperature)
        return (
            gradient * (1 - (logits * (self.temperature / self.softcap)).square())
            if self.softcap
            else gradient
        )

    def scalars(self, model: str = "") -> dict[str, Any]:
        return {
            f"{model}logit_scale": 0.0 if self.logit_scale == 1 else as_float(self.logit_scale),
            f"{model}softcap": as_float(self.softcap),
            "temperature": as_float(self.temperature),
        }


def checked_transform(
    op: str, logit_scale: Any, softcap: Any, temperature: Any, model: str = ""
) -> Transform:
    """`model` is the prefix of the first two arguments' names."""
    given = {f"{model}logit_scale": logit_scale, f"{model}softcap": softcap, "temperature": temperature}
    numbers = []
    for name, value in given.items():
        value = as_constant(name, value)
        if not (is_valid_softcap(value) and (value is not None or name.endswith("softcap"))):
            raise ValueError(f"{op} expects a positive {name}, and a normal float32, but got {value}")
        numbers.append(float(value or 0))
    return Transform(*numbers)
