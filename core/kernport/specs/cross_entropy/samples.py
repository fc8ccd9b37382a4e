"""The inputs on which every backend's cross_entropy is checked."""

import math
from typing import Any

import torch

from kernport.records import MakeTensor
from kernport.specs.sampling import error, labels, sample, shifted


def _call(make: MakeTensor, logits: torch.Tensor, weighted: bool = False, **keywords: Any) -> tuple[Any, ...]:
    rows, classes, *spatial = logits.shape
    target = labels(make, classes, rows, *spatial, ignore_index=keywords.get("ignore_index", -100))
    return logits, target, make(classes).abs() + 0.1 if weighted else None, keywords


def _special_values(make: MakeTensor, width: int) -> tuple[Any, ...]:
    rows = make(7, width)
    rows[0, : width - 2] = -math.inf  # whole tiles without a finite value
    rows[1] = -math.inf
    rows[2, width // 2] = math.inf
    rows[3, -1] = math.nan
    rows[4] += 1000
    rows[5] -= 1000
    target = labels(make, width, 7, ignore_index=None)
    rows[6, (6 * 7919 - 1) % width] = -math.inf  # the target itself
    return rows, target, {"reduction": "none"}


_ALL: dict[str, Any] = {"weighted": True, "label_smoothing": 0.2, "softcap": 5.0, "z_loss": 0.01}

SAMPLES = (
    sample("one row", lambda make: (make(50), labels(make, 50))),
    sample("no rows", lambda make: _call(make, make(0, 8), reduction="sum")),
    sample("one class", lambda make: _call(make, make(5, 1))),
    sample("few classes", lambda make: _call(make, make(531, 10))),
    sample("aligned rows", lambda make: _call(make, make(5, 9000), reduction="sum")),
    sample("odd rows", lambda make: _call(make, make(5, 10007), reduction="none"), upstream="broadcast"),
    sample("equal logits", lambda make: _call(make, 0 * make(1, 65537))),
    sample("sum beyond float16", lambda make: _call(make, make(64, 600), label_smoothing=0.2)),
    sample("class weights", lambda make: _call(make, make(9, 40), weighted=True, ignore_index=3)),
    sample("smoothing far from zero", lambda make: _call(make, make(5, 1027) + 500, label_smoothing=0.3)),
    sample("float32 loss", lambda make: _call(make, make(9, 40), weighted=True, dtype=torch.float32)),
    sample("gentle softcap", lambda make: _call(make, make(9, 40), softcap=30.0)),
    sample(
        "z-loss", lambda make: _call(make, make(9, 40), z_loss=0.05, reduction="none"), upstream="strided"
    ),
    sample("everything", lambda make: _call(make, make(4, 9001), **_ALL)),
    sample("pixels", lambda make: _call(make, make(2, 21, 9, 11), reduction="none", **_ALL)),
    sample("many pixels", lambda make: _call(make, make(2, 11, 36, 44), weighted=True)),
    sample("classes before tokens", lambda make: _call(make, make(2, 600, 24), reduction="none", **_ALL)),
    sample("transposed", lambda make: _call(make, make(2, 4, 600)[:, :-1].transpose(1, 2))),
    sample("scattered strides", lambda make: _call(make, make(3, 4, 5, 6).permute(2, 1, 3, 0))),
    sample("storage offset", lambda make: _call(make, shifted(make, 3, 1280))),
    sample("strided target", lambda make: (make(6, 40), labels(make, 40, 12)[::2], make(40).float().abs())),
    sample("no label counts", lambda make: (make(3, 40), labels(make, 1, 3, ignore_index=None) - 100)),
    sample("special values", lambda make: _special_values(make, 45)),
    sample("wide special values", lambda make: _special_values(make, 9001)),
)

ERROR_SAMPLES = (
    error("other batch", lambda make: (make(4, 8), labels(make, 8, 3))),
    error("other pixels", lambda make: (make(4, 8, 5), labels(make, 8, 4, 6))),
    error("int32 target", lambda make: (make(4, 8), labels(make, 8, 4).int())),
    error("short weight", lambda make: (make(4, 8), labels(make, 8, 4), make(7))),
    error("unknown reduction", lambda make: _call(make, make(4, 8), reduction="max")),
    error("too much smoothing", lambda make: _call(make, make(4, 8), label_smoothing=1.5)),
    error("integer dtype", lambda make: _call(make, make(4, 8), dtype=torch.int64)),
    error("softcap of zero", lambda make: _call(make, make(4, 8), softcap=0.0)),
)
