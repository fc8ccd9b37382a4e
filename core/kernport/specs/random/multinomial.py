"""multinomial.

With replacement, or for one sample, it inverts the cumulative distribution in two levels: a draw picks a
group of adjacent classes, and then a class in it. Each level sums its weights as integers, in units of its
largest exponent. So no order of summation changes a result, and a weight of 0 is never picked.

Without replacement it is an exponential race (Efraimidis and Spirakis, 2006): the forward gives each class
the key `weight / exponential`, and `topk` takes the largest.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from kernport.records import (
    Benchmark,
    Lowering,
    OpSpec,
    Options,
    Problem,
    Stage,
    TensorInfo,
    Tensors,
    kernel_family,
)
from kernport.specs.catalog import define
from kernport.specs.common import as_matrix
from kernport.specs.random import philox, samples
from kernport.specs.random.layouts import drawing_problem
from kernport.specs.random.seeds import draw_seed, why_not_drawn
from kernport.specs.sorting.spec import topk
from kernport.specs.validity import VALID, is_invalid
from kernport.specs.walks import IRREGULAR, Staged, as_integer
from kernport.tuning.sizes import clamp_to_power_of_two, next_power_of_two

_MAX_CLASSES = 2**24
_GUARD_BITS = 14
"""A weight has 24 bits and so has the count of classes, which leaves these of 62."""
_INVALID = (
    "invalid multinomial distribution (sum of probabilities <= 0), "
    "or the probability tensor contains either `inf`, `nan` or element < 0"
)


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draws classes from each row of weights, as `torch.multinomial`."""
    return torch.multinomial(input, num_samples, replacement, generator=generator)


def _arguments(input: Any, num_samples: Any, replacement: Any = False, *, generator: Any = None) -> Staged:
    count = as_integer(num_samples)
    if not isinstance(input, Tensor) or count is None or not isinstance(replacement, bool):
        return IRREGULAR
    if input.dim() not in (1, 2):
        raise RuntimeError("prob_dist must be 1 or 2 dim")
    if not input.is_floating_point():
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {input.dtype}")
    if count <= 0:
        raise RuntimeError("cannot sample n_sample <= 0 samples")
    if count > input.shape[-1] and not replacement:
        raise RuntimeError("cannot sample n_sample > prob_dist.size(-1) samples without replacement")
    if input.shape[-1] > _MAX_CLASSES:
        raise RuntimeError("number of categories cannot exceed 2^24")
    if reason := why_not_drawn("multinomial", input):
        return reason
    return (input.detach(), draw_seed(input.device, generator)), (count, count > 1 and not replacement)


def _group_size(classes: int, num_samples: int) -> int:
    """Each sample scans one group, and each row all its groups. It decides the draws, so it is no config."""
    return min(clamp_to_power_of_two(classes // num_samples, 8, 128), next_power_of_two(classes))


def _split(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The integer mantissas and the exponents of the weights in fp32."""
    bits = weights.float().view(torch.int32).long() & (2**31 - 1)
    exponents = (bits >> 23).clamp(min=1)
    return bits - ((exponents - 1) << 23), exponents


def _aligned(mantissas: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """The running sums along the last dim, in units of its largest exponent; and that exponent."""
    largest = exponents.amax(-1, keepdim=True)
    return (mantissas >> (largest - exponents).clamp(max=63)).cumsum(-1), largest


def _picked(sums: Tensor, words: Tensor) -> Tensor:
    """Where a fraction of two words falls in each row of running sums."""
    total, target = sums[..., -1:], sums.new_zeros(())
    for word in words.unbind(-1):
        target = philox.scaled_down(target, word, total >> 32, total & philox.WORD)
    return torch.searchsorted(sums, target, right=True).clamp(max=sums.shape[-1] - 1)


def _inverted(rows: Tensor, seed: Tensor, num_samples: int) -> Tensor:
    size = _group_size(rows.shape[1], num_samples)
    in_groups, exponents = _aligned(*_split(F.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))))
    of_groups, _ = _aligned(in_groups[..., -1] << _GUARD_BITS, exponents[..., 0])
    words = philox.random_words(seed, 4 * len(rows) * num_samples).view(-1, num_samples, 4)
    groups = _picked(of_groups, words[..., :2])
    chosen = in_groups.gather(1, groups[..., None].expand(-1, -1, size))
    return groups * size + _picked(chosen, words[..., None, 2:])[..., 0]


def _race_keys(rows: Tensor, seed: Tensor) -> Tensor:
    """A float's bits with one more for the exponent, so that no quotient overflows or rounds to 0."""
    mantissas, exponents = _split(rows)
    times = philox.exponentials(philox.random_words(seed, rows.numel())).view(rows.shape)
    keys = ((mantissas / times).float().view(torch.int32) >> 1) + (exponents << 22)
    return keys.where(mantissas > 0, 0).int()


def _forward(input: Tensor, seed: Tensor, num_samples: int, races: bool) -> tuple[Tensor, Tensor]:
    shape, rows = (*input.shape[:-1], input.shape[-1] if races else num_samples), torch.atleast_2d(input)
    valid = (rows.isfinite() & (rows >= 0)).all() & (rows > 0).any(1).all()
    if input.is_meta:
        return input.new_empty(shape, dtype=torch.int32 if races else torch.int64), valid.int()
    torch._assert_async(valid, _INVALID)
    rows = rows.contiguous()
    return (_race_keys(rows, seed) if races else _inverted(rows, seed, num_samples)).view(shape), valid.int()


def _describe(input: Tensor, seed: Tensor, num_samples: int, races: bool) -> Problem | str:
    size = _group_size(input.shape[-1], 1 if races else num_samples)
    scalars = {"num_samples": num_samples, "races": races, "GROUP": size, "GUARD_BITS": _GUARD_BITS}
    keys = TensorInfo.dense(input.shape, torch.int32)
    y = keys if races else TensorInfo.dense([*input.shape[:-1], num_samples], torch.int64)
    problem = drawing_problem({"x": input, "seed": seed}, {"y": keys}, range(input.dim()), scalars)
    if isinstance(problem, str):
        return problem
    tensors = {**problem.tensors, "y": y, "valid": VALID}
    return replace(problem, tensors=tensors, outputs=(y, VALID), verify=_verify)


def _verify(inputs: Tensors, outputs: Tensors) -> None:
    if is_invalid(outputs[1], _INVALID):
        raise RuntimeError(_INVALID)


def _present(result: Tensor, options: Options) -> Any:
    num_samples, races = options
    return topk(result, num_samples).indices if races else result


def _lowered(*args: Any, **kwargs: Any) -> Tensor:
    return multinomial(*args, **kwargs)


def _example(tensor: Tensor, dim: int, num_samples: int = 1, replacement: bool = False) -> tuple[Any, ...]:
    return as_matrix(tensor.detach().abs()), min(num_samples, tensor.shape[-1]), replacement


multinomial = define(
    OpSpec(
        name="multinomial",
        reference=_multinomial,
        arguments=_arguments,
        forward=Stage(
            schema="(Tensor input, Tensor seed, SymInt num_samples, bool races) -> (Tensor, Tensor)",
            reference=_forward,
            describe=_describe,
        ),
        results=1,
        present=_present,
        is_random=True,
        kernels=kernel_family(
            "multinomial",
            stages="forward",
            inverse_cdf="kernport.kernels.random.multinomial:InverseCdf",
            race="kernport.kernels.random.multinomial:Race",
        ),
        lowerings=[Lowering(name="multinomial", call=_lowered)],
        samples=samples.MULTINOMIAL,
        error_samples=samples.MULTINOMIAL_ERRORS,
        benchmarks=[
            Benchmark(shape=(256, 128256), dtype=torch.float32),
            Benchmark(shape=(256, 128256), dtype=torch.float32, variant={"num_samples": 16}),
        ],
        traffic=lambda input, *_: (input.nbytes, 0),
        example=_example,
    )
)
