"""Which inputs a result reads, in a convolution and in its input's gradient."""

import math
from dataclasses import asdict, dataclass, replace

from kernport.records import Launch
from kernport.tuning.sizes import ceil_div

__all__ = ["Geometry"]


@dataclass(frozen=True, kw_only=True)
class Stencil:
    """Along one axis, tap `t` of result `i` reads the source at `origin + i * stride + t * reach`.

    The gradient of a strided convolution is *phased* instead. Results that are `stride` apart meet the same
    taps, one in every `period`, so each such phase is a convolution of its own, with no zeros to multiply.
    """

    size: int
    """The source's length."""
    count: int
    """The result's."""
    taps: int
    stride: int
    origin: int
    reach: int
    period: int = 1
    inverse: int = 0
    """Of the dilation, modulo `period`. It gives a phase's first tap."""

    def transposed(self) -> "Stencil":
        common = math.gcd(self.stride, self.reach)
        period, reach = self.stride // common, self.reach // common
        return Stencil(
            size=self.count,
            count=self.size,
            taps=self.taps,
            stride=self.stride,
            origin=-self.origin,
            reach=-reach,
            period=period,
            inverse=pow(reach, -1, period),
        )


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """One pass from a source with `channels` a group to a result with `filters` a group."""

    images: int
    groups: int
    channels: int
    filters: int
    rows: Stencil
    cols: Stencil
    phases: int = 1

    @classmethod
    def of(cls, launch: Launch) -> "Geometry":
        """The forward's, from a launch of either stage."""
        x, weight, scalars = launch.tensor("x"), launch.tensor("weight"), launch.scalars
        rows, cols = (
            Stencil(size=size, count=count, taps=taps, stride=stride, origin=-padding, reach=dilation)
            for size, taps, count, stride, padding, dilation in zip(
                x.shape[2:],
                weight.shape[2:],
                *(scalars[name] for name in ("result_size", "stride", "padding", "dilation")),
                strict=True,
            )
        )
        sizes = {name: launch.sizes[name] for name in ("images", "groups", "channels", "filters")}
        return cls(**sizes, rows=rows, cols=cols)

    def transposed(self) -> "Geometry":
        """From the result's gradient to the source's."""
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
    def plane(self) -> int:
        """The pixels of one image of the result."""
        return self.rows.count * self.cols.count

    @property
    def pixels(self) -> int:
        """The result's, in its largest phase."""
        counts = (ceil_div(a.count, a.stride if self.phases > 1 else 1) for a in (self.rows, self.cols))
        return self.images * math.prod(counts)

    @property
    def is_pointwise(self) -> bool:
        """Whether each result reads only the source's pixel at its own place."""
        return all((axis.taps, axis.stride, axis.origin) == (1, 1, 0) for axis in (self.rows, self.cols))

    def thinned(self) -> "Geometry | None":
        """For a single tap with a stride: the pointwise pass over only the pixels that it reads."""
        if self.is_pointwise or self.taps > 1 or self.rows.origin or self.cols.origin:
            return None
        rows, cols = (replace(axis, size=axis.count, stride=1) for axis in (self.rows, self.cols))
        return replace(self, rows=rows, cols=cols)

    def arguments(self) -> dict[str, int]:
        """A kernel's scalars: `row_<field>` and `col_<field>` for each field of a stencil, among others."""
        stencils = {"row": asdict(self.rows), "col": asdict(self.cols)}
        return {
            **{
                f"{axis}_{name}": value for axis, fields in stencils.items() for name, value in fields.items()
            },
            "n_images": self.images,
            "n_groups": self.groups,
            "PHASED": self.phases > 1,
            "POINTWISE": self.is_pointwise,
        }
