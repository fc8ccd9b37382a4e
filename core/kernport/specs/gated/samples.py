"""The inputs on which every backend's gated activations are checked."""

import math

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, sample, shifted


def _extremes(make: MakeTensor) -> torch.Tensor:
    return make().new_tensor([0, 1e-4, -1e-4, 20, -20, 100, -100, 3000, -3000, math.nan])


_SAMPLES = [
    sample("0-d", lambda make: (make(), make())),
    sample("no rows", lambda make: (make(0, 8), make(0, 8))),
    sample("aligned", lambda make: (make(2, 3, 1024), make(2, 3, 1024))),
    sample("odd count", lambda make: (make(5, 1027), make(5, 1027))),
    sample("halves of a projection", lambda make: make(3, 5, 400).chunk(2, -1), upstream="broadcast"),
    sample("transposed", lambda make: (make(70, 33).t(), make(33, 70)), upstream="strided"),
    sample("storage offset", lambda make: (make(3, 640), shifted(make, 3, 640))),
    sample("float32 up", lambda make: (make(3, 64), make(3, 64).float())),
    sample("extremes", lambda make: (_extremes(make), make(10) / 4)),
    sample("frozen gate", lambda make: (make(3, 64), make(3, 64)), frozen=("gate",)),
    sample("frozen up", lambda make: (make(3, 64), make(3, 64)), frozen=("up",)),
]
SAMPLES = {
    "swiglu": _SAMPLES,
    "geglu": [*_SAMPLES, sample("exact", lambda make: (make(3, 200), make(3, 200), "none"))],
}

_ERROR_SAMPLES = [
    error("other shapes", lambda make: (make(2, 8), make(2, 7))),
    error("broadcast", lambda make: (make(2, 8), make(1, 8))),
    error("integer gate", lambda make: (make(2, 8).long(), make(2, 8))),
]
ERROR_SAMPLES = {
    "swiglu": _ERROR_SAMPLES,
    "geglu": [*_ERROR_SAMPLES, error("unknown approximation", lambda make: (make(8), make(8), "erf"))],
}

_GATED = {"gated": True}
PROJECTED_SAMPLES = [
    sample("0-d", lambda make: (make(),)),
    sample("no rows", lambda make: (make(0, 8), "silu", _GATED)),
    sample("aligned", lambda make: (make(2, 3, 1024), "gelu_tanh")),
    sample("odd count", lambda make: (make(5, 1027), "quick_gelu"), upstream="broadcast"),
    sample("gated", lambda make: (make(3, 5, 400), "silu", _GATED)),
    sample("gated, odd width", lambda make: (make(2, 4102), "squared_relu", _GATED), upstream="strided"),
    sample("gated, transposed", lambda make: (make(70, 33).t(), "gelu", _GATED)),
    sample("storage offset", lambda make: (shifted(make, 3, 640), "squared_relu")),
    sample("extremes", lambda make: (_extremes(make), "quick_gelu")),
    sample("infinities", lambda make: (make().new_tensor([-math.inf, math.inf, -3, 0, 3]), "squared_relu")),
]
PROJECTED_ERROR_SAMPLES = [
    error("unknown activation", lambda make: (make(8), "tanh")),
    error("odd gated width", lambda make: (make(2, 7), "silu", _GATED)),
    error("integers", lambda make: (make(8).long(),)),
]
