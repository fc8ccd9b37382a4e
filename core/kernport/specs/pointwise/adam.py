"""One step of Adam or AdamW, in one pass. On lists it serves `torch.optim`'s `fused=True`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernport.records import FLOAT_DTYPES, Lowering, MakeTensor
from kernport.specs.common import widened
from kernport.specs.pointwise.declaring import Operand, pointwise
from kernport.specs.sampling import sample
from kernport.symbolic.numbers import as_float


class Settings(NamedTuple):
    """Numbers or 0-d tensors. It has 1 - beta, because 1 - 0.999 would lose four digits in float32."""

    lr: Any
    rest1: Any
    rest2: Any
    eps: Any
    weight_decay: Any


def adam_formula(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, max_exp_avg_sq: Tensor | None,
    settings: Settings, corrections: Sequence[Any], decoupled: bool = True,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The new parameter and moments, and AMSGrad's maximum, unrounded. A correction is 1 - beta^step."""
    lr, rest1, rest2, eps, weight_decay = settings
    new, grad = widened(param), widened(grad)
    new, grad = (new * (1 - lr * weight_decay), grad) if decoupled else (new, grad + weight_decay * new)
    average = widened(exp_avg).lerp(grad, rest1)
    square = (1 - rest2) * widened(exp_avg_sq) + rest2 * grad * grad
    largest = square if max_exp_avg_sq is None else square.maximum(max_exp_avg_sq)
    new = new - lr / corrections[0] * average / ((largest / corrections[1]).sqrt() + eps)
    return new, average, square, largest


def _state(make: MakeTensor) -> tuple[Tensor, ...]:
    return make(5, 67), make(5, 67), make(5, 67), make(5, 67).square()


def _fused(
    params: list[Tensor], grads: list[Tensor], averages: list[Tensor], squares: list[Tensor],
    maxima: list[Tensor], steps: Sequence[Tensor], *, amsgrad: bool, grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None, **options: Any,
) -> None:  # fmt: skip
    if found_inf is not None and found_inf.item():
        return
    if grad_scale is not None:
        torch._foreach_div_(grads, grad_scale.reshape(()))
    state = params, averages, squares
    adam_step(params, grads, averages, squares, steps, max_exp_avg_sq=maxima or None, **options, out=state)
    if amsgrad:
        torch._foreach_maximum_(maxima, squares)


@pointwise(
    "pointwise.adam",
    aten=[],
    dtypes=FLOAT_DTYPES,
    n_results=3,
    parameters=["step", "lr", "beta1", "beta2", "eps", "weight_decay"],
    choices=["decoupled", "maximize"],
    extras=lambda common, *values: tuple(1 - as_float(beta) for beta in values[6:8]),
    differentiable=False,
    lowerings=[
        Lowering(name=f"{name}{overload}", call=partial(_fused, decoupled=name == "_fused_adamw_"))
        for name in ("_fused_adam_", "_fused_adamw_")
        for overload in ("", ".tensor_lr")
    ],
    samples=[
        sample(
            "first step",
            lambda make: (*_state(make), make().float().fill_(1), {"lr": 0.1, "weight_decay": 0.2}),
        ),
        sample(
            "AMSGrad",
            lambda make: (
                *_state(make),
                500,
                {
                    "lr": 0.1,
                    "weight_decay": 0.2,
                    "max_exp_avg_sq": make(5, 67).abs(),
                    "decoupled": False,
                    "maximize": True,
                },
            ),
        ),
    ],
    example=lambda tensor, dim: (*(tensor.detach().abs() for _ in range(4)), 10),
)
def adam_step(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Operand, lr: Operand = 1e-3,
    beta1: float | int = 0.9, beta2: float | int = 0.999, eps: Operand = 1e-8, weight_decay: Operand = 0, *,
    max_exp_avg_sq: Tensor | None = None, decoupled: bool = True, maximize: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The new `param`, `exp_avg` and `exp_avg_sq` after step number `step` of AdamW, or if not `decoupled` of
    Adam. `max_exp_avg_sq` is AMSGrad's, before the step."""
    settings = Settings(lr, 1 - beta1, 1 - beta2, eps, weight_decay)
    corrections = 1 - beta1**step, 1 - beta2**step
    state = exp_avg, exp_avg_sq, max_exp_avg_sq
    results = adam_formula(param, -grad if maximize else grad, *state, settings, corrections, decoupled)
    return tuple(result.to(param.dtype) for result in results[:3])
