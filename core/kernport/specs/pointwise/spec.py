"""The `OpSpec` of a pointwise op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from kernport.backends.device_runtime import has_operator_library
from kernport.dispatch.interception import constant_while_tracing
from kernport.errors import NoKernelError
from kernport.records import Benchmark, Formula, Kernel, Lowering, OpSpec, Stage, Tensors, as_tuple
from kernport.records.samples import split_keywords
from kernport.specs.common import another_like, is_autocast, widened
from kernport.specs.pointwise.definition import Pointwise, binder
from kernport.specs.pointwise.forms import has_lists, transposed, with_forms
from kernport.specs.pointwise.lowerings import lowerings_of
from kernport.specs.pointwise.problems import describe, result_of
from kernport.specs.pointwise.staging import Call, joined, staged, unstaged
from kernport.specs.walks import IRREGULAR, REAL_DTYPES, SQUARE, Staged

Gradients = Callable[[Callable[..., Any], Call, Tensors, Sequence[bool]], Tensors]
"""From `Formula`'s runner of ops, a call, its upstream gradients and which of its tensors need one, to a
gradient for each tensor."""


def pointwise_spec(
    op: Pointwise,
    *,
    namespace: str = "",
    aten: Sequence[str] = (),
    dtypes: tuple[torch.dtype, ...] = REAL_DTYPES,
    gradients: Gradients | None = None,
    upcasts: bool = False,
    lowerings: Sequence[Lowering] = (),
    **fields: Any,
) -> OpSpec[..., Any]:
    """`aten` names the ATen ops that it stands for. With `upcasts`, it follows the first one's autocast."""
    name, results = f"{namespace}::{op.name}" if namespace else op.name, ", ".join(["Tensor"] * op.n_results)
    functions: list[Callable[..., Any]] = []

    def wrap(spec: OpSpec[..., Any], functional: Callable[..., Any]) -> Callable[..., Any]:
        functions.append(with_forms(op, spec, functional))
        return functions[-1]

    def function(*args: Any, **kwargs: Any) -> Any:
        return functions[0](*args, **kwargs)

    def backward(run: Any, needs_grad: Sequence[bool], *given: Any) -> Tensors:
        assert gradients
        call = next(unstaged(given[op.n_results : -3], *given[-3:]))
        return gradients(run, call, given[: op.n_results], needs_grad[: len(call.tensors)])

    found = {name: list(lowerings_of(op, name, function)) for name in aten}
    if unknown := [name for name in aten if not found[name]]:
        raise ValueError(
            f"ATen has no op {unknown[0]!r} that has a kernel of its own and takes {op.signature}"
        )
    n_inputs = sum(each.default is each.empty for each in op.signature.parameters.values())
    code = "kernport.kernels.pointwise.schedule:Generated"
    # A compiler that sees the reference can fuse it.
    kernel = Kernel(
        name=f"{op.name}_pointwise", op=name, code=code, dtypes=dtypes, seldom_faster=bool(op.reference)
    )
    defaults: dict[str, Any] = {
        "benchmarks": [
            Benchmark(shape=SQUARE, dtype=torch.bfloat16 if dtypes[0].is_floating_point else dtypes[0])
        ],
        "example": example_of(n_inputs),
        "traffic": lambda *args: _traffic(op, args),
    }
    return OpSpec(
        name=name,
        reference=_public_reference(op),
        arguments=_arguments(op, found[aten[0]][0].name if upcasts else None),
        forward=Stage(
            schema=f"(Tensor[] tensors, str form, Scalar[] scalars, ScalarType default) -> ({results})",
            reference=lambda *arguments: _stage_reference(op, arguments),
            describe=lambda *arguments: describe(op, *arguments),
        ),
        formula=gradients
        and Formula(save=lambda tensors, options, *_: (tensors, options), gradients=backward),
        wrap=wrap,
        kernels=[kernel],
        lowerings=[*(each for name in aten for each in found[name]), *lowerings],
        **defaults | fields,
    )


def _arguments(op: Pointwise, autocast_as: str | None) -> Callable[..., Staged]:
    bind, are_choices = binder(op), op.are_choices

    def arguments(*args: Any, **kwargs: Any) -> Staged:
        values = bind(*args, **kwargs)
        if has_lists(values):  # only to be explained: the op's function runs these itself
            calls = [staged(call, are_choices) for call in transposed(op.name, values)]
            regular = [call for call in calls if not isinstance(call, str) and call[1][0] == calls[0][1][0]]
            return joined(regular) if calls and len(regular) == len(calls) else IRREGULAR
        if autocast_as:
            values = tuple(
                [x.float() if is_autocast(x) and _upcasts(autocast_as, x.device) else x for x in values]
            )
        return staged(values, are_choices)

    return arguments


@constant_while_tracing
def _upcasts(aten: str, device: torch.device) -> bool:
    key = f"Autocast{torch._C._dispatch_key_for_device(device.type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten}", key)


def _public_reference(op: Pointwise) -> Callable[..., Any]:
    bind, names = binder(op), list(op.signature.parameters)

    def reference(*args: Any, **kwargs: Any) -> Any:
        values = bind(*args, **kwargs)
        if has_lists(values):
            return tuple([reference(*call) for call in transposed(op.name, values)])
        if op.reference is None:
            raise TypeError(
                f"{op.name} has no reference=, and its kernels take real tensors and numbers, "
                "with at least one tensor"
            )
        return op.reference(**dict(zip(names, values, strict=True)))

    if op.reference:
        functools.update_wrapper(reference, op.reference)
    vars(reference)["__signature__"] = op.signature
    return reference


def _stage_reference(op: Pointwise, arguments: Sequence[Any]) -> Any:
    results: list[Tensor] = []
    for call in unstaged(tuple(arguments[:-3]), *arguments[-3:]):
        if not call.outs:
            results += computed(op, call)
        elif call.tensors[call.outs[0]].numel():
            for place, result in zip(call.outs, computed(op, call), strict=True):
                call.tensors[place].copy_(result)
    return results[0] if len(results) == 1 else tuple(results)


def computed(op: Pointwise, call: Call) -> Tensors:
    """By the op's reference."""
    device = call.tensors[0].device
    if op.reference:
        values = [
            torch.tensor(x.value, dtype=x.dtype, device="cpu") if x.rank and x.place is None else x.value
            for x in call.arguments
        ]
        return as_tuple(op.reference(**dict(zip(op.signature.parameters, values, strict=True))))
    layout = result_of(op, call).layout
    if device.type == "meta" or is_fake(call.tensors[0]) or 0 in layout.shape:
        return tuple([layout.empty(device) for _ in range(op.n_results)])
    raise NoKernelError(
        f"no kernel takes this call of {op.name} on {device}, and it has no reference=; "
        f"kernport.explain({op.name!r}, ...) says why, and kernport.simulate(...) runs CPU tensors"
    )


def through_reference(op: Pointwise) -> Gradients:
    """PyTorch's own derivatives, of the recomputed reference."""

    def gradients(_: Any, call: Call, upstream: Tensors, needs_grad: Sequence[bool]) -> Tensors:
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(call.tensors[0].device.type, enabled=False):
            tensors = [
                (x.view_as(x) if creates_graph else x.detach().requires_grad_()) if needed else x
                for x, needed in zip(call.tensors, needs_grad, strict=True)
            ]
            inputs = tensors
            if op.promotion == "float" and not has_operator_library(tensors[0].device):
                # Each step of a derivative is a kernel there, and in a half type their roundings add up.
                inputs = [widened(x) if x.is_floating_point() else x for x in tensors]
            arguments = [x if x.place is None else x._replace(value=inputs[x.place]) for x in call.arguments]
            results = computed(op, call._replace(arguments=arguments))
        roots, seeds = zip(
            *(x for x in zip(results, upstream, strict=True) if x[0].requires_grad), strict=True
        )
        leaves = [x for x, needed in zip(tensors, needs_grad, strict=True) if needed]
        found = iter(
            torch.autograd.grad(roots, leaves, seeds, create_graph=creates_graph, materialize_grads=True)
        )
        return tuple([next(found) if needed else None for needed in needs_grad])

    return gradients


def _traffic(op: Pointwise, args: Sequence[Any]) -> tuple[int, int]:
    positional, keywords = split_keywords(args)
    call = _arguments(op, None)(*positional, **keywords)
    assert not isinstance(call, str)
    layout = result_of(op, next(unstaged(call[0], *call[1]))).layout
    read, written = (
        sum(tensor.nbytes for tensor in call[0]),
        op.n_results * layout.span * layout.dtype.itemsize,
    )
    return read + written, 2 * read + written


def example_of(n_tensors: int, **keywords: Any) -> Callable[..., tuple[Any, ...]]:
    def example(tensor: Tensor, dim: int) -> tuple[Any, ...]:
        return tensor, *(another_like(tensor) for _ in range(n_tensors - 1)), *[keywords] * bool(keywords)

    return example
