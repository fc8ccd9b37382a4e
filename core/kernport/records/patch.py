from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class PatchRule:
    """A form of a module for `patch` to replace, wherever a numeric probe shows that `forward` agrees."""

    part: str
    """For the report. The switches of `patch` apply to their own four."""
    op: str
    """What the report says that the module now runs."""
    uses: Collection[str]
    """The PyTorch ops that the module's code may have, such as "tanh", beside casts and children."""
    forward: Callable[..., Any]
    """From the module and its tensor arguments to its result. The probe calls it on the CPU."""
    shapes: Callable[[Any], Sequence[Sequence[int]]] | None = None
    """From the module to the shapes of the probe's inputs. The default is a few rows of its width."""

    def __post_init__(self) -> None:
        if isinstance(self.uses, str) or not self.uses:
            raise TypeError(
                f"uses must be a collection of op names, such as {{'tanh', 'mul'}}, not {self.uses!r}"
            )
        if not callable(self.forward):
            raise TypeError(f"forward must be a function, not {self.forward!r}")
