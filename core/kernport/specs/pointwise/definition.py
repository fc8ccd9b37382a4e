"""What tells one pointwise op from another."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

Promotion = Literal["common", "float", "bool"]
"""The result has the operands' common dtype; or that, but the default float for integers; or is bool."""

POSITION = object()
"""Among `extras`: the element's index in the flattened result."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Pointwise:
    name: str
    formula: Any
    """A Triton function of scalars, or its `package.module:name`."""
    signature: inspect.Signature
    reference: Callable[..., Any] | None = None
    promotion: Promotion | Callable[..., Promotion] = "common"
    """Or a function of the op's arguments that chooses one."""
    n_results: int = 1
    parameters: Collection[str] = ()
    """The arguments, such as `alpha`, that take no part in the result's dtype, shape and layout."""
    conditions: Collection[str] = ()
    """Those that the formula gets as bools. They take no part in the dtype."""
    choices: Collection[str] = ()
    """Those that it gets as `tl.constexpr`, as it does any None."""
    extras: Callable[..., tuple[Any, ...]] = lambda *_: ()
    """From the common dtype and the arguments to the formula's further ones. Only floats vary at run time."""
    rounds_scalars: bool = False
    """Whether a number is rounded to fp16 or bf16 if that is the common dtype, as in a comparison."""
    widens: bool = True
    """Whether the formula gets float32, int32 or int64. If not, it gets the common dtype, bit for bit."""

    @property
    def are_choices(self) -> list[bool]:
        return [name in self.choices for name in self.signature.parameters]


def binder(op: Pointwise) -> Callable[..., tuple[Any, ...]]:
    """`Signature.bind` with the defaults applied, at a tenth of its cost. Any argument may be positional."""
    parameters = op.signature.parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    listed = ", ".join(f"{name}={name}" if name in defaults else name for name in parameters)
    bind: Callable[..., tuple[Any, ...]] = eval(f"lambda {listed}: ({', '.join(parameters)},)", defaults)
    bind.__qualname__ = op.name  # for the error of a wrong argument
    return bind
