"""One step of AdamW on lists of tensors, in place, with unscaling and clipping in the same pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernport.records import Benchmark, MakeTensor, OpSpec, Problem, Stage, TensorInfo, kernel_family
from kernport.specs.catalog import define
from kernport.specs.common import check_floating, check_same_shape, widened
from kernport.specs.optimizers.lists import SCALAR, are_lists, flat, layer_like, small
from kernport.specs.pointwise.adam import Settings, adam_formula
from kernport.specs.pointwise.layouts import is_dense
from kernport.specs.sampling import error, sample, shifted
from kernport.specs.walks import Staged

LISTS = "params", "grads", "exp_avgs", "exp_avg_sqs", "steps", "max_exp_avg_sqs"
_ROLES = "param", "grad", "exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq"
_SCALARS = "grad_norm", "grad_scale", "found_inf"
N_SETTINGS = len(Settings._fields) + 1


def _fused_adamw(
    params: Sequence[Tensor], grads: Sequence[Tensor], exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor], steps: Sequence[Tensor], settings: Tensor, *,
    max_exp_avg_sqs: Sequence[Tensor] | None = None, maximize: bool = False, grad_norm: Tensor | None = None,
    grad_scale: Tensor | None = None, found_inf: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Adds 1 to the `steps` and takes a step of AdamW, in place. It gives the factor that clipping applied.

    `settings` is the vector [lr, 1 - beta1, 1 - beta2, eps, weight_decay, max_norm], so that new values need
    no new plan. With the unscaled `grad_norm`, the update sees gradients that are clipped to `max_norm`.
    `grads` themselves are only divided by `grad_scale`. Unless `found_inf` is 0, nothing changes.
    """
    lists = _lists(params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs)
    for each in zip(*lists, strict=True):
        _check(dict(zip(_ROLES, each, strict=False)))
    small("fused_adamw", "settings", settings, N_SETTINGS)
    with torch.no_grad():
        lr, rest1, rest2, eps, weight_decay, max_norm = settings.unbind()
        numbers, clip = Settings(lr, rest1, rest2, eps, weight_decay), torch.ones_like(max_norm)
        if grad_norm is not None:
            clip = (max_norm / (grad_norm.reshape(()) + 1e-6)).clamp(max=1).to(settings.dtype)
        skips = None if found_inf is None else found_inf.reshape(()) != 0

        def update(tensor: Tensor, values: Tensor) -> None:
            tensor.copy_(values if skips is None else torch.where(skips, tensor, values))

        for param, grad, average, square, step, *largest in zip(*lists, strict=True):
            update(step, step + 1)
            if grad_scale is None:
                grad = widened(grad)
            else:
                update(grad, grad := widened(grad) / grad_scale.reshape(()))
            grad = grad if grad_norm is None else grad * clip
            corrections = [-(step.reshape(()) * (-rest).log1p()).expm1() for rest in (rest1, rest2)]
            state = average, square, largest[0] if largest else None
            results = adam_formula(param, -grad if maximize else grad, *state, numbers, corrections)
            for tensor, values in zip((param, average, square, *largest), results, strict=False):
                update(tensor, values)
    return clip


def _lists(*lists: Any) -> tuple[Any, ...]:
    lists = lists[:-1] if lists[-1] is None else lists
    if not are_lists(*lists):
        raise TypeError(f"fused_adamw expects lists of tensors as {', '.join(LISTS)}")
    if len(set(map(len, lists))) > 1:
        lengths = ", ".join(f"{len(each)} {name}" for name, each in zip(LISTS, lists, strict=False))
        raise ValueError(f"fused_adamw expects lists of one length, but got {lengths}")
    return lists


def _check(tensors: dict[str, Tensor]) -> None:
    check_floating("fused_adamw", **tensors)
    small("fused_adamw", "a step", tensors.pop("step"))
    check_same_shape("fused_adamw", **tensors)


def _arguments(
    params: Any, grads: Any, exp_avgs: Any, exp_avg_sqs: Any, steps: Any, settings: Tensor, *,
    max_exp_avg_sqs: Any = None, maximize: bool = False, grad_norm: Any = None, grad_scale: Any = None,
    found_inf: Any = None,
) -> Staged:  # fmt: skip
    _lists(params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs)
    lists = *params, *grads, *exp_avgs, *exp_avg_sqs, *steps, *(max_exp_avg_sqs or ())
    return (settings, grad_norm, grad_scale, found_inf, *lists), (bool(max_exp_avg_sqs), bool(maximize))


def _split(tensors: Sequence[Tensor], amsgrad: bool) -> list[Sequence[Tensor]]:
    count = len(tensors) // (5 + amsgrad)
    return [tensors[at * count : (at + 1) * count] for at in range(5 + amsgrad)]


def _reference(settings: Tensor, *arguments: Any) -> Tensor:
    *tensors, amsgrad, maximize = arguments
    named = dict(zip(LISTS, _split(tensors[3:], amsgrad), strict=False))
    others: dict[str, Any] = named | dict(zip(_SCALARS, tensors, strict=False))
    return _fused_adamw(settings=settings, maximize=maximize, **others)


def _copies(tensors: dict[str, Tensor]) -> dict[str, TensorInfo]:
    """The layout of a copy, for each of a parameter's tensors that does not lie in memory as the others."""
    param = tensors["param"]
    strides = param.stride() if is_dense(param) else TensorInfo.dense(param.shape, param.dtype).strides
    return {
        role: TensorInfo(shape=tuple(param.shape), strides=strides, dtype=tensor.dtype)
        for role, tensor in tensors.items()
        if any(n > 1 and a != b for n, a, b in zip(param.shape, tensor.stride(), strides, strict=True))
        and param.numel()
    }


def _describe(settings: Tensor, *arguments: Any) -> Problem | str:
    *tensors, amsgrad, maximize = arguments
    lists = _split(tensors[3:], amsgrad)
    infos = {"settings": small("fused_adamw", "settings", settings, N_SETTINGS)}
    infos |= {name: small("fused_adamw", name, x) for name, x in zip(_SCALARS, tensors, strict=False)}
    accumulators, copies = dict.fromkeys([*infos, "clip"]), dict[str, TensorInfo]()
    for at, each in enumerate(zip(*lists, strict=True)):
        _check(named := dict(zip(_ROLES, each, strict=False)))
        copies |= {f"{role}{at}": layout for role, layout in _copies(named).items()}
    for role, listed in zip(_ROLES, lists, strict=False):
        for at, tensor in enumerate(listed):
            name = f"{role}{at}"
            if role == "step":
                infos[name] = small("fused_adamw", "a step", tensor)
                accumulators[name] = None
            else:
                infos[name] = flat(tensor, is_copied=name in copies)
    if not lists[0]:
        return "the lists are empty"
    if any(info and info.dtype != torch.float32 for info in map(infos.get, accumulators)):
        return "the settings, a step or another scalar is not float32"
    return Problem(
        sizes={"elements": sum(param.numel() for param in lists[0])},
        tensors=infos | {"clip": SCALAR},
        outputs=(SCALAR,),
        scalars={"count": len(lists[0]), "copies": copies, "MAXIMIZE": maximize},
        accumulators=accumulators,
        takes_empty=True,
    )


def _call(params: list[Tensor], grads: list[Tensor], averages: list[Tensor], squares: list[Tensor]) -> Any:
    steps = [params[0].new_full((), 9.0 * at, dtype=torch.float32) for at in range(len(params))]
    settings = params[0].new_tensor([0.3, 0.1, 1e-3, 1e-8, 0.2, 1.5], dtype=torch.float32)
    return params, grads, averages, [square.abs_() for square in squares], steps, settings


def _sample(make: MakeTensor, *shapes: tuple[int, ...], amsgrad: bool = False, **options: Any) -> Any:
    *lists, largest = ([make(*shape) for shape in shapes] for _ in range(5))
    options |= {name: make().float().fill_(options[name]) for name in _SCALARS if name in options}
    return *_call(*lists), options | ({"max_exp_avg_sqs": [x.abs_() for x in largest]} if amsgrad else {})


def _any_layout(make: MakeTensor) -> Any:
    """Transposed throughout; each in another way; unaligned; with a float32 gradient."""
    params = [make(9, 5).t(), make(5, 12)[:, :9], shifted(make, 70), make(40)]
    grads = [make(9, 5).t(), make(9, 5).t(), make(70), make(40).float()]
    averages, squares = ([make(9, 5).t(), make(5, 18)[:, ::2], make(70), make(40)] for _ in range(2))
    return *_call(params, grads, averages, squares), {"grad_scale": make().float().fill_(4)}


fused_adamw = define(
    OpSpec(
        name="fused_adamw",
        reference=_fused_adamw,
        arguments=_arguments,
        forward=Stage(
            schema=(
                "(Tensor settings, Tensor? grad_norm, Tensor? grad_scale, Tensor? found_inf, "
                "Tensor[] lists, bool amsgrad, bool maximize) -> Tensor"
            ),
            reference=_reference,
            describe=_describe,
            traceable=False,
        ),
        updates=LISTS,
        kernels=kernel_family(
            "fused_adamw", stages="forward", batched="kernport.kernels.optimizers.adamw:AdamW"
        ),
        samples=[
            sample("odd sizes", lambda make: _sample(make, (3, 1027), (), (0, 3), (3,), (64,))),
            sample(
                "AMSGrad, unscaled and clipped",
                lambda make: _sample(
                    make, (5, 67), (16,), amsgrad=True, maximize=True, grad_norm=9, grad_scale=4, found_inf=0
                ),
            ),
            sample("skipped", lambda make: _sample(make, (20,), grad_norm=1, grad_scale=4, found_inf=2)),
            sample("any layout", _any_layout),
        ],
        error_samples=[
            error("another shape", lambda make: _call([make(4)], [make(5)], [make(4)], [make(4)])),
            error("a shorter list", lambda make: _call([make(4)], [], [make(4)], [make(4)])),
        ],
        benchmarks=[Benchmark(shape=(8192, 4096)), Benchmark(shape=(4096, 4096), dtype=torch.float32)],
        traffic=lambda params, *_: (7 * sum(param.nbytes for param in params), 0),
        example=lambda tensor, dim: _call(*(layer_like(tensor) for _ in range(4))),
    )
)
