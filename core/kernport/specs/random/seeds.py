"""Where a random op's seed comes from. It is a tensor, so no plan, binary or captured graph holds it."""

import random
from typing import Any

import torch
from torch import Tensor

from kernport.backends.device_runtime import has_operator_library, runtime_of
from kernport.backends.scope import current_token
from kernport.dispatch.interception import constant_while_tracing, has_only_reference, needs_reference
from kernport.records import FLOAT_DTYPES, Needless, dtype_name
from kernport.specs.walks import IRREGULAR

NO_BACKEND = "no backend is to run it"


def draw_seed(device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Philox's key, and the number of the call's stream under that key."""
    return draw_integers(2**63 - 1, 2, device, generator)


def draw_integers(high: int, count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """From the device's generator; on a device with no operator library, by default from the CPU's."""
    if not _is_bare(device):
        given: dict[str, Any] = {} if generator is None else {"generator": generator}  # for torch.compile
        return torch.randint(high, (count,), device=device, **given)
    runtime = runtime_of(device)
    if runtime and runtime.is_capturing():
        raise RuntimeError(
            f"{device} gets its seeds from the host, so a captured graph would repeat its draws"
        )
    if generator is None or generator.device.type == "cpu":
        drawn = torch.randint(high, (count,), device="cpu", generator=generator)
    else:
        drawn = _draw_from_state(high, count, device, generator)
    return drawn.to(device, non_blocking=True)


def why_not_drawn(op: str, input: Any, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> str | None:
    """Why PyTorch's own op gets this input. It is asked first, so that such a call draws no seed."""
    if not isinstance(input, Tensor) or input.layout != torch.strided or input.is_nested:
        return IRREGULAR
    if input.numel() == 0:
        return Needless("an empty tensor needs no kernel")
    if input.dtype not in dtypes:
        return f"it does not take {dtype_name(input.dtype)}"
    return needs_reference((input,)) or (NO_BACKEND if is_left_to_pytorch(op, input.device) else None)


def is_left_to_pytorch(op: str, device: torch.device) -> bool:
    """With no kernel to run, PyTorch's own op is many times faster than the forward's reference."""
    return device.type != "meta" and has_only_reference(op, device, current_token())


@constant_while_tracing
def _is_bare(device: torch.device) -> bool:
    return not has_operator_library(device)


def _draw_from_state(high: int, count: int, device: torch.device, generator: torch.Generator) -> Tensor:
    """No op can draw from a bare device's own generator, so this hashes its state and then advances it."""
    if generator.device.type != device.type:
        raise RuntimeError(f"expected a generator of the CPU or of {device}, but got {generator.device}'s")
    stream = random.Random(bytes(generator.get_state().tolist()))
    try:
        generator.set_offset(generator.get_offset() + 4)
    except RuntimeError:  # only a counter-based generator has an offset
        generator.manual_seed(stream.getrandbits(64))
    return torch.tensor([stream.randrange(high) for _ in range(count)], device="cpu")
