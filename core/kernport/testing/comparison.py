"""Holds one call to an op against everything that the op promises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernport.ops.catalog import find_operator
from kernport.records import Tensors
from kernport.runtime.dispatch import as_tuple
from kernport.testing.accuracy import find_inaccuracy


def compare_with_pytorch(op: str, args: Sequence[Any], upstream: str = "dense") -> list[str]:
    """What is wrong with the op's results and gradients in the current scope, on a first and second call."""
    operator = find_operator(op)
    spec = operator.spec
    differentiate = spec.backward is not None
    exact_args = _in_float64(args)
    layouts = as_tuple(spec.reference(*args))
    gradients = [_upstream_gradient(output, upstream) for output in layouts] if differentiate else []
    expected = _evaluate(spec.reference, args, gradients)
    exact = _evaluate(spec.reference, exact_args, [gradient.cpu().double() for gradient in gradients])

    given = [tensor for tensor in (*args, *gradients) if isinstance(tensor, torch.Tensor)]
    before = [tensor.clone() for tensor in given]
    actual = _evaluate(operator.function, args, gradients)
    problems = []
    if not all(map(_same_values, given, before)):
        problems.append("an input or an upstream gradient was overwritten")
    if not all(map(_same_values, actual.values(), _evaluate(operator.function, args, gradients).values())):
        problems.append("a second call gave another result")
    dtypes = [tensor.dtype for tensor in layouts if tensor.is_floating_point()]
    for name, tensor in actual.items():
        coarsest = min([tensor.dtype, *dtypes], key=lambda dtype: dtype.itemsize)
        if problem := find_inaccuracy(tensor, expected[name], exact[name], spec.tolerance, coarsest):
            problems.append(f"{name} {problem}")
        elif expected[name].is_contiguous() and not tensor.is_contiguous():
            problems.append(f"{name} is not contiguous, and PyTorch's is")
    return problems


def _evaluate(
    function: Callable[..., Any], args: Sequence[Any], upstream: Tensors | list[Any]
) -> dict[str, Any]:
    leaves = {
        position: arg.detach().requires_grad_()
        for position, arg in enumerate(args)
        if upstream and isinstance(arg, torch.Tensor) and arg.is_floating_point()
    }
    outputs = as_tuple(function(*(leaves.get(position, arg) for position, arg in enumerate(args))))
    results = {f"output {position}": output.detach() for position, output in enumerate(outputs)}
    if leaves:
        roots, seeds = zip(
            *(pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad), strict=True
        )
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds)
        results |= {
            f"the gradient of argument {position}": g for position, g in zip(leaves, gradients, strict=True)
        }
    return results


def _in_float64(args: Sequence[Any]) -> list[Any]:
    def widen(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return arg.cpu().double() if arg.is_floating_point() else arg.cpu()
        return torch.float64 if isinstance(arg, torch.dtype) and arg.is_floating_point else arg

    return list(map(widen, args))


def _upstream_gradient(output: torch.Tensor, layout: str) -> torch.Tensor:
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return with_layout(values, layout)


def with_layout(values: torch.Tensor, layout: str) -> torch.Tensor:
    """As a sample's `upstream` asks."""
    if layout == "transposed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "strided":
        return torch.stack([values, values], -1)[..., 0]
    return values[:1].expand_as(values) if layout == "broadcast" else values


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
