"""The host side of `windows`: one launch's tensors and windows, as the kernels' arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from kernport.kernels.upsampling.tiling import HEIGHT, WIDTH, Gather
from kernport.records import Launch, TensorInfo
from kernport.tuning.sizes import ceil_div

_MAX_CONSTANT_STRIDE = 4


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

    @property
    def taps(self) -> int:
        """At least as many as any window has in the image."""
        extent = self.extent or ceil_div(self.size + self.count - 1, self.count)
        return ceil_div(min(extent, self.size), self.dilation)

    @property
    def overlap(self) -> int:
        """At least as many as span any one pixel."""
        if self.extent and self.stride:
            return min(ceil_div(self.extent, self.stride), self.count)
        return ceil_div(self.count + self.size - 1, self.size)

    def arguments(self, dim: str) -> dict[str, Any]:
        # In the kernels, `h_stride` and `w_stride` are the source's.
        named = {**vars(self), "step": self.stride}
        constant = self.stride if self.stride and self.stride <= _MAX_CONSTANT_STRIDE else 0
        return {f"{dim}_{name}": value for name, value in named.items() if name != "stride"} | {
            f"{dim.upper()}_STEP": constant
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

    def arguments(self, launch: Launch) -> dict[str, Any]:
        dtype, is_max = self.source.dtype, launch.scalars["is_max"]
        lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
        return {
            **self.rows.arguments("h"),
            **self.cols.arguments("w"),
            "pitch": launch.scalars["pitch"],
            "divisor": self.divisor,
            "MAX": is_max,
            "IDENTITY": lowest if is_max else 0,
            "COUNTS_PADDING": launch.scalars["counts_padding"],
        }
