"""Holds one call to an op against everything that the op promises."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kernport.ops.catalog import find_operator
from kernport.records import OpSpec, TensorInfo
from kernport.runtime.dispatch import as_tuple
from kernport.testing.accuracy import find_inaccuracy


def compare_with_pytorch(
    op: str, args: Sequence[Any], upstream: str = "dense", frozen: Collection[str] = ()
) -> list[str]:
    """What is wrong with the op's results and gradients in the current scope, on a first and second call.

    `args` may end with a dict of keywords. The arguments named in `frozen` get no gradient.
    """
    operator = find_operator(op)
    spec = operator.spec
    named = spec.by_name(args)
    leaves = find_leaves(spec, named, frozen)
    layouts = as_tuple(spec.reference(**named))
    gradients = [_upstream_gradient(output, upstream) for output in layouts]
    expected = _evaluate(spec.reference, named, leaves, gradients)
    exact = _evaluate(spec.reference, _in_float64(named), leaves, [g.cpu().double() for g in gradients])

    given = [tensor for tensor in (*named.values(), *gradients) if isinstance(tensor, torch.Tensor)]
    before = [tensor.clone() for tensor in given]
    stretches = [_with_gaps(tensor) for tensor in given if not tensor.is_contiguous()]
    stretches_before = [stretch.clone() for stretch in stretches]
    actual, again = (_evaluate(operator.function, named, leaves, gradients) for _ in range(2))
    problems = []
    if not all(map(_same_values, given, before)):
        problems.append("an input or an upstream gradient was overwritten")
    elif not all(map(_same_values, stretches, stretches_before)):
        problems.append("memory between the elements of a strided input was overwritten")
    if not all(map(_same_values, actual.values(), again.values())):
        problems.append("a second call gave another result")
    dtypes = [tensor.dtype for tensor in layouts if tensor.is_floating_point()]
    # A gradient may lie in memory as a permuted input does, which saves autograd a copy.
    permuted = {_gradient_name(name) for name in leaves if not named[name].is_contiguous()}
    for name, tensor in actual.items():
        coarsest = min([tensor.dtype, *dtypes], key=lambda dtype: dtype.itemsize)
        if problem := find_inaccuracy(tensor, expected[name], exact[name], spec.tolerance, coarsest):
            problems.append(f"{name} {problem}")
        elif expected[name].is_contiguous() and not tensor.is_contiguous() and name not in permuted:
            problems.append(f"{name} is not contiguous, and PyTorch's is")
    return problems


def find_leaves(spec: OpSpec[..., Any], named: Mapping[str, Any], frozen: Collection[str]) -> list[str]:
    """The arguments whose gradients are checked."""
    floats = [
        name for name, arg in named.items() if isinstance(arg, torch.Tensor) and arg.is_floating_point()
    ]
    return [name for name in floats if spec.backward and name not in (*spec.constants, *frozen)]


def _evaluate(
    function: Callable[..., Any], named: Mapping[str, Any], wanted: Sequence[str], upstream: Sequence[Any]
) -> dict[str, Any]:
    leaves = {name: named[name].detach().requires_grad_() for name in wanted}
    outputs = as_tuple(function(**{**named, **leaves}))
    results = {f"output {position}": output.detach() for position, output in enumerate(outputs)}
    if leaves:
        roots, seeds = zip(
            *(pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad), strict=True
        )
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds)
        results |= dict(zip(map(_gradient_name, leaves), gradients, strict=True))
    return results


def _gradient_name(argument: str) -> str:
    return f"the gradient of {argument}"


def _in_float64(named: Mapping[str, Any]) -> dict[str, Any]:
    def widen(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return arg.cpu().double() if arg.is_floating_point() else arg.cpu()
        return torch.float64 if isinstance(arg, torch.dtype) and arg.is_floating_point else arg

    return {name: widen(arg) for name, arg in named.items()}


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


def _with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((TensorInfo.of(tensor).span,), (1,))


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
