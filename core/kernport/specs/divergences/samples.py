"""The inputs on which every backend's kl_div and jsd are checked."""

import math
from typing import Any

import torch

from kernport.records import MakeTensor
from kernport.specs.common import another_like
from kernport.specs.sampling import error, labels, sample


def distributions(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For examples: a student's log-probabilities, and a frozen teacher's."""
    student, teacher = (values.log_softmax(-1) for values in (logits.detach(), another_like(logits.detach())))
    return student.requires_grad_(logits.requires_grad), teacher


def _logs(make: MakeTensor, *shape: int) -> torch.Tensor:
    return make(*shape).log_softmax(-1)


def _kl(make: MakeTensor, *shape: int, **keywords: Any) -> tuple[Any, ...]:
    """Targets stay away from zero, where the quotient in PyTorch's gradient is inaccurate in fp16."""
    target = make(*shape).abs() / 8 + 0.01
    return -make(*shape).abs() - 3, target.log() if keywords.get("log_target") else target, keywords


def _kl_special_values(make: MakeTensor) -> tuple[Any, ...]:
    input = make().new_tensor([-1, -1, -math.inf, -math.inf, math.nan, -2])
    return input, make().new_tensor([0, -1, 0, 0.5, 0.5, 1]), {"reduction": "none"}


def _masked(make: MakeTensor, beta: float) -> tuple[Any, ...]:
    """Classes that neither model can emit, and some that only one can, where that is finite."""
    student, teacher = make(2, 3, 40)
    student[:, 0 : 4 if beta else 2] = -math.inf
    teacher[:, [0, 1] if beta == 1 else [0, 1, 5]] = -math.inf
    return student.log_softmax(-1), teacher.log_softmax(-1), beta


KL_SAMPLES = (
    sample("0-d", lambda make: _kl(make, reduction="batchmean")),
    sample("no rows", lambda make: _kl(make, 0, 8, reduction="sum")),
    sample("mean", lambda make: _kl(make, 3, 2000)),
    sample("batchmean", lambda make: _kl(make, 5, 3, 1027, reduction="batchmean"), frozen=("target",)),
    sample("log target", lambda make: _kl(make, 5, 64, reduction="sum", log_target=True)),
    sample("frozen input", lambda make: _kl(make, 5, 64, reduction="sum"), frozen=("input",)),
    sample("unreduced", lambda make: _kl(make, 5, 200, reduction="none"), upstream="broadcast"),
    sample("slices", lambda make: tuple(t[:, :-1] for t in _kl(make, 3, 4, 50)[:2])),
    sample("transposed", lambda make: (_kl(make, 33, 70)[0].t(), _kl(make, 70, 33)[1])),
    sample("broadcast target", lambda make: (_kl(make, 4, 64)[0], _kl(make, 64)[1].float())),
    sample("special values", _kl_special_values, frozen=("target",)),
)
KL_ERROR_SAMPLES = (
    error("other shapes", lambda make: (make(2, 8), make(2, 7))),
    error("unknown reduction", lambda make: _kl(make, 8, reduction="max")),
    error("integer target", lambda make: (make(8), make(8).long())),
)

JSD_SAMPLES = (
    sample("one row", lambda make: (_logs(make, 50), _logs(make, 50))),
    sample("no rows", lambda make: (make(0, 8), make(0, 8))),
    sample("aligned rows", lambda make: (_logs(make, 2, 5000), _logs(make, 2, 5000)), frozen=("target",)),
    sample("odd rows", lambda make: (_logs(make, 4, 1027), _logs(make, 4, 1027), 0.1, labels(make, 9, 4))),
    sample("forward KL", lambda make: (*_logs(make, 2, 3, 5, 40), 0.0, labels(make, 9, 3, 5))),
    sample("reverse KL", lambda make: (*_logs(make, 2, 9, 40), 1.0, labels(make, 3, 9).int(), 2)),
    sample("slices", lambda make: (_logs(make, 3, 4, 48)[:, :-1], _logs(make, 3, 3, 48).float(), 0.9)),
    sample(
        "transposed", lambda make: (make(40, 7).log_softmax(0).t(), _logs(make, 7, 40)), frozen=("input",)
    ),
    sample(
        "no label counts", lambda make: (*_logs(make, 2, 3, 40), 0.5, labels(make, 1, 3, ignore_index=0), 0)
    ),
    sample("masked classes", lambda make: _masked(make, 0.3)),
    sample("masked classes, forward KL", lambda make: _masked(make, 0.0)),
    sample("masked classes, reverse KL", lambda make: _masked(make, 1.0)),
)
JSD_ERROR_SAMPLES = (
    error("other shapes", lambda make: (make(2, 8), make(1, 8))),
    error("0-d", lambda make: (make(), make())),
    error("beta above one", lambda make: (make(2, 8), make(2, 8), 1.5)),
    error("too many labels", lambda make: (make(2, 8), make(2, 8), 0.5, labels(make, 8, 3))),
    error("float labels", lambda make: (make(2, 8), make(2, 8), 0.5, make(2))),
)
