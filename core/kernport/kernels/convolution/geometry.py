"""Which inputs each output reads, in fprop and in dgrad."""

import math
from dataclasses import dataclass, replace

from kernport.records import Launch
from kernport.tuning.sizes import ceil_div, gcd


@dataclass(frozen=True, kw_only=True)
class Axis:
    """Along one axis, filter tap `t` of output `i` reads the input at `origin + i * stride + t * dilation`.

    Strided dgrad is *phased* instead. Outputs that are `stride` apart use the same taps, one in every
    `period`, so each such phase is a dense convolution of its own, with no zeros to multiply.
    """

    in_size: int
    out_size: int
    taps: int
    stride: int
    origin: int
    dilation: int
    period: int = 1
    inverse: int = 0
    """The dilation's inverse modulo `period`, which gives a phase's first tap."""

    def transposed(self) -> "Axis":
        common = gcd(self.stride, self.dilation)
        period, dilation = self.stride // common, self.dilation // common
        return Axis(
            in_size=self.out_size,
            out_size=self.in_size,
            taps=self.taps,
            stride=self.stride,
            origin=-self.origin,
            dilation=-dilation,
            period=period,
            inverse=pow(int(dilation), -1, int(period)),
        )


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """One convolution, from `channels` input channels per group to `filters` output channels per group."""

    images: int
    groups: int
    channels: int
    filters: int
    rows: Axis
    cols: Axis
    phases: int = 1

    @classmethod
    def of(cls, launch: Launch) -> "Geometry":
        """Fprop's geometry, from a launch of either stage."""
        x, weight, scalars = launch.tensor("x"), launch.tensor("weight"), launch.scalars
        rows, cols = (
            Axis(in_size=size, out_size=out, taps=taps, stride=stride, origin=-padding, dilation=dilation)
            for size, taps, out, stride, padding, dilation in zip(
                x.shape[2:],
                weight.shape[2:],
                *(scalars[name] for name in ("result_size", "stride", "padding", "dilation")),
                strict=True,
            )
        )
        sizes = {name: launch.sizes[name] for name in ("images", "groups", "channels", "filters")}
        return cls(**sizes, rows=rows, cols=cols)

    def transposed(self) -> "Geometry":
        """Dgrad's geometry: from the output's gradient to the input's."""
        return Geometry(
            images=self.images,
            groups=self.groups,
            channels=self.filters,
            filters=self.channels,
            rows=self.rows.transposed(),
            cols=self.cols.transposed(),
            phases=self.rows.stride * self.cols.stride,
        )

    @property
    def taps(self) -> int:
        return self.rows.taps * self.cols.taps

    @property
    def hw(self) -> int:
        """The pixels in one output image."""
        return self.rows.out_size * self.cols.out_size

    @property
    def pixels(self) -> int:
        """The output pixels of the whole batch, in the largest phase."""
        counts = (ceil_div(a.out_size, a.stride if self.phases > 1 else 1) for a in (self.rows, self.cols))
        return self.images * math.prod(counts)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a 1x1 convolution without stride or padding."""
        return all((axis.taps, axis.stride, axis.origin) == (1, 1, 0) for axis in (self.rows, self.cols))

    def subsampled(self) -> "Geometry | None":
        """For a strided 1x1 convolution: the pointwise one over only the pixels that it reads."""
        if self.is_pointwise or self.taps > 1 or self.rows.origin or self.cols.origin:
            return None
        rows, cols = (replace(axis, in_size=axis.out_size, stride=1) for axis in (self.rows, self.cols))
        return replace(self, rows=rows, cols=cols)

    def arguments(self) -> dict[str, int]:
        """A kernel's scalars, including `row_<field>` and `col_<field>` for each field of an `Axis`."""
        axes = {"row": vars(self.rows), "col": vars(self.cols)}
        return {
            **{f"{axis}_{name}": value for axis, fields in axes.items() for name, value in fields.items()},
            "n_images": self.images,
            "n_groups": self.groups,
            "PHASED": self.phases > 1,
            "POINTWISE": self.is_pointwise,
        }
