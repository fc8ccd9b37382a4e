"""ATen's random fills. `rand`, `randn`, `randint` and their kin are composites that end in these."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from kernport.backends.scope import current_token
from kernport.records import Lowering
from kernport.records.walk import MAX_AXES
from kernport.specs.catalog import built_in
from kernport.specs.lowering import run_forward
from kernport.specs.pointwise.overlap import check_no_self_overlap, safe_to_read


def _fill_in_place(op: str, tensor: Tensor, generator: Generator | None, **parameters: Any) -> Any:
    operator = built_in[op]
    staged = operator.spec.arguments(tensor, **parameters, generator=generator)
    if isinstance(staged, str):
        _raise_as_pytorch(operator.spec.reference, tensor, parameters)
        return NotImplemented if tensor.numel() else tensor
    check_no_self_overlap(tensor)
    tensors, options = staged
    if tensor.dim() > 2 * MAX_AXES and not tensor.is_contiguous():  # a walk may not reach its elements
        return tensor.copy_(operator.call_staged(current_token(), tensors, options))
    run_forward(op, tensors, (*options[:-1], True))
    return tensor


def _raise_as_pytorch(reference: Callable[..., Tensor], tensor: Tensor, parameters: dict[str, Any]) -> None:
    """A one-element stand-in on the host gets PyTorch's own error for bad parameters, if they are bad."""

    def stand_in(value: Any) -> Any:
        return torch.zeros(1, dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value

    given = {name: stand_in(value) for name, value in parameters.items()}
    reference(stand_in(tensor), **given, generator=Generator("cpu"))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _uniform_(tensor: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Any:
    filled = _fill_in_place("uniform", _as_real(tensor), generator, low=low, high=high)
    return filled if filled is NotImplemented else tensor


def _normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Any:
    std = std / math.sqrt(2) if tensor.is_complex() else std
    filled = _fill_in_place("normal", _as_real(tensor), generator, mean=mean, std=std)
    return filled if filled is NotImplemented else tensor


def _normal(mean: Tensor | float, std: Tensor | float = 1.0, *, generator: Any = None) -> Tensor:
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    result = tensors[0].new_empty(torch.broadcast_tensors(*tensors)[0].shape)
    if not isinstance(std, Tensor):
        return result.normal_(0, std, generator=generator).add_(mean)
    if std.is_complex() or (std.numel() and not (std >= 0).all()):
        raise RuntimeError("normal expects all elements of std to be real and >= 0.0")
    return result.normal_(generator=generator).mul_(std).add_(mean)


def _exponential_(tensor: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Any:
    return _fill_in_place("exponential", tensor, generator, lambd=lambd)


def _bernoulli_(tensor: Tensor, p: Tensor | float = 0.5, *, generator: Any = None) -> Any:
    if isinstance(p, Tensor) and p.dtype == torch.float64:
        p = p.float()
    return _fill_in_place("bernoulli", tensor, generator, p=safe_to_read(p, tensor))


def _bernoulli_out(chances: Tensor, *, generator: Any = None, out: Tensor) -> Any:
    return _bernoulli_(
        out.resize_(chances.shape) if out.shape != chances.shape else out, chances, generator=generator
    )


def _random_(tensor: Tensor, low: int = 0, high: int | None = None, *, generator: Any = None) -> Any:
    return _fill_in_place("random", tensor, generator, low=low, high=high)


def _random_to(tensor: Tensor, high: int, *, generator: Any = None) -> Any:
    return _random_(tensor, 0, high, generator=generator)


def _listed(call: Callable[..., Any], *names: str) -> list[Lowering]:
    return [Lowering(name=name, call=call) for name in names]


OF_FILLS = {
    "uniform": _listed(_uniform_, "uniform_"),
    "normal": [
        *_listed(_normal_, "normal_"),
        *_listed(_normal, "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"),
    ],
    "exponential": _listed(_exponential_, "exponential_"),
    "bernoulli": [
        *_listed(_bernoulli_, "bernoulli_.float", "bernoulli_.Tensor"),
        *_listed(_bernoulli_out, "bernoulli.out"),
    ],
    "random": [*_listed(_random_, "random_", "random_.from"), *_listed(_random_to, "random_.to")],
}
