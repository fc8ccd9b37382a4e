"""The inputs on which every backend's norms are checked."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernport.records import MakeTensor, Sample
from kernport.specs.sampling import error, sample, shifted

_Input = Callable[[MakeTensor], torch.Tensor]


def _special_values(make: MakeTensor, width: int) -> torch.Tensor:
    rows = make(4, width)
    rows[0] = 0
    rows[1, -1] = math.nan
    return rows


# A name, the input, and its upstream gradient's layout.
_INPUTS: list[tuple[str, _Input, str]] = [
    ("one row", lambda make: make(50), "dense"),
    ("no rows", lambda make: make(0, 8), "dense"),
    ("short rows", lambda make: make(2, 131, 24), "broadcast"),
    ("odd rows", lambda make: make(9, 1027), "strided"),
    ("three tiles", lambda make: make(5, 5120), "dense"),
    ("long rows", lambda make: make(5, 12000), "dense"),
    ("wide rows", lambda make: make(2, 70001), "dense"),
    ("heads of a fused projection", lambda make: make(5, 7, 64)[:, :3], "dense"),
    ("transposed", lambda make: make(70, 33).t(), "transposed"),
    ("storage offset", lambda make: shifted(make, 3, 128), "dense"),
    ("scattered strides", lambda make: make(3, 4, 5, 16).permute(2, 1, 0, 3), "dense"),
    ("squares beyond float16", lambda make: 200 * make(3, 96), "dense"),
    ("special values", lambda make: _special_values(make, 45), "dense"),
]


def _on_all_inputs(others: Callable[[MakeTensor, torch.Tensor], tuple[Any, ...]]) -> list[Sample]:
    def on(name: str, input: _Input, upstream: str) -> Sample:
        return sample(name, lambda make: (x := input(make), *others(make, x)), upstream=upstream)

    return [on(*entry) for entry in _INPUTS]


SAMPLES = {
    "layer_norm": [
        *_on_all_inputs(lambda make, x: (x.shape[-1:], make(x.shape[-1]), make(x.shape[-1]))),
        sample("no parameters", lambda make: (make(5, 96), [96])),
        sample("only a bias", lambda make: (make(5, 96), [96], None, make(192)[::2], 0.5)),
        sample("two dims", lambda make: (make(3, 6, 20)[..., :16], (6, 16), make(6, 16), make(6, 16))),
        sample("float32 parameters", lambda make: (make(5, 96), [96], make(96).float(), make(96).float())),
        sample("far from zero", lambda make: (make(5, 300) + 100, [300], make(300))),
        sample("wide and far from zero", lambda make: (make(1, 66000) + 100, [66000])),
        sample("frozen input", lambda make: (make(5, 96), [96], make(96), make(96)), frozen=("input",)),
        sample("frozen weight", lambda make: (make(5, 96), [96], make(96), make(96)), frozen=("weight",)),
    ],
    "rms_norm": [
        *_on_all_inputs(lambda make, x: (x.shape[-1:], make(x.shape[-1]), 1e-6)),
        sample("default eps", lambda make: (make(5, 96) / 2000, [96])),
        sample("one column", lambda make: (make(5, 1), [1], make(1), 0.5)),
        sample("two dims", lambda make: (make(3, 6, 16), (6, 16), make(16, 6).t())),
        sample("float32 weight", lambda make: (make(5, 96), [96], make(96).float())),
        sample("float32 result", lambda make: (make(5, 96), [96], make(96), {"dtype": torch.float32})),
        sample("offset", lambda make: (make(5, 96), [96], make(96) / 50, {"weight_offset": 1.0})),
        sample("frozen weight", lambda make: (make(5, 96), [96], make(96)), frozen=("weight",)),
    ],
    "add_rms_norm": [
        *_on_all_inputs(lambda make, x: (make(*x.shape), make(x.shape[-1]), 1e-6)),
        sample("no weight", lambda make: (make(5, 96), make(1, 96).expand(5, 96))),
        sample("float32 residual", lambda make: (make(5, 96), make(5, 96).float(), make(96))),
        sample("offset", lambda make: (make(5, 96), make(5, 96), make(96), {"weight_offset": 1.0})),
        sample("frozen input", lambda make: (make(5, 96), make(5, 96), make(96)), frozen=("input",)),
    ],
}

_SHAPE_ERRORS = [
    error("other shape", lambda make: (make(2, 8), [4])),
    error("too many dims", lambda make: (make(2, 8), [1, 2, 8])),
    error("no dims", lambda make: (make(2, 8), [])),
    error("shape as an int", lambda make: (make(2, 8), 8)),
    error("short weight", lambda make: (make(2, 8), [8], make(7))),
    error("integer input", lambda make: (make(2, 8).long(), [8])),
]
ERROR_SAMPLES = {
    "layer_norm": [*_SHAPE_ERRORS, error("long bias", lambda make: (make(2, 8), [8], None, make(9)))],
    "rms_norm": [
        *_SHAPE_ERRORS,
        error("integer dtype", lambda make: (make(2, 8), [8], {"dtype": torch.int32})),
    ],
    "add_rms_norm": [
        error("broadcast residual", lambda make: (make(2, 8), make(1, 8), make(8))),
        error("short weight", lambda make: (make(2, 8), make(2, 8), make(7))),
        error("no residual", lambda make: (make(2, 8), None, make(8))),
    ],
}
