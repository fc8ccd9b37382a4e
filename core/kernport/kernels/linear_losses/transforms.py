"""What a model does to its head's output before the softmax: a scale, a soft cap, and a temperature.

Together they are `outer * tanh(inner * x)`, or without a cap `outer * x`.
"""

from typing import Any

import triton
import triton.language as tl

from kernport.kernels.elementary import tanh
from kernport.records import Launch

TRANSFORMS = ("logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap")
"""The scalars. Each is 0 if the call has none."""


def transform_arguments(launch: Launch, model: str = "") -> dict[str, Any]:
    """`inner`, `outer` and `HAS_SOFTCAP`, each with the model's prefix."""
    scale, softcap = launch.scalars[f"{model}logit_scale"] or 1.0, launch.scalars[f"{model}softcap"]
    return {
        f"{model}inner": scale / softcap if softcap else 1.0,
        f"{model}outer": (softcap or scale) / launch.scalars["temperature"],
        f"{model.upper()}HAS_SOFTCAP": bool(softcap),
    }


@triton.jit
def capped(x: tl.tensor, inner: tl.tensor, HAS_SOFTCAP: tl.constexpr) -> tl.tensor:
    """The logits, but for the factor `outer`."""
    if HAS_SOFTCAP:
        x = tanh(x * inner)
    return x


@triton.jit
def slope(capped_x: tl.tensor, inner: tl.tensor, outer: tl.tensor, HAS_SOFTCAP: tl.constexpr) -> tl.tensor:
    """The logits' derivative by the head's output."""
    if HAS_SOFTCAP:
        return outer * inner * (1.0 - capped_x * capped_x)
    else:
        return outer
