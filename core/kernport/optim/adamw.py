"""`torch.optim.AdamW` on the multi-tensor kernels, with clipping in the update's own pass."""

import math
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from kernport.backends.device_runtime import runtime_of
from kernport.dispatch.held import HeldCall
from kernport.optim.batches import Batch, batches_of, gradient_norm, local, on_device
from kernport.specs.catalog import built_in
from kernport.specs.optimizers.adamw import N_SETTINGS, fused_adamw

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_GET_MOMENTS, _get_step = list(map(itemgetter, _MOMENTS)), itemgetter("step")
_BETAS = 1, 2  # their places among the settings
# Each choice of parameters with gradients is a plan of its own. Past so many, calls go by shape.
_MAX_CHOICES = 4
_NOT_DIFFERENTIABLE = "kernport.optim.AdamW updates in place, so differentiable=True needs torch.optim.AdamW"


class _Call:
    """One batch's call of `fused_adamw`, from step to step."""

    def __init__(self, grad: Tensor, *, remembers: bool) -> None:
        self._remembers = remembers
        self.run = HeldCall(built_in[fused_adamw.__name__])
        dtype = torch.promote_types(grad.dtype, torch.float32)
        self._vector = torch.empty(N_SETTINGS, dtype=dtype, device=grad.device)
        self._slots, self._held = self._vector.unbind(), [math.nan] * N_SETTINGS

    def settings(self, group: dict[str, Any], max_norm: float | None) -> Tensor:
        """The hyperparameters, on the device. A number is written only when it has changed."""
        given = group["lr"], *group["betas"], group["eps"], group["weight_decay"], max_norm or math.inf
        for at, value in enumerate(given):
            if type(value) is not float and isinstance(value, Tensor) and not value.is_cpu:
                self._slots[at].copy_((1 - value if at in _BETAS else value).reshape(()))
                self._held[at] = math.nan
            elif (number := 1 - float(value) if at in _BETAS else float(value)) != self._held[at]:
                self._slots[at].fill_(number)
                self._held[at] = number if self._remembers else math.nan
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
        self._calls: dict[tuple[Any, ...], _Call] = {}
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

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        with torch.set_grad_enabled(False):
            by_shape = len(self._choices) > _MAX_CHOICES
            batches = [
                batch
                for number, group in enumerate(self.param_groups)
                for batch in batches_of(number, group["params"], by_shape=by_shape)
            ]
            if not by_shape:
                self._choices.add(hash(tuple(tuple(map(id, batch.params)) for batch in batches)))
            self.grad_norm = None
            if self.max_grad_norm and batches:
                scale = getattr(self, "grad_scale", None)
                self.grad_norm = gradient_norm(batches, scale, merges=not by_shape)
            for batch in batches:
                self._update(batch)
        return loss

    def _update(self, batch: Batch) -> None:
        number, params, grads, sharding = batch
        group, first = self.param_groups[number], grads[0]
        if group["differentiable"]:
            raise ValueError(_NOT_DIFFERENTIABLE)
        device, amsgrad = first.device, bool(group["amsgrad"])
        runtime = runtime_of(device)
        is_capturing = runtime is not None and runtime.is_capturing()
        states = list(map(self.state.__getitem__, params))
        if not all(states):
            states = [self.state[param] or self._begin(param, amsgrad, is_capturing) for param in params]
        key = number, len(params), first.shape, first.dtype, device, sharding
        calls = {} if is_capturing else self._calls  # a graph must write settings of its own
        # Without a backend, nobody can tell whether a graph is recording.
        call = calls.get(key) or calls.setdefault(key, _Call(first, remembers=runtime is not None))

        settings, scale = call.settings(group, self._max_grad_norm), getattr(self, "grad_scale", None)
        scalars = self.grad_norm, scale, getattr(self, "found_inf", None)
        averages, squares, *largest = [local(list(map(get, states))) for get in _GET_MOMENTS[: 2 + amsgrad]]
        shards = local(params)
        call.run(
            (settings, *[x if x is None else on_device(x, device, settings.dtype) for x in scalars]),
            (*shards, *grads, *averages, *squares, *map(_get_step, states), *chain(*largest)),
            (amsgrad, bool(group["maximize"])),
            # A DTensor's counter is not its shard's. No graph saves the state.
            written=[*params, *(shards if sharding else ()), *(() if scale is None else grads)],
        )

    def _begin(self, param: Tensor, amsgrad: bool, is_capturing: bool) -> dict[str, Tensor]:
        if is_capturing:
            raise RuntimeError("take a step before capturing one, or every replay would zero AdamW's state")
        state: dict[str, Tensor] = self.state[param]
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        moments = {name: torch.zeros_like(param) for name in _MOMENTS[: 2 + amsgrad]}
        state.update(step=step, **moments)
        return state
