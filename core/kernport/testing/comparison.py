"""Holds one call to an op against everything that the op promises."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernport.records import OpSpec, TensorInfo, as_tuple
from kernport.records.bypass import bypassing
from kernport.records.op import results_of
from kernport.simulator.replay import replaying
from kernport.specs.catalog import find_operator
from kernport.specs.precision import without_tf32
from kernport.testing.accuracy import find_inaccuracy
from kernport.testing.transfers import HOST, Transfer, bare_device_among, run_on, served


# A library may or may not round to TF32 where it is allowed to, so its error would be no yardstick.
@without_tf32()
def compare_with_pytorch(
    op: str,
    args: Sequence[Any],
    upstream: str = "dense",
    frozen: Collection[str] = (),
    *,
    bounds: Callable[..., Mapping[str, torch.Tensor]] | None = None,
    device: torch.device | None = None,
) -> list[str]:
    """What is wrong with the op's results and gradients in the current scope, on a first and second call.

    `args` may end with a dict of keywords. The arguments named in `frozen` get no gradient.

    `bounds` is for inputs whose terms cancel. From the upstream gradients and the arguments by name, it gives
    how far rounding can move each element of "output 0", "the gradient of input" and so on, in float64.

    On a device with no operator library, only the op runs there, and PyTorch's results are the host's. `args`
    may then be on that device, or on the host if `device` names it.
    """
    operator = find_operator(op)
    spec = operator.spec
    named = spec.by_name(args)
    differentiate: Callable[..., Any] = _differentiate
    if bare := bare_device_among((named, device)):
        stays = set() if device else {id(x) for x in tree_leaves(named) if getattr(x, "is_cpu", False)}
        named, differentiate = Transfer(bare, HOST)(named), partial(_differentiate_on, bare, stays)
    leaves = find_leaves(spec, named, frozen)
    reference, function = spec.reference, operator.function
    if spec.is_random:
        reference, function = _seeded(partial(_on_drawn_values, spec)), _seeded(function)
    updated = [name for name in spec.updates if named.get(name) is not None]
    with _restoring(_each_tensor(named, updated)):
        layouts = results_of(reference(**named))
    gradients = [_upstream_gradient(output, upstream) for output in layouts]
    evaluate = partial(_evaluate, wanted=leaves, updates=updated)
    expected = evaluate(reference, named, gradients)
    exact = expected  # in float64 or on the host, a random op would draw other values
    if not spec.is_random:
        exact = evaluate(reference, tree_map(_in_float64, named), list(map(_in_float64, gradients)))

    given = [tensor for tensor in tree_leaves((named, gradients)) if isinstance(tensor, torch.Tensor)]
    before = [tensor.clone() for tensor in given]
    stretches = [_with_gaps(tensor) for tensor in given if not tensor.is_contiguous()]
    stretches_before = [stretch.clone() for stretch in stretches]
    with replaying():
        actual, again = (evaluate(function, named, gradients, differentiate=differentiate) for _ in range(2))
    problems = []
    if not all(map(_same_values, given, before)):
        problems.append("an input or an upstream gradient was overwritten")
    elif not all(map(_same_values, stretches, stretches_before)):
        problems.append("memory between the elements of a strided input was overwritten")
    is_repeated = all(map(_same_values, actual.values(), again.values()))
    if not (is_repeated or spec.sums_in_any_order):
        problems.append("a second call gave another result")
    dtypes = [tensor.dtype for tensor in layouts if tensor.is_floating_point()]
    # A gradient may lie in memory as a permuted input does, which saves autograd a copy.
    permuted = {
        _gradient_name(name)
        for name, leaf in with_leaves(named, leaves)[1].items()
        if not leaf.is_contiguous()
    }
    limits = bounds(*gradients, **named) if bounds else {}
    for name, tensor in (
        *actual.items(),
        *(again.items() if spec.sums_in_any_order and not is_repeated else ()),
    ):
        coarsest = min([tensor.dtype, *dtypes], key=lambda dtype: dtype.itemsize)
        if problem := find_inaccuracy(
            tensor, expected[name], exact[name], spec.tolerance, coarsest, limits.get(name)
        ):
            problems.append(f"{name} {problem}")
        elif expected[name].is_contiguous() and not tensor.is_contiguous() and name not in permuted:
            problems.append(f"{name} is not contiguous, and PyTorch's is")
    return problems


def find_leaves(spec: OpSpec[..., Any], named: Mapping[str, Any], frozen: Collection[str]) -> list[str]:
    """The arguments whose gradients are checked."""
    floats = [name for name, arg in named.items() if any(map(_has_gradient, tree_leaves(arg)))]
    fixed = *spec.constants, *spec.updates, *frozen
    return [name for name in floats if spec.is_differentiable and name not in fixed]


def _has_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(_has_gradient(tensor))


def with_leaves(named: Mapping[str, Any], wanted: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments with these made to require a gradient; and each such tensor, those in lists too."""
    arguments = dict(named)
    for name in wanted:
        arguments[name] = tree_map_only(torch.Tensor, _as_leaf, named[name])
    return arguments, {label: x for label, x in _each_tensor(arguments, wanted).items() if _has_gradient(x)}


def _each_tensor(named: Mapping[str, Any], wanted: Sequence[str]) -> dict[str, torch.Tensor]:
    """The tensors of these arguments, those in lists too."""
    found: dict[str, torch.Tensor] = {}
    for name in wanted:
        is_list = not isinstance(value := named[name], torch.Tensor)
        found |= {f"{name}[{at}]": x for at, x in enumerate(value)} if is_list else {name: value}
    return found


def _seeded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(**named: Any) -> Any:
        torch.manual_seed(0)
        return function(**named)

    return call


def _on_drawn_values(spec: OpSpec[..., Any], /, **named: Any) -> Any:
    staged = spec.arguments(**named)
    if isinstance(staged, str):
        return spec.reference(**named)
    outputs = as_tuple(spec.forward.reference(*staged[0], *staged[1]))[: spec.results]
    results = outputs[0] if len(outputs) == 1 else outputs
    return spec.present(results, staged[1]) if spec.present else results


def _evaluate(
    function: Callable[..., Any], named: Mapping[str, Any], upstream: Sequence[Any],
    *, wanted: Sequence[str], updates: Sequence[str], differentiate: Callable[..., Any] | None = None,
) -> dict[str, Any]:  # fmt: skip
    """The results and the gradients, and what the call did to the tensors that it `updates`."""
    with _restoring(_each_tensor(named, updates)) as changes:
        results: dict[str, Any] = (differentiate or _differentiate)(function, named, wanted, upstream)
    return results | changes


@contextmanager
def _restoring(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Gives their new values when it ends, and puts the old ones back, so that every call starts alike."""
    before = {name: (tensor.clone(), tensor._version) for name, tensor in tensors.items()}
    changes: dict[str, torch.Tensor] = {}
    yield changes
    for name, (values, version) in before.items():
        tensor = tensors[name]
        changes[f"the updated {name}"] = tensor.clone()
        # PyTorch may write back what it has not changed, or only rounded.
        is_changed = not torch.allclose(tensor, values, 2 * torch.finfo(tensor.dtype).eps, 0, equal_nan=True)
        is_counted = is_changed and tensor._version != version
        changes[f"whether the version of {name} rose"] = torch.tensor(is_counted)
        tensor.data.copy_(values)


def _differentiate(
    function: Callable[..., Any], named: Mapping[str, Any], wanted: Sequence[str], upstream: Sequence[Any]
) -> dict[str, Any]:
    arguments, leaves = with_leaves(named, wanted)
    outputs = results_of(function(**arguments))
    results = {f"output {position}": output.detach() for position, output in enumerate(outputs)}
    if leaves:
        roots, seeds = zip(
            *(pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad), strict=True
        )
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds)
        results |= dict(zip(map(_gradient_name, leaves), gradients, strict=True))
    return results


def _differentiate_on(device: torch.device, stays: Collection[int], *call: Any) -> Any:
    # On this thread, so that the scope holds for the ATen ops of the backward too.
    with served(device), torch.autograd.set_multithreading_enabled(False):
        return run_on(device, HOST, _differentiate, *call, stays=stays)


def _gradient_name(argument: str) -> str:
    return f"the gradient of {argument}"


def _in_float64(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.cpu().double() if arg.is_floating_point() else arg.cpu()
    return torch.float64 if isinstance(arg, torch.dtype) and arg.is_floating_point else arg


def _upstream_gradient(output: torch.Tensor, layout: str) -> torch.Tensor:
    values = torch.randn(
        output.shape,
        dtype=output.dtype if output.is_complex() else None,
        generator=torch.Generator().manual_seed(1),
    ).to(output)
    return with_layout(values, layout)


def with_layout(values: torch.Tensor, layout: str) -> torch.Tensor:
    """As a sample's `upstream` asks."""
    if layout == "transposed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "strided":
        return torch.stack([values, values], -1)[..., 0]
    return values[:1].expand_as(values) if layout == "broadcast" and values.dim() else values


def _with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((TensorInfo.of(tensor).span,), (1,))


@bypassing
def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
