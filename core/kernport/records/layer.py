"""A linear layer among the tensors of `linears` and `gated_mlp`."""

from typing import Any, NamedTuple

MAX_LAYERS = 3


class Layer(NamedTuple):
    """Tensors, their gradients, or the layouts of either. A LoRA adapter has both its matrices."""

    weight: Any
    bias: Any
    lora_a: Any
    lora_b: Any
