"""The experts' gated activation, in plain PyTorch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.errors import unknown_name
from kernport.specs.common import as_constant
from kernport.specs.gated.activations import ACTIVATIONS, share_and_slope
from kernport.symbolic.numbers import as_float

GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
GATE_SCHEMA = "str activation, float alpha, float limit, float up_offset, bool interleaved"


class Gate(NamedTuple):
    """The options that both stages begin with. A `limit` of 0 means no clamp."""

    activation: str
    alpha: float
    limit: float
    up_offset: float
    interleaved: bool

    def split(self, h: Tensor) -> tuple[Tensor, Tensor]:
        width = h.shape[-1] // 2
        return (h[..., ::2], h[..., 1::2]) if self.interleaved else (h[..., :width], h[..., width:])

    def clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_offset if self.up_offset else up

    def apply(self, h: Tensor) -> Tensor:
        gate, up = self.clamped(*self.split(h))
        return up * (
            ACTIVATIONS[self.activation](gate) if self.alpha == 1 else gate * (self.alpha * gate).sigmoid()
        )

    def gradient(self, upstream: Tensor, h: Tensor) -> Tensor:
        raw_gate, raw_up = self.split(h)
        gate, up = self.clamped(raw_gate, raw_up)
        share, slope = share_and_slope(self.alpha * gate, self.activation)
        dgate, dup = upstream * up * (share + self.alpha * gate * slope), upstream * gate * share
        if self.limit:
            dgate, dup = dgate.where(raw_gate <= self.limit, 0), dup.where(raw_up.abs() <= self.limit, 0)
        return torch.stack([dgate, dup], -1 if self.interleaved else -2).flatten(-2)

    def scalars(self) -> dict[str, Any]:
        return {
            "alpha": None if self.alpha == 1 else as_float(self.alpha),
            "limit": as_float(self.limit) if self.limit else None,
            "up_offset": as_float(self.up_offset) if self.up_offset else None,
            "ACTIVATION": self.activation,
            "INTERLEAVED": self.interleaved,
        }


def checked_gate(
    activation: str, alpha: float, limit: float | None, up_offset: float, interleaved: bool
) -> Gate:
    if activation not in GATE_ACTIVATIONS:
        raise unknown_name("activation", activation, GATE_ACTIVATIONS)
    alpha, up_offset = as_constant("alpha", alpha), as_constant("up_offset", up_offset)
    if alpha != 1 and activation != "silu":
        raise ValueError(f'moe_experts takes an alpha only with "silu", but got {alpha} with "{activation}"')
    limit = math.inf if limit is None else as_constant("limit", limit)
    if not limit > 0:
        raise ValueError(f"moe_experts expects limit to be positive or None, but got {limit}")
    return Gate(
        activation,
        float(alpha),
        0.0 if limit == math.inf else float(limit),
        float(up_offset),
        bool(interleaved),
    )
