"""The host side of `windows`: one launch's tensors and windows, as the kernels' arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from kernport.kernels.upsampling.tiling import HEIGHT, WIDTH, Gather
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import ceil_div, gcd

_MAX_STRIDE = 4
_MAX_EXTENT = 32


@dataclass(frozen=True, kw_only=True)
class Windows:
    """`count` windows over `size` pixels, along one dim."""

    size: int
    count: int
    extent: int | None
    """From a window's first pixel to its last. None makes the windows adaptive."""
    stride: int | None
    padding: int = 0
    dilation: int = 1

    def taps(self, cell: int = 1) -> int:
        """At least as many as `pixels_of` counts."""
        if not (self.extent and self.stride):
            return ceil_div(self.size + self.count - 1, self.count)
        if cell > 1:
            return self.extent + (cell - 1) * self.stride
        return ceil_div(min(self.extent, self.size), self.dilation)

    def overlap(self, cell: int = 1) -> int:
        """At least as many as `outputs_of` counts."""
        if not (self.extent and self.stride):
            return ceil_div(self.count + self.size - 1, self.size)
        if self.is_uniform_over(cell):
            overlap = ceil_div(self.extent, self.stride)
            return overlap if cell > 1 else min(overlap, self.count)
        return (self._offset + cell - 1) // self.stride + 1

    def regular_cell(self, most: int) -> int:
        """The longest cell of pixels that lies among the windows in the same way wherever it is."""
        if self.is_small and most % (self.stride or 1) == 0:
            return most
        return gcd(most, self.extent or 1, self.stride or 1, self.padding)

    def is_uniform_over(self, cell: int) -> bool:
        """Whether all pixels of an aligned cell lie in the same windows."""
        return gcd(cell, self.extent or 1, self.stride or 1, self.padding) == cell

    @property
    def is_small(self) -> bool:
        """Whether the windows may be compile-time constants. Large ones often follow the image's size."""
        return bool(self.extent and self.stride and self.extent <= _MAX_EXTENT and self.stride <= _MAX_STRIDE)

    @property
    def _offset(self) -> int:
        """How far a multiple of the stride lies from the start of the first window that spans it."""
        assert self.extent
        assert self.stride
        return self.extent - 1 - (self.extent - 1 - self.padding) % self.stride

    def arguments(self, dim: str, cell: int = 1, backward: bool = False) -> dict[str, Any]:
        """In the kernels the stride is the `step`, since `h_stride` and `w_stride` are the source's."""
        has_pattern = cell > 1 and not (backward and self.is_uniform_over(cell))
        numbers = {name.replace("stride", "step"): value for name, value in vars(self).items()}
        constants = {
            "CELL": cell,
            "STEP": self.stride if self.is_small else 0,
            "EXTENT": self.extent if has_pattern else 0,
            "OFFSET": self._offset if has_pattern else 0,
        }
        return {f"{dim}_{name}": value for name, value in numbers.items()} | {
            f"{dim.upper()}_{name}": value for name, value in constants.items()
        }


@dataclass(frozen=True, kw_only=True)
class Pool:
    source: TensorInfo
    result: TensorInfo
    rows: Windows
    cols: Windows
    channels_last: bool
    divisor: int | None
    """None for a maximum, or where it differs among the windows."""

    @classmethod
    def of(cls, launch: Launch) -> Pool:
        backward, scalars = launch.kernel.backward, launch.scalars
        source, result = (launch.tensor(name) for name in (("dy", "dx") if backward else ("x", "y")))
        rows, cols = (Windows(**windows) for windows in scalars["windows"])
        return cls(
            source=source, result=result, rows=rows, cols=cols,
            channels_last=scalars["channels_last"], divisor=scalars["divisor"],
        )  # fmt: skip

    @property
    def gather(self) -> Gather:
        return Gather(
            shape=self.result.shape,
            strides=self.source.strides,
            resized=(HEIGHT, WIDTH),
            channels_last=self.channels_last,
            vector=16 // self.source.dtype.itemsize,
        )

    @property
    def n_results(self) -> int:
        return math.prod(self.result.shape)

    @property
    def needs_int64(self) -> bool:
        """An adaptive window's bounds may overflow where no offset does."""
        return any(dim.extent is None and dim.size * dim.count >= 2**29 for dim in (self.rows, self.cols))

    def arguments(self, launch: Launch, cell: tuple[int, int] = (1, 1)) -> dict[str, Any]:
        dtype, is_max = self.source.dtype, launch.scalars["is_max"]
        lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
        return {
            **self.rows.arguments("h", cell[0], launch.kernel.backward),
            **self.cols.arguments("w", cell[1], launch.kernel.backward),
            "pitch": launch.scalars["pitch"],
            "divisor": self.divisor,
            "MAX": is_max,
            "IDENTITY": lowest if is_max else 0,
            "COUNTS_PAD": launch.scalars["counts_padding"],
        }
