"""Samples for upsample_nearest2d and upsample_bicubic2d_aa."""

import torch

from kernport.records import MakeTensor
from kernport.specs.images import channels_last
from kernport.specs.sampling import error, integers, sample, shifted, with_values


def _special(make: MakeTensor) -> torch.Tensor:
    return with_values(make(1, 2, 9, 12), ((0, 0, 4, 5), torch.nan), ((0, 1, 8, 0), -torch.inf))


_EMPTY = sample("no images", lambda make: (make(0, 2, 3, 4), (5, 6)))

NEAREST = [
    sample("doubled", lambda make: (make(2, 3, 5, 8), (10, 16))),
    sample("an odd width, four times, unaligned", lambda make: (shifted(make, 2, 2, 3, 5), (9, 20))),
    sample("fractions, odd sizes", lambda make: (make(2, 8, 5, 7), (7, 11)), upstream="transposed"),
    sample("smaller", lambda make: (make(1, 2, 13, 50), (5, 33)), upstream="strided"),
    sample("channels-last", lambda make: (channels_last(make, 2, 8, 4, 5), (8, 7))),
    sample(
        "three channels last", lambda make: (channels_last(make, 2, 3, 4, 5), (3, 16)), upstream="broadcast"
    ),
    sample("scales, sliced", lambda make: (make(2, 4, 9, 14)[:, 1:, ::2, 1::2], (8, 11), 1.7, 1.7)),
    sample("from one pixel", lambda make: (make(2, 3, 1, 1), (3, 7))),
    sample("NaN and infinity", lambda make: (_special(make), (9, 17))),
    sample("bytes", lambda make: (integers(make, torch.uint8, 1, 3, 5, 8), (7, 16))),
    _EMPTY,
]
BICUBIC = [
    sample("doubled", lambda make: (make(1, 2, 8, 8), (16, 16))),
    sample("smaller, unaligned", lambda make: (shifted(make, 1, 2, 13, 17), (6, 7)), upstream="transposed"),
    sample("channels-last", lambda make: (channels_last(make, 1, 8, 4, 4), (3, 3))),
    sample(
        "three channels last, corners aligned",
        lambda make: (channels_last(make, 2, 3, 5, 4), (3, 7), True),
        upstream="broadcast",
    ),
    sample("scales, sliced", lambda make: (make(2, 3, 9, 10)[:, 1:, ::2, 1::2], (8, 3), False, 1.7, 0.7)),
    sample("to one line of the same width", lambda make: (make(2, 3, 5, 6), (1, 6)), upstream="strided"),
    sample("NaN and infinity", lambda make: (_special(make), (12, 8))),
    _EMPTY,
]
ERRORS = [
    error("three dims", lambda make: (make(2, 3, 4), (5, 6))),
    error("three sizes", lambda make: (make(1, 2, 3, 4), (5, 6, 7))),
    error("a size of zero", lambda make: (make(1, 2, 3, 4), (0, 6))),
    error("no channels", lambda make: (make(1, 0, 3, 4), (5, 6))),
    error("integers", lambda make: (integers(make, torch.int32, 1, 2, 3, 4), (5, 6))),
]
