"""PEFT's wrappers of an LM head, as sums of linear layers: LoRA, and a copy for `modules_to_save`."""

from typing import Any

from torch import Tensor

from kernport.integrations.models.swapping import theirs
from kernport.nn.stock import home_of

_LORA = "peft.tuners.lora.layer", "Linear"
_SAVED = "peft.utils.other", "ModulesToSaveWrapper"


def _is(head: Any, kind: tuple[str, str]) -> bool:
    """FSDP derives a class of its own."""
    home, name = kind
    return home_of(theirs(head)) == home and type(head).__name__.removeprefix("FSDP") == name


def linear_layers(head: Any) -> list[Any] | None:
    """Those whose sum it now computes. None for any other head, and for a state that PEFT must handle."""
    if _is(head, _SAVED):
        names = [] if head.disable_adapters else head.active_adapters
        is_active = names and all(name in head.modules_to_save for name in names)
        return [head.modules_to_save[names[0]] if is_active else head.original_module]
    if not _is(head, _LORA) or (head.disable_adapters and head.merged):  # its call would unmerge
        return None
    names = _active_loras(head)
    # A variant, such as DoRA, is no such sum, and a bias would need the scaling too.
    if any(name in head.lora_variant or head.lora_bias[name] for name in names):
        return None
    return [head.base_layer, *[head.lora_B[name] for name in names]]


def _active_loras(head: Any) -> list[str]:
    if not _is(head, _LORA) or head.disable_adapters or head.merged:
        return []
    return [name for name in head.active_adapters if name in head.lora_A]


def has_low_rank(head: Any) -> bool:
    return bool(_active_loras(head))


def low_rank_rows(head: Any, rows: Tensor) -> list[Tensor]:
    """The inputs of its `linear_layers` after the first."""
    inputs = []
    for name in _active_loras(head):
        down = head.lora_A[name]
        rows = head._cast_input_dtype(rows, down.weight.dtype)
        inputs.append(down(head.lora_dropout[name](rows)) * head.scaling[name])
    return inputs
