"""The training ops give PyTorch's results and gradients for any shape, layout, dtype, value and option.

Where a result is all cancellation, PyTorch's is rounding noise that differs between its devices, and its
error is no yardstick. The class losses and linear_jsd are then held to the bounds of cancellation.py. The
other strategies leave out those few cases, and say so.
"""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cancellation
import kernport
from layouts import DEVICE, SPECIAL_VALUES, assert_as_pytorch, chips, dtypes, floats, laid_out, upstreams

# On both sides of where a vector, a peeled row or another kernel begins.
WIDTHS = (13, 24, 1, 2, 3, 8, 64, 77, 257, 513, 520, 1027, 4099, 8200)
# The simulator's time grows with both.
MOST_ELEMENTS = 10_000
MOST_ROWS = 70

FINITE_OR_NAN = (0.0, -0.0, math.nan)

reductions = st.sampled_from(["mean", "sum", "none"])


@st.composite
def shapes(draw):
    """Up to four dims, of which the last is one of the `WIDTHS`. A few are empty."""
    shape = [draw(st.sampled_from(WIDTHS))]
    for size in draw(st.lists(st.sampled_from([2, 3, 1, 5, 8, 17]), max_size=3)):
        fits = size * math.prod(shape) <= MOST_ELEMENTS and size * math.prod(shape[:-1]) <= MOST_ROWS
        shape.insert(0, size if fits else 1)
    if draw(st.integers(0, 19)) == 7:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return shape


def or_float32(dtype):
    return st.sampled_from([dtype, torch.float32])


def optional(strategy):
    return st.none() | strategy


def labels(shape, classes, ignore_index, dtype=torch.int64, *, ignores=True):
    """About a fifth are ignored."""

    def make(stored, generator):
        values = torch.randint(max(classes, 1), stored, generator=generator)
        is_ignored = torch.rand(stored, generator=generator) < (0.2 * ignores if classes else 1)
        return values.masked_fill(is_ignored, ignore_index).to(DEVICE, dtype)

    return laid_out(shape, make)


def class_weights(classes, dtype):
    def make(stored, generator):
        return (torch.randint(4, stored, generator=generator) / 2).to(DEVICE, dtype)

    return laid_out([classes], make)


def are_finite(*tensors):
    return all(tensor is None or tensor.isfinite().all() for tensor in tensors)


def frozen_among(*names):
    """Any of them, but not all."""
    return st.sets(st.sampled_from(names), max_size=len(names) - 1)


def upstream_for(shape, *, row_dims=()):
    """It is never the same all along a normalized row: the gradient would cancel."""
    if not shape:
        return st.just("dense")
    return upstreams.filter(lambda layout: layout != "broadcast" or 0 not in row_dims)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("specials", [SPECIAL_VALUES, (-1e4, 100.0, -math.inf)], ids=["special", "far apart"])
@settings(max_examples=14)
@given(chip=chips, shape=shapes(), dtype=dtypes, result_dtype=optional(dtypes), data=st.data())
def test_softmaxes(op, specials, chip, shape, dtype, result_dtype, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape.insert(dim % len(shape), shape.pop())
    x = data.draw(floats(shape, dtype, specials))
    upstream = data.draw(upstream_for(shape, row_dims=[dim % len(shape)]))
    assert_as_pytorch(chip, op, x, dim, result_dtype, upstream=upstream)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "add_rms_norm"])
@settings(max_examples=20)
@given(chip=chips, shape=shapes(), dtype=dtypes, data=st.data())
def test_norms(op, chip, shape, dtype, data):
    draw = data.draw
    row_dims = range(len(shape))[-draw(st.integers(1, 2)) :]
    normalized, x = shape[row_dims[0] :], draw(floats(shape, dtype))
    # With an infinite weight, layer_norm's gradient is NaN or infinite by the order of PyTorch's steps.
    specials = FINITE_OR_NAN if op == "layer_norm" else SPECIAL_VALUES
    parameters = optional(floats(normalized, draw(or_float32(dtype)), specials))
    # A small eps would magnify what cancels in a row of very few distinct values.
    distinct = math.prod(shape[dim] for dim in row_dims if x.stride(dim))
    named = {
        "weight": draw(parameters),
        "eps": draw(st.sampled_from([1e-5, 0.0, 0.5])) if distinct > 3 else 0.5,
    }
    if op == "layer_norm":
        named |= {"normalized_shape": normalized, "bias": draw(parameters)}
    elif op == "rms_norm":
        named |= {"normalized_shape": normalized, "dtype": draw(optional(dtypes))}
    else:
        named["residual"] = draw(floats(shape, draw(or_float32(dtype))))
    if op != "layer_norm":
        named["weight_offset"] = draw(st.sampled_from([0.0, 1.0]))
    frozen = draw(frozen_among("input", *(name for name, value in named.items() if torch.is_tensor(value))))
    assert_as_pytorch(
        chip, op, x, named, upstream=draw(upstream_for(shape, row_dims=row_dims)), frozen=frozen
    )


@st.composite
def class_loss_arguments(draw, rows, classes, dtype, *, ignores):
    """The target and the options. Unlike PyTorch's, an ignored row has no gradient even if it holds NaN."""
    ignore_index = draw(st.sampled_from([-100, classes, 0] if ignores else [-100, classes]))
    return draw(labels(rows, classes, ignore_index, ignores=ignores)), {
        "weight": draw(optional(class_weights(classes, draw(or_float32(dtype))))),
        "reduction": draw(reductions),
        "ignore_index": ignore_index,
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 0.5])),
        "softcap": draw(st.sampled_from([None, None, 2.0, 30.0])),
        "z_loss": draw(st.sampled_from([0.0, 0.0, 0.01])),
        "dtype": draw(st.sampled_from([None, None, torch.float32])),
    }


def batched_if_ignored(chip, op, tensors, options):
    """The mean of a lone ignored row is NaN, as in a batch. PyTorch's GPU says so only for the batch."""
    input, *head, target = tensors
    if target.dim() or options["reduction"] != "mean" or target != options["ignore_index"]:
        return tensors
    with kernport.simulate(chip), kernport.strict():
        assert getattr(kernport.ops, op)(*tensors, **options).isnan()
    return input[None], *head, target[None]


@settings(max_examples=35)
@given(chips, shapes(), dtypes, st.data())
def test_cross_entropy(chip, shape, dtype, data):
    *rows, classes = shape
    assume(classes or len(rows) < 2)  # PyTorch cannot reshape such logits
    logits = data.draw(floats([*rows[:1], classes, *rows[1:]], dtype, (*SPECIAL_VALUES, -math.inf, -1e4)))
    ignores = are_finite(logits.logsumexp(min(1, len(rows))))
    target, options = data.draw(class_loss_arguments(rows, classes, dtype, ignores=ignores))
    upstream = data.draw(upstream_for(rows if options["reduction"] == "none" else ()))
    tensors = batched_if_ignored(chip, "cross_entropy", (logits, target), options)
    assert_as_pytorch(
        chip, "cross_entropy", *tensors, options, upstream=upstream, bounds=cancellation.cross_entropy
    )


@st.composite
def log_probabilities(draw, shape, dtype, specials, *, lower=0.0, exp=False):
    """Of about the size that a distribution's have, or so much `lower`. A few are `specials`."""
    places = draw(st.lists(st.tuples(st.integers(0, MOST_ELEMENTS), st.sampled_from(specials)), max_size=2))

    def make(stored, generator):
        logs = torch.randn(stored, generator=generator) - math.log(max(1, shape[-1])) - 0.5 - lower
        values = logs.exp() if exp else logs
        for place, value in places if values.numel() else ():
            values.view(-1)[place % values.numel()] = value
        return values.to(DEVICE, dtype)

    return draw(laid_out(shape, make))


@settings(max_examples=30)
@given(chips, shapes(), dtypes, st.booleans(), frozen_among("input", "target"), st.data())
def test_kl_div(chip, shape, dtype, log_target, frozen, data):
    options = {"reduction": data.draw(reductions | st.just("batchmean")), "log_target": log_target}
    # Lower than the target, so that the terms have one sign and their sum does not cancel.
    x = data.draw(log_probabilities(shape, dtype, SPECIAL_VALUES, lower=4.0))
    target_dtype = data.draw(or_float32(dtype))
    target = data.draw(log_probabilities(shape, target_dtype, SPECIAL_VALUES, exp=not log_target))
    upstream = data.draw(upstream_for(shape if options["reduction"] == "none" else ()))
    assert_as_pytorch(chip, "kl_div", x, target, options, upstream=upstream, frozen=frozen)


@st.composite
def jsd_options(draw, rows, *, ignores=True):
    ignore_index = draw(st.sampled_from([-100, 0])) if ignores else -100
    dtype = draw(st.sampled_from([torch.int64, torch.int32]))
    return {
        "beta": draw(st.sampled_from([0.5, 0.0, 1.0, 0.1])),
        "labels": draw(optional(labels(rows, 9, ignore_index, dtype, ignores=ignores))),
        "ignore_index": ignore_index,
    }


@settings(max_examples=20)
@given(chips, shapes(), dtypes, frozen_among("input", "target"), st.data())
def test_jsd(chip, shape, dtype, frozen, data):
    specials = 0.0, -math.inf, -120.0, math.nan
    # Lower than the teacher, so that the two are never so alike that the loss cancels.
    student = data.draw(log_probabilities(shape, dtype, specials, lower=2.0))
    teacher = data.draw(log_probabilities(shape, data.draw(or_float32(dtype)), specials))
    assert_as_pytorch(chip, "jsd", student, teacher, data.draw(jsd_options(shape[:-1])), frozen=frozen)


# Over 512 tokens, gradients are computed early: with a tail up to four times the hidden size.
token_shapes = st.sampled_from([[5], [2, 7], [], [1], [0], [515], [2, 260]])
class_counts = st.sampled_from([21, 8, 3])


@st.composite
def heads(draw, tokens, classes, dtype, hidden_sizes=(16, 136, 131, 5), spread=1):
    """An input, and a weight that gives the logits a deviation of `spread`."""
    hidden = draw(st.sampled_from(hidden_sizes))

    def make(stored, generator):
        return (spread * torch.randn(stored, generator=generator) / hidden**0.5).to(DEVICE, dtype)

    return draw(floats([*tokens, hidden], dtype)), draw(laid_out([classes, hidden], make))


@settings(max_examples=15)
@given(chips, token_shapes, class_counts, dtypes, st.booleans(), st.data())
def test_linear_cross_entropy(chip, tokens, classes, dtype, low_memory, data):
    head, bias = data.draw(heads(tokens, classes, dtype)), data.draw(optional(floats([classes], dtype)))
    target, options = data.draw(class_loss_arguments(tokens, classes, dtype, ignores=are_finite(*head, bias)))
    options |= {"linear_bias": bias, "low_memory": low_memory}
    upstream = data.draw(upstream_for(tokens if options["reduction"] == "none" else ()))
    frozen = data.draw(frozen_among("input", "linear_weight", *["linear_bias"] * (bias is not None)))
    checks = {"upstream": upstream, "frozen": frozen, "bounds": cancellation.linear_cross_entropy}
    tensors = batched_if_ignored(chip, "linear_cross_entropy", (*head, target), options)
    assert_as_pytorch(chip, "linear_cross_entropy", *tensors, options, **checks)


@settings(max_examples=15)
@given(chips, token_shapes, class_counts, dtypes, st.booleans(), st.data())
def test_linear_jsd(chip, tokens, classes, dtype, low_memory, data):
    student = data.draw(heads(tokens, classes, dtype))
    spread = data.draw(st.sampled_from([1, 4]))
    teacher = data.draw(heads(tokens, classes, dtype, hidden_sizes=(24, 7), spread=spread))
    options = data.draw(jsd_options(tokens, ignores=are_finite(*student, *teacher)))
    options |= {"temperature": data.draw(st.sampled_from([1.0, 0.5, 2.0])), "low_memory": low_memory}
    frozen = data.draw(frozen_among("student_input", "student_weight"))
    frozen |= data.draw(st.sampled_from([{"teacher_input", "teacher_weight"}, {"teacher_input"}, set()]))
    assert_as_pytorch(
        chip, "linear_jsd", *student, *teacher, options, frozen=frozen, bounds=cancellation.linear_jsd
    )


@settings(max_examples=30)
@given(chips, shapes(), dtypes, upstreams, frozen_among("gate", "up"), st.data())
def test_gated_activations(chip, shape, dtype, upstream, frozen, data):
    op, *approximate = data.draw(st.sampled_from([("swiglu",), ("geglu", "tanh"), ("geglu", "none")]))
    # PyTorch's exact gelu of inf is NaN on some CPUs, and inf elsewhere.
    highest = () if approximate == ["none"] else (math.inf,)
    gate = data.draw(floats(shape, dtype, (*FINITE_OR_NAN, -math.inf, *highest, -100.0, 100.0)))
    # An activation that underflows only once it is rounded would turn an infinite factor into NaN.
    specials = FINITE_OR_NAN if (gate < -4).any() else SPECIAL_VALUES
    up = data.draw(floats(shape, data.draw(or_float32(dtype)), specials))
    assert_as_pytorch(chip, op, gate, up, *approximate, upstream=upstream, frozen=frozen)


@settings(max_examples=25)
@given(chips, dtypes, upstreams, frozen_among("q", "k"), st.data())
def test_rope(chip, dtype, upstream, frozen, data):
    batch = data.draw(st.sampled_from([2, 1]))
    q_heads, k_heads = (data.draw(st.sampled_from([2, 1, 3, 4, 9, 0])) for _ in range(2))
    tokens, size = data.draw(st.sampled_from([3, 1, 8, 5, 0])), data.draw(st.sampled_from([8, 2, 6, 64, 80]))
    q, k = (
        data.draw(floats([batch, n, tokens, size], data.draw(or_float32(dtype)))) for n in (q_heads, k_heads)
    )
    tables = floats(
        [*data.draw(st.sampled_from([[], [1], [batch]])), tokens, size], data.draw(or_float32(dtype))
    )
    assert_as_pytorch(
        chip, "rope", q, k, data.draw(tables), data.draw(tables), upstream=upstream, frozen=frozen
    )


@settings(max_examples=12)
@given(chips, dtypes, upstreams, frozen_among("input", "gate_up_weight", "down_weight"), st.data())
def test_moe_experts(chip, dtype, upstream, frozen, data):
    """Whether infinite terms sum to an infinity or to NaN depends on their order, so it has none."""

    def weights(*shape):
        def make(stored, generator):
            return (torch.randn(stored, generator=generator) / shape[-1] ** 0.5).to(DEVICE, dtype)

        return data.draw(laid_out(shape, make))

    tokens, hidden, width, experts, top_k = (
        data.draw(st.sampled_from(sizes))
        for sizes in ([33, 70], [24, 13, 72], [16, 9, 136], [3, 1, 6], [2, 1, 3])
    )
    x = data.draw(floats([tokens, hidden], dtype, FINITE_OR_NAN))
    gate_up, down = weights(experts, 2 * width, hidden), weights(experts, hidden, width)
    index = data.draw(labels([tokens, top_k], experts, experts))
    weight = data.draw(floats([tokens, top_k], data.draw(or_float32(dtype)), FINITE_OR_NAN))
    options = {
        "interleaved": data.draw(st.booleans()),
        "activation": data.draw(st.sampled_from(["silu", "gelu"])),
    }
    assert_as_pytorch(
        chip, "moe_experts", x, gate_up, down, index, weight, options, upstream=upstream, frozen=frozen
    )
