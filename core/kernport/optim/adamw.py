"""`torch.optim.AdamW` on the multi-tensor kernels, with clipping in the update's own pass."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT, StateDict

from kernport.backends.device_runtime import runtime_of
from kernport.optim.batches import Batch, batches_of, gradient_norm, local, on_device
from kernport.specs.optimizers.adamw import N_SETTINGS, fused_adamw

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
# Each choice of parameters with gradients is a plan of its own. Past so many, calls go by shape.
_MAX_CHOICES = 4
_NOT_DIFFERENTIABLE = "kernport.optim.AdamW updates in place, so differentiable=True needs torch.optim.AdamW"


class _Settings:
    """A group's hyperparameters as a vector on the device. A number is written only when it has changed."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._vector = torch.empty(N_SETTINGS, dtype=dtype, device=device)
        self._slots, self._held = self._vector.unbind(), [math.nan] * N_SETTINGS

    def holding(self, group: dict[str, Any], max_norm: float | None) -> Tensor:
        given = group["lr"], *group["betas"], group["eps"], group["weight_decay"], max_norm or math.inf
        for at, value in enumerate(given):
            is_number = not isinstance(value, Tensor) or value.is_cpu
            value = float(value) if is_number else value.reshape(())
            value = 1 - value if at in (1, 2) else value
            if not is_number:
                self._slots[at].copy_(value)
            elif value != self._held[at]:
                self._slots[at].fill_(value)
            self._held[at] = value if is_number else math.nan
        return self._vector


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
        self._settings: dict[tuple[Any, ...], _Settings] = {}
        self._choices: set[int] = set()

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
                for name in own.keys() & _MOMENTS:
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

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            by_shape = len(self._choices) > _MAX_CHOICES
            batches = [
                batch
                for number, group in enumerate(self.param_groups)
                for batch in batches_of(number, group["params"], by_shape=by_shape)
            ]
            if not by_shape:
                self._choices.add(hash(tuple([id(param) for batch in batches for param in batch.params])))
            self.grad_norm = None
            if self.max_grad_norm and batches:
                scale = getattr(self, "grad_scale", None)
                self.grad_norm = gradient_norm(batches, scale, merges=not by_shape)
            for batch in batches:
                self._update(batch)
        return loss

    def _update(self, batch: Batch) -> None:
        group, device = self.param_groups[batch.group], batch.grads[0].device
        if group["differentiable"]:
            raise ValueError(_NOT_DIFFERENTIABLE)
        runtime = runtime_of(device)
        is_capturing = bool(runtime and runtime.is_capturing())
        states = [self.state[param] or self._begin(param, group, is_capturing) for param in batch.params]
        averages, squares, *largest = (
            local(list(map(itemgetter(name), states))) for name in _MOMENTS[: 2 + bool(group["amsgrad"])]
        )
        dtype = torch.promote_types(batch.grads[0].dtype, torch.float32)
        key = batch.group, device, dtype
        # A graph must write settings of its own, and without a backend nobody can tell that one is recording.
        if is_capturing or not runtime:
            settings = _Settings(device, dtype)
        elif not (settings := self._settings.get(key)):  # type: ignore[assignment]
            settings = self._settings[key] = _Settings(device, dtype)
        fused_adamw(
            local(batch.params), batch.grads, averages, squares, list(map(itemgetter("step"), states)),
            settings.holding(group, self.max_grad_norm), max_exp_avg_sqs=largest[0] if largest else None,
            maximize=group["maximize"],
            **{
                name: on_device(getattr(self, name, None), device, dtype)
                for name in ("grad_norm", "grad_scale", "found_inf")
            },
        )  # fmt: skip
        if batch.sharding:  # a DTensor's counter is not its shard's
            increment_version(batch.params)

    def _begin(self, param: Tensor, group: dict[str, Any], is_capturing: bool) -> dict[str, Tensor]:
        if is_capturing:
            raise RuntimeError("take a step before capturing one, or every replay would zero AdamW's state")
        state: dict[str, Tensor] = self.state[param]
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        moments = {name: torch.zeros_like(param) for name in _MOMENTS[: 2 + bool(group["amsgrad"])]}
        state.update(step=step, **moments)
        return state
