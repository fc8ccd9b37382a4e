"""PyTorch's random functions on a device with no operator library."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map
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
from kernport.testing import observe


@pytest.fixture(autouse=True)
def plans(bare):
    torch.manual_seed(0)
    with kernport.enable(), observe() as plans:
        yield plans


# Each gives quantiles, from a tensor of ones.
CONTINUOUS = {
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: x.uniform_(-2, 2).cpu() / 4 + 0.5,
    "randn": lambda x: normal_cdf(torch.randn(x.shape, device=x.device).cpu()),
    "complex randn": lambda x: normal_cdf(
        torch.view_as_real(torch.randn_like(x, dtype=torch.complex64).cpu()) * math.sqrt(2)
    ),
    "normal of numbers": lambda x: normal_cdf(
        torch.normal(1.0, 2.0, x.shape, device=x.device).cpu() / 2 - 0.5
    ),
    "normal of means": lambda x: normal_cdf(torch.normal(x, 2.0).cpu() / 2 - 0.5),
    "normal of stds": lambda x: normal_cdf(torch.normal(1.0, 2 * x).cpu() / 2 - 0.5),
    "normal of both": lambda x: normal_cdf(torch.normal(x[:1], 2 * x, out=x.new_empty(0)).cpu() / 2 - 0.5),
    "rand under vmap": lambda x: torch.vmap(torch.rand_like, randomness="different")(x.view(-1, 2)),
    "exponential_": lambda x: exponential_cdf(3 * x.exponential_(3).cpu()),
}
DISCRETE = {
    "randint": (lambda x: torch.randint(1, 4, x.shape, device=x.device), [0, 1, 1, 1]),
    "randint_like": (lambda x: torch.randint_like(x, 3), [1, 1, 1]),
    "random_ of bools": (lambda x: x.bool().random_(), [1, 1]),
    "bernoulli_": (lambda x: x.bernoulli_(0.1), [9, 1]),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), [3, 1]),
    "bernoulli into bools": (lambda x: torch.bernoulli(x / 4, out=x.bool()), [3, 1]),
    "bernoulli_ of a host tensor": (lambda x: x.bernoulli_(torch.tensor(0.25, dtype=torch.float64)), [3, 1]),
    "dropout": (lambda x: F.dropout(x, 0.75), [3, 0, 0, 0, 1]),
    "dropout in place": (lambda x: F.dropout(x, 0.5, inplace=True), [1, 0, 1]),
    "multinomial": (lambda x: torch.multinomial(x[:4].cumsum(0) - 1, 1024, True), [0, 1, 2, 3]),
    "multinomial of rows": (lambda x: torch.multinomial(x.view(-1, 4).cumsum(1) - 1, 1), [0, 1, 2, 3]),
    "multinomial without replacement": (
        lambda x: torch.multinomial(x.view(-1, 4).cumsum(1) - 1, 2)[:, 0],
        [0, 1, 2, 3],
    ),
}
OPINFO_NAMES = [
    "bernoulli", "exponential", "multinomial", "native_dropout_backward", "nn.functional.dropout", "normal",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "uniform",
]  # fmt: skip


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_follow_their_distribution(bare, name):
    quantiles = CONTINUOUS[name](torch.ones(N // 8).to(bare)).cpu().flatten()
    assert_follows(quantiles)
    assert_independent(quantiles[::2], quantiles[1::2])


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_have_their_frequencies(bare, name):
    draw, weights = DISCRETE[name]
    assert_frequencies(draw(torch.ones(N // 8).to(bare)).cpu().long(), torch.tensor(weights))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 1:5].transpose(0, 2),
        lambda x: x.flatten()[1::3],
        lambda x: x[1, 2, 3],
    ],
    ids=["permuted", "sliced", "misaligned", "0-d"],
)
def test_fill_writes_a_view_in_one_launch_and_nothing_else(bare, plans, view):
    base, expected = torch.zeros(4, 6, 8).to(bare), torch.zeros(4, 6, 8, dtype=torch.bool)
    target = view(base)
    assert target.uniform_(1, 2) is target
    assert [plan.op for plan in plans] == ["uniform"]
    view(expected).fill_(True)
    assert torch.equal(base.cpu() != 0, expected)
    assert len(base.cpu()[expected].unique()) == expected.sum()


def test_fill_reaches_a_view_with_more_axes_than_a_walk(bare):
    base = torch.zeros([3] * 7).to(bare)
    base[(slice(2),) * 7].uniform_(1, 2)
    assert base.cpu()[(slice(2),) * 7].min() >= 1
    assert base.cpu().count_nonzero() == 2**7


@pytest.mark.parametrize(
    "draw",
    [
        lambda device, **given: torch.randn(20, device=device, **given),
        lambda device, **given: torch.randperm(20, device=device, **given),
        lambda device, **given: torch.multinomial(torch.ones(20).to(device), 9, **given),
    ],
    ids=["randn", "randperm", "multinomial"],
)
def test_draws_repeat_from_the_cpus_generator(bare, draw):
    state = torch.get_rng_state()
    first, second = draw(bare).tolist(), draw(bare).tolist()
    torch.set_rng_state(state)
    assert draw(bare).tolist() == first != second
    assert draw(bare, generator=torch.Generator().manual_seed(0)).tolist() == first
    assert draw(bare).tolist() == second


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("n", [0, 30])
def test_randperm_is_a_permutation(bare, n, dtype):
    order = torch.randperm(n, dtype=dtype, device=bare)
    assert_close(order.cpu().sort().values, torch.arange(n).to(dtype))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_the_same_mask(bare, reentrant):
    x = torch.ones(10, 20).to(bare).requires_grad_()
    y = checkpoint(lambda x: F.dropout(x.t()).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), 2 * y.detach().t().cpu())
    assert y.detach().cpu().unique().tolist() == [0, 4]


def test_attention_drops_its_weights_and_their_gradients_alike(bare):
    query, value = torch.zeros(1, 1, 32, 32).to(bare), torch.eye(32)[None, None].to(bare).requires_grad_()
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.75)
    weights.sum().backward()
    weights = weights.detach().cpu()
    assert_frequencies((32 * weights).round().long(), torch.tensor([3, 0, 0, 0, 1]))
    assert_close(value.grad.cpu()[..., 0], weights.sum(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.half().uniform_(0, 1e6),
        lambda x: x.long().uniform_(),
        lambda x: x.normal_(0, -1),
        lambda x: torch.normal(x, -x),
        lambda x: x.exponential_(0),
        lambda x: x.bernoulli_(2),
        lambda x: torch.bernoulli(2 * x),
        lambda x: x.random_(5, 5),
        lambda x: x.byte().random_(0, 300),
        lambda x: x[:1].expand(4).normal_(),
        lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
        lambda x: torch.multinomial(-x, 1),
        lambda x: torch.multinomial(0 * x, 2),
        lambda x: torch.multinomial(x, 5),
        lambda x: torch.multinomial(x[:0], 1, True),
    ],
)
def test_bad_arguments_raise_pytorchs_type_of_error(bare, call):
    with pytest.raises(RuntimeError) as theirs:
        call(torch.ones(4))
    with pytest.raises(RuntimeError) as ours:
        call(torch.ones(4).to(bare))
    assert ours.type is theirs.type


@pytest.mark.slow
@pytest.mark.parametrize("name", OPINFO_NAMES)
def test_opinfo_samples_get_pytorchs_layouts(bare, plans, name):
    """The values are random, except for the backward's."""
    from torch.testing._internal.common_methods_invocations import op_db

    def moved(value):
        if isinstance(value, torch.Tensor):
            return torch.empty_like(value, device=bare).copy_(value)
        return bare if value in ("cpu", torch.device("cpu")) else value

    for info in (info for info in op_db if info.name == name):
        for sample in info.sample_inputs("cpu", torch.float32):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            if info.is_factory_function:
                kwargs = {"device": "cpu", **kwargs}
            expected = info(*args, **kwargs)
            if expected.dtype == torch.float64:  # no kernel has it
                continue
            actual = info(*tree_map(moved, args), **tree_map(moved, kwargs))
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert actual.is_contiguous() == expected.is_contiguous()
            if name.endswith("backward"):
                assert_close(actual.cpu(), expected)
    assert any(plan.kernel and kernport.get_op(plan.op).spec.is_random for plan in plans)
