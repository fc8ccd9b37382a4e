"""Philox, the distributions and the seeds. The kit compares each kernel with its forward's reference."""

import itertools
import math
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernport
from distributions import (
    N,
    assert_follows,
    assert_frequencies,
    assert_independent,
    exponential_cdf,
    normal_cdf,
)
from kernport import ops
from kernport.kernels.random import philox as kernels
from kernport.simulator.interpreter import interpret
from kernport.specs.random import distributions, philox
from kernport.specs.random.seeds import _draw_from_state
from kernport.testing import compare_with_pytorch
from layouts import HAS_GPU

DRAWS = {
    "uniform": ops.uniform,
    "normal": ops.normal,
    "exponential": ops.exponential,
    "bernoulli": partial(ops.bernoulli, p=0.5),
    "random": partial(ops.random, high=100),
    "dropout": ops.dropout,
    "multinomial": partial(ops.multinomial, num_samples=40, replacement=True),
}
# Random123's kat_vectors for philox4x32 with 10 rounds: the counter, the key and the result.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def words(text):
    return torch.tensor([int(word, 16) for word in text.split()])


@triton.jit
def one_counter(seed_ptr, counter_ptr, out_ptr):
    tl.store(out_ptr + tl.arange(0, 4)[None, :], kernels.random_words(seed_ptr, tl.load(counter_ptr), 0, 4))


@triton.jit
def transformed(words_ptr, out_ptr):
    at = tl.arange(0, 4096)
    given = tl.load(words_ptr + at).to(tl.uint32)
    first, second = kernels.normal_pairs(given, given)
    tl.store(out_ptr + at, kernels.exponentials(given))
    tl.store(out_ptr + 4096 + at, tl.sqrt(first * first + second * second))


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(counter, key, expected):
    """The last two have counters past 32 bits, as elements past 2^34 do."""
    seed, counter = (
        words(f"{key} {counter}").int().view(torch.int64)[[0, 2]],
        words(counter).int().view(torch.int64),
    )
    assert torch.equal(philox.philox(seed[0], counter[0], seed[1]), words(expected))
    interpret(one_counter, (1, 1, 1), [seed, counter, out := torch.empty(4, dtype=torch.int64)])
    assert torch.equal(out, words(expected))


def test_extreme_words_give_finite_and_accurate_tails():
    low = torch.logspace(0, 31, 2048, base=2, dtype=torch.float64).long() - 1
    given = torch.cat([low, philox.WORD - low])
    interpret(transformed, (1, 1, 1), [given, out := torch.empty(2, 4096)])
    exact = philox.exponentials(given)
    assert_close(out.double(), torch.stack([exact, (2 * exact).sqrt()]), rtol=3e-7, atol=0)
    assert out[0].min() > 0
    assert out[1].max() > 6.7


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (partial(ops.uniform, low=-1, high=3), lambda x: (x + 1) / 4),
        (partial(ops.normal, mean=2, std=3), lambda x: normal_cdf((x - 2) / 3)),
        (partial(ops.exponential, lambd=4), lambda x: exponential_cdf(4 * x)),
    ],
    ids=["uniform", "normal", "exponential"],
)
def test_fill_follows_its_distribution_and_is_independent_of_its_neighbours_and_the_next_call(
    device, draw, cdf
):
    first, second = (cdf(draw(torch.empty(N, device=device)).cpu().double()) for _ in range(2))
    assert_follows(torch.cat([first, second]))
    assert_independent(first, second)
    for lag in 1, 2, 3, 4, 1024:
        assert_independent(first[lag:], first[:-lag])


def test_normal_has_its_moments_and_its_share_of_outliers():
    z = distributions.normal_values(torch.empty(2**21), torch.tensor([1, 2]), 0.0, 1.0).double()
    for power, moment, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs((z**power).mean() - moment) < 4 * math.sqrt(variance / len(z))
    edges = torch.tensor([-math.inf, -4, -3, -2, 0, 2, 3, 4, math.inf], dtype=torch.float64)
    assert_frequencies(torch.bucketize(z, edges) - 1, normal_cdf(edges).diff())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 1.03125), (-0.1003, -0.0985), (-1, 0)])
def test_uniform_keeps_its_bounds_after_rounding(device, dtype, low, high):
    values = ops.uniform(torch.empty(4096, dtype=dtype, device=device), low, high).double()
    assert low <= values.min() < values.max() < high


def test_exponential_never_rounds_to_zero(device):
    assert ops.exponential(torch.empty(1024, dtype=torch.float16, device=device), 1e7).min() > 0


@pytest.mark.parametrize("size", [3, 3 * 2**29, 3 * 2**30, 3 * 2**40, 3 * 2**62 - 3, 2**64 - 1])
def test_integers_are_unbiased_where_a_remainder_would_favour_the_lowest_third(device, size):
    values = ops.random(torch.empty(4096, dtype=torch.int64, device=device), -(2**63), size - 2**63)
    offsets = [value + 2**63 for value in values.tolist()]
    assert_frequencies(torch.tensor([3 * offset // size for offset in offsets]), torch.ones(3))
    assert_frequencies(torch.tensor([offset % 3 for offset in offsets]), torch.ones(3))


@pytest.mark.parametrize("size", [1, 1000, 2**32 - 1, 2**32, 2**63 + 12345, 2**64])
def test_integers_are_the_exact_product_of_the_range_and_a_long_fraction(size):
    seed, count = torch.tensor([5, 6]), 4 if size >= 2**32 else 2
    planes = zip(*(philox.random_words(seed, 50, plane).tolist() for plane in range(count)), strict=True)
    fractions = [sum(word << 32 * at for at, word in enumerate(each)) for each in planes]
    actual = distributions.random_values(torch.empty(50).long(), seed, -(2**63), size - 1 - 2**63)
    assert actual.tolist() == [(size * fraction >> 32 * count) - 2**63 for fraction in fractions]


def test_integers_keep_their_bounds_in_a_dtype_that_rounds_them(device):
    values = ops.random(torch.empty(1024, dtype=torch.bfloat16, device=device), 513, 524)
    assert values.unique().tolist() == [516, 520]
    with pytest.raises(RuntimeError, match="a range that holds a value"):
        ops.random(values, 513, 516)


def test_bernoulli_succeeds_at_each_elements_rate_and_is_certain_at_0_and_1(device):
    chances, x = torch.tensor([[0], [0.02], [0.7], [1]], device=device), torch.empty(4, 4096, device=device)
    for rows in ops.bernoulli(x, chances), [ops.bernoulli(x[0], p) for p in (0, 0.02, 0.7, 1)]:
        for row, p in zip(rows, chances.flatten().tolist(), strict=True):
            assert_frequencies(row.long(), torch.tensor([1 - p, p]))
    assert [distributions.last_success(p) for p in (0.0, 1.0)] == [-1, 2**31 - 1]


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert would end the process")
@pytest.mark.parametrize("bad", [-0.1, 1.1, math.nan])
def test_bernoulli_refuses_a_bad_probability(device, bad):
    with pytest.raises(RuntimeError, match=r"probability to be in \[0, 1\]"):
        ops.bernoulli(torch.tensor([0.5, bad]))


def test_dropout_keeps_its_share_scales_it_and_saves_only_a_seed(device):
    x, saved = torch.ones(128, 128, device=device).t().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = ops.dropout(x, 0.2)
    assert (y.unique().tolist(), y.stride(), saved) == ([0, 1.25], x.stride(), [2])
    assert_frequencies((y != 0).long(), torch.tensor([0.2, 0.8]))
    upstream = torch.randn(128, 128, device=device)
    assert torch.equal(torch.autograd.grad(y, x, upstream)[0], y * upstream)


def test_dropout_that_drops_nothing_draws_nothing(device):
    x, state = torch.ones(4, device=device), torch.get_rng_state()
    assert ops.dropout(x, 0) is ops.dropout(x, 0.5, training=False) is x
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_the_same_mask(device, reentrant):
    x = torch.ones(200, device=device, requires_grad=True)
    y = checkpoint(lambda x: ops.dropout(x).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@pytest.mark.parametrize(("rows", "num_samples"), [(1, 4096), (512, 1)])
def test_multinomial_draws_each_class_at_its_rate_and_none_of_weight_zero(device, rows, num_samples):
    weights = torch.zeros(40)
    weights[[1, 2, 7, 8, 25, 38]] = torch.tensor([1, 0.25, 3, 6, 0.5, 2])
    drawn = ops.multinomial(weights.to(device).expand(rows, -1), num_samples, True)
    assert_frequencies(drawn, weights)


def test_multinomial_without_replacement_draws_each_ordered_pair_at_its_rate(device):
    weights = torch.tensor([0.5, 0, 0.3, 0.2], dtype=torch.float64)
    first, second = ops.multinomial(weights.float().to(device).expand(2048, -1), 2).t()
    rates = (weights / (1 - weights)).outer(weights).fill_diagonal_(0)
    assert_frequencies(4 * first + second, rates.flatten())


def test_multinomial_takes_classes_of_weight_zero_only_when_no_other_is_left(device):
    drawn = ops.multinomial(torch.tensor([0, 1e-44, 0, 3e38], device=device), 4)
    assert drawn.tolist() == [3, 1, 0, 2]


@pytest.mark.parametrize(("classes", "num_samples"), [(20_000, 2500), (140_000, 1)])
def test_multinomial_carries_its_sums_over_more_groups_than_a_tile_holds(device, classes, num_samples):
    weights = torch.rand(classes, device=device) * 1e-6
    weights[-8000:] = 1e-4
    assert compare_with_pytorch("multinomial", (weights, num_samples, True)) == []


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert would end the process")
@pytest.mark.parametrize("row", [[1, -1e-9, 1], [1, math.nan, 1], [math.inf, 1, 1], [0, -0.0, 0]], ids=str)
@pytest.mark.parametrize(("num_samples", "replacement"), [(1, False), (2, False), (5, True)])
def test_multinomial_refuses_a_row_with_pytorchs_words(device, row, num_samples, replacement):
    weights = torch.tensor([[1.0, 2, 3], row])
    with pytest.raises(RuntimeError) as theirs:
        torch.multinomial(weights, 1)
    with pytest.raises(RuntimeError) as ours:
        ops.multinomial(weights, num_samples, replacement)
    assert str(theirs.value) in str(ours.value)


@pytest.mark.parametrize("op", DRAWS)
def test_draws_repeat_from_torchs_state_and_differ_between_calls(device, op):
    draw = partial(DRAWS[op], torch.ones(70, device=device))
    with torch.random.fork_rng():
        forked = draw()
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert torch.equal(forked, first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("op", sorted(DRAWS.keys() - {"dropout"}))
def test_generator_decides_the_draws_and_leaves_the_default_one_alone(device, op):
    x, state = torch.ones(70, device=device), torch.get_rng_state()
    one, same, other = (DRAWS[op](x, generator=torch.Generator(device).manual_seed(n)) for n in (1, 1, 2))
    assert torch.equal(one, same)
    assert not torch.equal(one, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("op", DRAWS)
def test_every_vendor_draws_the_same(op):
    drawn = []
    for chip in "h100", "mi300x", "mlu590", "ascend910b":
        with kernport.simulate(chip), kernport.strict():
            torch.manual_seed(0)
            drawn.append(DRAWS[op](torch.linspace(1, 2, 2100)))
    assert all(torch.equal(*pair) for pair in itertools.pairwise(drawn))


@pytest.mark.parametrize("op", DRAWS)
def test_without_a_backend_the_draws_are_pytorchs_own(op):
    x = torch.ones(70)
    actual = DRAWS[op](x)
    torch.manual_seed(0)
    assert torch.equal(actual, kernport.get_op(op).spec.reference(x, **getattr(DRAWS[op], "keywords", {})))


@pytest.mark.parametrize("op", DRAWS)
def test_under_vmap_each_row_draws_its_own(op):
    with kernport.simulate("h100"):
        first, second = torch.vmap(DRAWS[op], randomness="different")(torch.ones(2, 70))
    assert not torch.equal(first, second)


def test_generator_of_a_bare_device_is_advanced_and_repeats():
    draw = partial(_draw_from_state, 2**63 - 1, 2, torch.device("cpu"))
    generator = torch.Generator().manual_seed(3)
    first, second = draw(generator), draw(generator)
    assert torch.equal(draw(generator.manual_seed(3)), first)
    assert not torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("op", DRAWS)
def test_compiled_call_runs_the_kernel_and_draws_anew(plans, device, op):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: DRAWS[op](x), backend="aot_eager", fullgraph=True)
    x = torch.ones(7, 10, device=device).t().requires_grad_(op == "dropout")
    first, second = compiled(x), compiled(x)
    assert {plan.op for plan in plans if plan.kernel} == {op}
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(DRAWS[op](x), first)
    if x.requires_grad:
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.gpu
@pytest.mark.parametrize("op", DRAWS)
def test_graph_draws_anew_on_each_replay(device, op):
    x, graph = torch.ones(70, device=device), torch.cuda.CUDAGraph()
    DRAWS[op](x)
    with torch.cuda.graph(graph):
        y = DRAWS[op](x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_elements_past_32_bits_get_draws_of_their_own(device):
    y = ops.random(torch.empty(1, dtype=torch.uint8, device=device).expand(2**32 + N))
    assert_frequencies(y[-N:].long(), torch.ones(256))
    assert_independent(y[:N].cpu() / 256, y[-N:].cpu() / 256)
