"""Declares the core's pointwise ops. Their formulas are named, not imported, so that specs need no Triton."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from kernport.records import FLOAT_DTYPES, Sample
from kernport.specs.catalog import define
from kernport.specs.pointwise.definition import Pointwise
from kernport.specs.pointwise.samples import samples_for
from kernport.specs.pointwise.spec import example_of, pointwise_spec, through_reference
from kernport.specs.walks import REAL_DTYPES

Function = Callable[..., Any]
Operand = Tensor | float
INTEGER_DTYPES = tuple(dtype for dtype in REAL_DTYPES if dtype not in FLOAT_DTYPES)


def pointwise(
    formula: str,
    *,
    aten: Sequence[str] | None = None,
    dtypes: tuple[torch.dtype, ...] = REAL_DTYPES,
    variants: Sequence[Mapping[str, Any]] = ({},),
    frozen: Sequence[str] = (),
    samples: Sequence[Sample] | None = None,
    more_samples: Sequence[Sample] = (),
    differentiable: bool = True,
    **others: Any,
) -> Callable[[Function], Function]:
    """Decorates a reference. `formula` is a module under `kernport.kernels`, whose function of the op's name
    it means, or `module:name`. `variants` are the samples' further arguments."""
    traits = {each.name: others.pop(each.name) for each in fields(Pointwise) if each.name in others}

    def declare(reference: Function) -> Function:
        name, signature = reference.__name__, inspect.signature(reference)
        code = f"kernport.kernels.{formula if ':' in formula else f'{formula}:{name}'}"
        op = Pointwise(name=name, formula=code, signature=signature, reference=reference, **traits)
        required = [key for key, each in signature.parameters.items() if each.default is each.empty]
        tensors = [key for key in required if key not in variants[0]]
        has_gradient = differentiable and op.promotion != "bool" and dtypes[0].is_floating_point
        others.setdefault("example", example_of(len(tensors), **variants[0]))
        spec = pointwise_spec(
            op,
            aten=[name] if aten is None else aten,
            dtypes=dtypes,
            gradients=through_reference(op) if has_gradient else None,
            samples=[*(samples or samples_for(tensors, dtypes, variants, frozen)), *more_samples],
            **others,
        )
        return define(spec)

    return declare


def unary(name: str, formula: str, of: Any = torch, **traits: Any) -> Function:
    """An op that is PyTorch's function of this name."""
    function = getattr(of, name)

    def reference(input: Tensor) -> Any:
        return function(input)

    return pointwise(formula, **traits)(_named(reference, name, of))


def binary(name: str, formula: str, *, takes_numbers: bool = True, **traits: Any) -> Function:
    """Likewise. Where PyTorch's takes only tensors, this takes a number too, as its foreach form does."""
    function = getattr(torch, name)

    def reference(input: Operand, other: Operand) -> Any:
        if takes_numbers:
            return function(input, other)
        tensor = next(x for x in (input, other) if isinstance(x, Tensor))
        dtype, device = torch.result_type(input, other), tensor.device
        return function(
            *(
                x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device)
                for x in (input, other)
            )
        )

    return pointwise(formula, **traits)(_named(reference, name, torch))


def _named(reference: Function, name: str, module: Any) -> Function:
    # torch.compile counts recompiles per code object, so ops must not share one.
    reference.__code__ = reference.__code__.replace(co_name=name)
    reference.__name__ = reference.__qualname__ = name
    reference.__doc__ = f"As `{module.__name__}.{name}`."
    return reference
