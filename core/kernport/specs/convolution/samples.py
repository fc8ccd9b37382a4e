"""Calls to conv2d."""

import torch

from kernport.specs.sampling import error, sample, shifted


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


SAMPLES = [
    sample("padded, with a bias", lambda make: (make(2, 8, 6, 4), make(20, 8, 3, 3), make(20), 1, 1)),
    sample(
        "channels last, strided and dilated",
        lambda make: (
            _channels_last(make(2, 8, 7, 6)),
            _channels_last(make(8, 8, 3, 2)),
            None,
            (2, 1),
            (2, 0),
            (1, 2),
        ),
        upstream="transposed",
    ),
    sample("many channels", lambda make: (make(1, 128, 1, 33), make(64, 128, 1, 2), make(64), 1, 0)),
    sample("pointwise", lambda make: (make(3, 24, 4, 4), make(8, 24, 1, 1))),
    sample(
        "groups, unbatched and unaligned",
        lambda make: (shifted(make, 6, 5, 5), make(10, 3, 2, 3), make(20)[::2], 1, "same", (2, 1), 2),
        upstream="broadcast",
    ),
    sample(
        "three channels, several parts",
        lambda make: (make(2, 3, 25, 27), make(5, 3, 3, 3), None, 2),
        frozen=("input",),
    ),
    sample("depthwise", lambda make: (make(2, 5, 6, 7), make(5, 1, 3, 3), make(5), 1, 1, 1, 5)),
    sample(
        "depthwise, channels last, two filters each",
        lambda make: (_channels_last(make(1, 8, 5, 6)), make(16, 1, 2, 2), None, (1, 2), "valid", 1, 8),
        upstream="strided",
    ),
    sample("no images", lambda make: (make(0, 4, 5, 5), make(2, 4, 3, 3), make(2))),
]
ERROR_SAMPLES = [
    error("other channels", lambda make: (make(1, 4, 5, 5), make(2, 3, 3, 3))),
    error("a window over the image's size", lambda make: (make(1, 4, 2, 5), make(2, 4, 3, 3))),
    error("a short bias", lambda make: (make(1, 4, 5, 5), make(2, 4, 3, 3), make(1))),
    error("same with a stride", lambda make: (make(1, 4, 5, 5), make(2, 4, 3, 3), None, 2, "same")),
]
