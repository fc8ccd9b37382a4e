"""`kernport.pointwise`: a user's Triton function of scalars, as an op on every backend."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, get_args, overload

from kernport.errors import KernportError, unknown_name
from kernport.launch.binding import is_constexpr
from kernport.records import Tensors, as_tuple
from kernport.specs.catalog import define_for_user
from kernport.specs.pointwise.definition import Pointwise, Promotion
from kernport.specs.pointwise.spec import Gradients, pointwise_spec, through_reference
from kernport.specs.pointwise.staging import Call

Function = Callable[..., Any]


@overload
def pointwise(function: Any, /) -> Function: ...
@overload
def pointwise(
    *, promotion: Promotion = ..., parameters: Collection[str] | str = ..., gradient: Any = ...,
    reference: Function | None = ..., aten: Sequence[str] | str = ...,
) -> Callable[[Any], Function]: ...  # fmt: skip
def pointwise(
    function: Any = None,
    /,
    *,
    promotion: Promotion = "common",
    parameters: Collection[str] | str = (),
    gradient: Any = None,
    reference: Function | None = None,
    aten: Sequence[str] | str = (),
) -> Function:
    """Make a Triton function of scalars an op on tensors and numbers, with `out=`, and on lists of those.

    promotion: the result has the operands' "common" dtype; that, but "float" for integers; or is "bool".
    parameters: the arguments, such as a slope, that take no part in that.
    gradient: a Triton function of the upstream gradient and the arguments, to the first arguments' gradients.
    reference: the op in PyTorch, for calls that no kernel takes, and for a gradient if there is no other.
    aten: the ATen ops, such as "lgamma", that it serves on a device with no operator library.
    """
    if promotion not in get_args(Promotion):
        raise unknown_name("promotion", promotion, get_args(Promotion))
    parameters = _as_list(parameters)
    aten = [re.sub(r"^aten(::|\.)|\..*", "", name) for name in _as_list(aten)]  # one overload stands for all

    def decorate(function: Any) -> Function:
        op = _definition(function, promotion, parameters, reference)
        if gradient is not None:
            gradients = _by_kernel(op, _definition(gradient, "float", parameters, None))
        else:
            gradients = through_reference(op) if reference else _refusing(op)
        return _defined(op, aten=aten, gradients=None if promotion == "bool" else gradients)

    return decorate if function is None else decorate(function)


def _as_list(names: Collection[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _definition(
    function: Any, promotion: Promotion, parameters: Collection[str], reference: Any
) -> Pointwise:
    import triton

    formula = triton.jit(function) if inspect.isfunction(function) else function
    if not inspect.isfunction(getattr(formula, "fn", None)):
        raise TypeError(f"pointwise takes a function, with or without @triton.jit, but got {function!r}")
    signature = inspect.signature(formula.fn)
    for name in set(parameters) - signature.parameters.keys():
        raise unknown_name(f"parameter of {formula.fn.__name__}", name, signature.parameters)
    if "out" in signature.parameters:
        raise TypeError(f"{formula.fn.__name__} cannot have a parameter named out, which names its result")
    source = ast.parse(inspect.cleandoc("\n" + inspect.getsource(formula.fn)))
    returned = [node.value for node in ast.walk(source) if isinstance(node, ast.Return)]
    if not returned:
        raise TypeError(f"{formula.fn.__name__} must return its result")
    return Pointwise(
        name=formula.fn.__name__,
        formula=formula,
        signature=signature,
        reference=reference,
        promotion=promotion,
        n_results=max(len(value.elts) if isinstance(value, ast.Tuple) else 1 for value in returned),
        parameters=parameters,
        choices=[name for name, parameter in signature.parameters.items() if is_constexpr(parameter)],
    )


def _defined(op: Pointwise, **fields: Any) -> Function:
    function = define_for_user(
        op.formula.fn.__module__, op.name, lambda prefix: pointwise_spec(op, namespace=prefix, **fields)
    )
    function.__doc__, function.__name__ = op.formula.fn.__doc__, op.name
    return function


def _by_kernel(op: Pointwise, gradient: Pointwise) -> Gradients:
    if len(gradient.signature.parameters) != op.n_results + len(op.signature.parameters):
        raise TypeError(
            f"{gradient.name} must take the upstream gradient of each result, and then {op.name}'s arguments"
        )
    function, names = _defined(gradient), list(op.signature.parameters)

    def gradients(run: Function, call: Call, upstream: Tensors, needs_grad: Sequence[bool]) -> Tensors:
        found, sums = as_tuple(run(function, *upstream, *call.values)), dict[int, Any]()
        for at, argument in enumerate(call.arguments):
            if argument.place is not None and needs_grad[argument.place]:
                if at >= len(found):
                    raise KernportError(
                        f"{gradient.name} returns no gradient for {names[at]}, which needs one"
                    )
                # Autograd sums over broadcast dims, but it has only one place for a tensor that came twice.
                sums[argument.place] = (
                    sums[argument.place] + found[at] if argument.place in sums else found[at]
                )
        return tuple(map(sums.get, range(len(call.tensors))))

    return gradients


def _refusing(op: Pointwise) -> Gradients:
    def gradients(*_: Any) -> Tensors:
        raise KernportError(f"{op.name} has no gradient; give kernport.pointwise a gradient= or a reference=")

    return gradients
