"""One batch's call of `fused_adamw`, from step to step."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kernport.backends.device_runtime import runtime_of
from kernport.dispatch.held import HeldCall
from kernport.optim.batches import local, on_device
from kernport.specs.catalog import built_in
from kernport.specs.optimizers.adamw import N_SETTINGS, fused_adamw

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_BETAS = 1, 2  # their places among the settings

Group = Mapping[str, Any]
States = list[dict[str, Tensor]]


class Scaling(NamedTuple):
    """What a step does to all gradients. The last three are the op's."""

    max_norm: float | None
    grad_norm: Tensor | None
    grad_scale: Tensor | None
    found_inf: Tensor | None


class Update:
    def __init__(self, grad: Tensor) -> None:
        self._call, self._runtime = HeldCall(built_in[fused_adamw.__name__]), runtime_of(grad.device)
        dtype = torch.promote_types(grad.dtype, torch.float32)
        self._settings = torch.empty(N_SETTINGS, dtype=dtype, device=grad.device)
        self._slots, self._held = self._settings.unbind(), [math.nan] * N_SETTINGS

    def is_capturing(self) -> bool:
        return self._runtime is not None and self._runtime.is_capturing()

    def __call__(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: States, scaling: Scaling
    ) -> None:
        """`grads` are local already."""
        names = MOMENTS[: 3 if group["amsgrad"] else 2]
        shards, moments = local(params), [local(list(map(itemgetter(name), states))) for name in names]
        self._call(*self._arguments(group, shards, grads, moments, states, scaling))
        if shards is not params:  # a DTensor's counter is not its shard's
            increment_version(params)

    def repeat(
        self, group: Group, params: list[Tensor], grads: list[Tensor], states: States, scaling: Scaling
    ) -> bool:
        """Only if these are plain tensors, and like the last ones."""
        moments = [map(itemgetter(name), states) for name in MOMENTS[: 3 if group["amsgrad"] else 2]]
        return self._call.repeat(*self._arguments(group, params, grads, moments, states, scaling))

    def _arguments(
        self, group: Group, params: list[Tensor], grads: list[Tensor], moments: list[Any], states: States,
        scaling: Scaling,
    ) -> tuple[Any, ...]:  # fmt: skip
        """As the op's stage takes them, and the changed tensors that a graph may have saved."""
        self._write_settings(group, scaling.max_norm)
        settings, (averages, squares, *largest) = self._settings, moments
        scalars = [x if x is None else on_device(x, settings.device, settings.dtype) for x in scaling[1:]]
        steps = map(itemgetter("step"), states)
        return (
            (settings, *scalars),
            (*params, *grads, *averages, *squares, *steps, *(largest[0] if largest else ())),
            (bool(largest), bool(group["maximize"])),
            params if scaling.grad_scale is None else params + grads,
        )

    def _write_settings(self, group: Group, max_norm: float | None) -> None:
        """Only the numbers that have changed, unless no backend can tell whether a graph is recording."""
        given = group["lr"], *group["betas"], group["eps"], group["weight_decay"], max_norm or math.inf
        for at, value in enumerate(given):
            if type(value) is not float and isinstance(value, Tensor) and not value.is_cpu:
                self._slots[at].copy_((1 - value if at in _BETAS else value).reshape(()))
                self._held[at] = math.nan
            elif (number := 1 - float(value) if at in _BETAS else float(value)) != self._held[at]:
                self._slots[at].fill_(number)
                self._held[at] = number if self._runtime else math.nan
