"""Several strided tensors, stepped through together as rows and columns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

MAX_AXES = 3
"""On each side of a walk."""


@dataclass(frozen=True, kw_only=True)
class Axis:
    size: int
    strides: Mapping[str, int]
    """By operand; 0 where one is broadcast."""


@dataclass(frozen=True, kw_only=True)
class PaddedAxis(Axis):
    """Its `size` is the output's."""

    length: int
    """The input's."""
    before: int | None
    """The output's index of the input's first element; None if the axis is not padded."""


def axes_of(shape: Sequence[int], /, **strides: Sequence[int]) -> list[Axis]:
    """One for each dim."""
    return [
        Axis(size=size, strides={name: steps[dim] for name, steps in strides.items()})
        for dim, size in enumerate(shape)
    ]


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Without those of size 1, and with neighbours joined wherever every operand allows it."""
    found: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if found and found[-1].strides == {name: step * axis.size for name, step in axis.strides.items()}:
            found[-1] = Axis(size=found[-1].size * axis.size, strides=axis.strides)
        else:
            found.append(axis)
    return tuple(found)


@dataclass(frozen=True, kw_only=True)
class Walk:
    """A row's number counts through the axes of `rows`, the last fastest, and a column's through `cols`."""

    rows: tuple[Axis, ...]
    cols: tuple[Axis, ...]

    @classmethod
    def over(cls, axes: Iterable[Axis]) -> Walk:
        """In the given order, with the columns along as few axes as will do."""
        joined = merged(axes)
        cut = min(max(len(joined) - 1, 0), MAX_AXES)
        return cls(rows=joined[:cut], cols=joined[cut:])

    @property
    def n_rows(self) -> int:
        return math.prod(axis.size for axis in self.rows)

    @property
    def width(self) -> int:
        return math.prod(axis.size for axis in self.cols)

    @property
    def fits(self) -> bool:
        return max(len(self.rows), len(self.cols)) <= MAX_AXES

    @property
    def has_contiguous_rows(self) -> bool:
        """In every operand."""
        return len(self.cols) <= 1 and all(step == 1 for axis in self.cols for step in axis.strides.values())

    def moves_in(self, operand: str) -> bool:
        """Whether any step leads to another element of it."""
        return any(axis.strides[operand] for axis in (*self.rows, *self.cols))

    @property
    def sizes(self) -> dict[str, int]:
        return {"rows": self.n_rows, "width": self.width}
