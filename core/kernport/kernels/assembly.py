"""Inline assembly that the simulator can run too, for what a chip has and Triton's language lacks."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from kernport.simulator.assembly import MODELS

__all__ = ["assembly"]


def assembly(text: str, model: Callable[..., Any]) -> tl.constexpr:
    """`text` as a global constant, to pass to `tl.inline_asm_elementwise`.

    The simulator calls `model` in its place, with each operand's whole tile as a NumPy array. The model gives
    the result, or None if that is unused. Programs run one after another there, so a model may keep state.
    """
    MODELS[text] = model
    return tl.constexpr(text)
