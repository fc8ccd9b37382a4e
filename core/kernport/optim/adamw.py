"""`torch.optim.AdamW` on the multi-tensor kernels, with clipping in the update's own pass."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from kernport.optim.batches import Batch, batches_of, gradient_norm
from kernport.optim.update import MOMENTS, Scaling, Update

_get_grad = attrgetter("grad")
# Each choice of a group's parameters with gradients is a plan of its own. Past so many, calls go by shape.
_MAX_CHOICES = 4
_NOT_DIFFERENTIABLE = "kernport.optim.AdamW updates in place, so differentiable=True needs torch.optim.AdamW"


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`'s arguments and state. It is always fused and capturable, whatever the flags say.

    With `max_grad_norm`, a step sees the gradients as `clip_grad_norm_` over all groups would leave them, and
    `grad_norm` is then their norm before clipping, on the device. The gradients themselves are not clipped.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`, and does not wait

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, max_grad_norm: float | None = None,
    ) -> None:  # fmt: skip
        self.max_grad_norm = max_grad_norm
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach,
            capturable=capturable, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        self._forget()

    def _forget(self) -> None:
        self.grad_norm: Tensor | None = None
        self._updates: dict[tuple[Any, ...], Update] = {}
        self._whole_groups: dict[int, Update] = {}
        self._choices = defaultdict[int, set[int]](set)

    @property
    def max_grad_norm(self) -> float | None:
        """It belongs to no group, so loading a state dict leaves it as it is."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, but got {value}")
        self._max_grad_norm = None if value is None else float(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if group["differentiable"]:
            raise ValueError(_NOT_DIFFERENTIABLE)
        if "max_grad_norm" in group:
            raise ValueError("max_grad_norm is for all groups together; pass it to the optimizer itself")
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError("a group lists a parameter twice, so two updates would race; list it once")
        self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also ends `load_state_dict`. It lays the state out as a step would have made it."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._forget()
        for param in (param for group in self.param_groups for param in group["params"]):
            if own := self.state.get(param):
                own["step"] = own["step"].to(param.device, torch.float32, copy=True)
                for name in own.keys() & MOMENTS:
                    moment = own[name]
                    if moment.shape == param.shape and moment.stride() != param.stride():
                        own[name] = torch.empty_like(param.detach(), dtype=moment.dtype).copy_(moment)

    def state_dict(self) -> StateDict:
        """With the step counts where PyTorch keeps them for these flags, or its steps would wait for each."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if not (group["fused"] or group["capturable"]):
                for key in group["params"]:
                    if "step" in (own := saved["state"].get(key, ())) and not own["step"].is_meta:
                        saved["state"][key] = own | {"step": own["step"].cpu()}
        return saved

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self.grad_norm, max_norm, batches = None, self._max_grad_norm, list[Batch]()
        with torch.set_grad_enabled(False):
            for number, group in enumerate(self.param_groups):
                if group["differentiable"]:
                    raise ValueError(_NOT_DIFFERENTIABLE)
                if max_norm or not self._repeat(number, Scaling(None, None, scale, found_inf)):
                    batches += self._batches(number)
            if max_norm and batches:
                self.grad_norm = gradient_norm(batches, scale)
            for batch in batches:
                self._update(batch, Scaling(max_norm, self.grad_norm, scale, found_inf))
        return loss

    def _repeat(self, number: int, scaling: Scaling) -> bool:
        """Steps a group that is still one batch. Sorting it anew would add a quarter to the host's time."""
        if (update := self._whole_groups.get(number)) is None or update.is_capturing():
            return False
        group = self.param_groups[number]
        params, grads = group["params"], list(map(_get_grad, group["params"]))
        if NoneType in map(type, grads):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
            grads = list(map(_get_grad, params))
        states = list(map(self.state.__getitem__, params))
        return all(states) and update.repeat(group, params, grads, states, scaling)

    def _batches(self, number: int) -> list[Batch]:
        params = [param for param in self.param_groups[number]["params"] if param.grad is not None]
        self._whole_groups.pop(number, None)
        if len(choices := self._choices[number]) <= _MAX_CHOICES:
            choices.add(hash(tuple(map(id, params))))
        return batches_of(number, params, by_shape=len(choices) > _MAX_CHOICES)

    def _update(self, batch: Batch, scaling: Scaling) -> None:
        group, params, first = self.param_groups[batch.group], batch.params, batch.grads[0]
        key = batch.group, len(params), first.shape, first.dtype, first.device, batch.sharding
        update = self._updates.get(key) or self._updates.setdefault(key, Update(first))
        if is_capturing := update.is_capturing():  # a graph must write settings of its own
            update = Update(first)
        elif batch.is_whole:
            self._whole_groups[batch.group] = update
        states = list(map(self.state.__getitem__, params))
        if not all(states):
            states = [
                self.state[param] or self._begin(param, group["amsgrad"], is_capturing) for param in params
            ]
        update(group, params, batch.grads, states, scaling)

    def _begin(self, param: Tensor, amsgrad: bool, is_capturing: bool) -> dict[str, Tensor]:
        if is_capturing:
            raise RuntimeError("take a step before capturing one, or every replay would zero AdamW's state")
        state: dict[str, Tensor] = self.state[param]
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        moments = {name: torch.zeros_like(param) for name in MOMENTS[: 3 if amsgrad else 2]}
        state.update(step=step, **moments)
        return state
