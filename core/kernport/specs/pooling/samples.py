"""Samples for the pooling ops."""

import torch

from kernport.records import MakeTensor
from kernport.specs.images import channels_last
from kernport.specs.sampling import error, integers, sample, shifted, with_values


def _ties(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.round_()


def _special(make: MakeTensor, height: int = 9, width: int = 12) -> torch.Tensor:
    nans = [((0, 0, h, w), torch.nan) for h, w in ((4, 5), (4, 6), (5, 1))]
    return with_values(
        _ties(make(1, 3, height, width)), *nans, ((0, 0, 8, 0), torch.inf), ((0, 1), -torch.inf)
    )


def _sliced(make: MakeTensor) -> torch.Tensor:
    return make(2, 4, 13, 16)[:, 1:, ::2, 1::2]


_WINDOWS = [
    sample("overlapping and padded", lambda make: (_ties(make(2, 3, 8, 12)), 3, 2, 1)),
    sample("an odd size, unaligned", lambda make: (shifted(make, 2, 2, 7, 9), 2), upstream="transposed"),
    sample("channels-last", lambda make: (_ties(channels_last(make, 2, 8, 5, 4)), 3, 1, 1)),
    sample("three channels last", lambda make: (channels_last(make, 2, 3, 6, 7), 2, 3), upstream="broadcast"),
    sample("no batch dim", lambda make: (make(2, 3, 40), (1, 4), (1, 3), (0, 2)), upstream="strided"),
    sample("large windows", lambda make: (_ties(make(1, 2, 17, 32)), (17, 16))),
    sample("large windows, channels-last", lambda make: (_ties(channels_last(make, 1, 8, 7, 12)), 7, 6, 2)),
    sample("NaN and infinities", lambda make: (_special(make), 3, 2, 1)),
    sample("no images", lambda make: (make(0, 2, 4, 4), 2)),
]
MAXIMUM = [
    *_WINDOWS,
    sample("indices", lambda make: (_special(make), 3, 2, 1, {"return_indices": True})),
    sample("indices of large windows", lambda make: (_special(make, 9, 20), 9, 9, 1, 1, False, True)),
    sample("dilated, sliced, rounded up", lambda make: (_sliced(make), (2, 3), 2, 1, (3, 2), True, True)),
    sample("dilated, channels-last", lambda make: (channels_last(make, 1, 16, 6, 7), 2, 1, 1, 2)),
]
AVERAGE = [
    *_WINDOWS,
    sample("sliced, rounded up", lambda make: (_sliced(make), 3, 2, (0, 1), True)),
    sample("without the padding", lambda make: (channels_last(make, 1, 8, 5, 6), 3, 2, 1, True, False)),
    sample("large windows, without the padding", lambda make: (make(2, 9, 19), 8, 8, 3, True, False)),
    sample("a divisor", lambda make: (make(1, 3, 6, 6), 3, 2, {"divisor_override": -5})),
]
ADAPTIVE = [
    sample("uneven", lambda make: (make(2, 3, 10, 13), (4, 5)), upstream="strided"),
    sample("even, unaligned", lambda make: (shifted(make, 2, 2, 6, 9), 3), upstream="transposed"),
    sample("larger, no batch dim", lambda make: (make(2, 3, 5), (7, 6))),
    sample("channels-last", lambda make: (channels_last(make, 2, 8, 7, 5), (3, None)), upstream="broadcast"),
    sample("to one pixel", lambda make: (make(2, 5, 7, 7), 1)),
    sample("to one pixel, channels-last", lambda make: (channels_last(make, 2, 8, 7, 7), 1)),
    sample("to one pixel, sliced", lambda make: (_sliced(make), 1)),
    sample("large uneven windows", lambda make: (make(1, 2, 11, 29), (2, 3))),
    sample("NaN and infinities", lambda make: (_special(make), (4, 5))),
    sample("no images", lambda make: (make(0, 2, 4, 4), 2)),
]

_ERRORS = [
    error("two dims", lambda make: (make(4, 4), 2)),
    error("no rows", lambda make: (make(1, 2, 0, 4), 2)),
    error("three sizes", lambda make: (make(1, 2, 4, 4), (2, 2, 2))),
    error("a negative size", lambda make: (make(1, 2, 4, 4), -1)),
    error("bools", lambda make: (integers(make, torch.bool, 1, 2, 4, 4), 2)),
]
_WINDOW_ERRORS = [
    *_ERRORS,
    error("a stride of zero", lambda make: (make(1, 2, 4, 4), 2, 0)),
    error("too much padding", lambda make: (make(1, 2, 4, 4), 3, 1, 2)),
    error("a window larger than the image", lambda make: (make(1, 2, 4, 4), 5)),
]
MAXIMUM_ERRORS = [*_WINDOW_ERRORS, error("a dilation of zero", lambda make: (make(1, 2, 4, 4), 2, 1, 0, 0))]
AVERAGE_ERRORS = [
    *_WINDOW_ERRORS,
    error("a divisor of zero", lambda make: (make(1, 2, 4, 4), 2, {"divisor_override": 0})),
]
ADAPTIVE_ERRORS = _ERRORS
