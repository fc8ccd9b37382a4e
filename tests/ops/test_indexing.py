"""What the indexing and shape ops promise beyond their samples."""

from collections import Counter
from contextlib import contextmanager
from math import copysign

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.planning import plan_cache
from kernport.testing import compare_with_pytorch


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_masks_index_as_their_positions(device):
    x = torch.randn(4, 5, 6, device=device)
    assert compare_with_pytorch("index", (x, [None, x[0] > 0])) == []
    assert compare_with_pytorch("index_put", (x, [x[:, 0, 0] > 0], x[0])) == []


@pytest.mark.parametrize("ordered", [False, True])
def test_index_that_is_smaller_in_each_of_five_dims_has_a_kernel(device, ordered):
    x, index = torch.randn(3, 3, 3, 3, 3, device=device), torch.randint(3, [2] * 5, device=device)
    with deterministic(ordered):
        assert compare_with_pytorch("gather", (x, 1, index)) == []
        assert compare_with_pytorch("scatter", (x, 1, index, 7.0)) == []


BAD_INDEX_CALLS = {
    "index_select": lambda x, index: (x, 0, index),
    "gather": lambda x, index: (x, 0, index[:, None]),
    "scatter": lambda x, index: (x, 0, index[:, None], 1.0),
    "scatter_add": lambda x, index: (x, 0, index[:, None], x),
    "embedding": lambda x, index: (index, x),
    "index_add": lambda x, index: (x, 0, index, x[:2]),
    "index": lambda x, index: (x, [index, index * 0]),
    "index_put": lambda x, index: (x, [index], x[0], True),
}


@pytest.mark.parametrize("op", BAD_INDEX_CALLS)
@pytest.mark.parametrize("bad", [4, -5, 2**32 + 1, -(2**63)])
def test_index_out_of_range_raises_pytorchs_error_and_touches_no_memory(op, bad):
    """The simulator would raise a KernelError for any access outside the tensors."""
    arguments = BAD_INDEX_CALLS[op](torch.randn(4, 3), torch.tensor([1, bad]))
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        kernport.get_op(op).spec.reference(*arguments)
    with kernport.simulate("h100"), kernport.strict(), pytest.raises(theirs.type) as ours:
        getattr(ops, op)(*arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("op", ["index_select", "gather", "scatter", "scatter_add", "index_add", "embedding"])
def test_negative_index_is_out_of_range_where_pytorch_does_not_wrap(op):
    with (
        kernport.simulate("h100"),
        kernport.strict(),
        pytest.raises((IndexError, RuntimeError), match="out of"),
    ):
        getattr(ops, op)(*BAD_INDEX_CALLS[op](torch.randn(4, 3), torch.tensor([1, -1])))


def test_last_of_repeated_writes_wins_under_deterministic_algorithms(plans, device):
    x, values = torch.zeros(3, 2, device=device), torch.arange(400.0, device=device).view(200, 2)
    index = torch.arange(200, device=device) % 2
    with deterministic():
        put, scattered = ops.index_put(x, [index], values), ops.scatter(x, 0, index.repeat(2, 1).t(), values)
    assert put.tolist() == scattered.tolist() == [[396, 397], [398, 399], [0, 0]]
    assert [plan.kernel for plan in plans] == ["index_put_sorted", "scatter_sorted"]


def test_sums_have_no_atomics_under_deterministic_algorithms(plans, device):
    x = torch.randn(5, 4, device=device, requires_grad=True)
    index = torch.randint(5, (90,), device=device)
    with deterministic():
        ops.index_select(x, 0, index).sum().backward()
    assert plans[-1].kernel == "index_add_sorted"
    same(x.grad[:, 0], torch.bincount(index, minlength=5).float())


@pytest.mark.parametrize("ordered", [False, True])
def test_duplicate_indices_accumulate_in_float32(device, ordered):
    """In bfloat16, the sum would stop at 256."""
    x, ones = (torch.ones(rows, 2, dtype=torch.bfloat16, device=device) for rows in (3, 1023))
    index = torch.ones(1023, dtype=torch.int64, device=device)
    added = ops.index_put(x, [index], ones, True) if ordered else ops.index_add(x, 0, index, ones)
    assert added[:, 0].tolist() == [1, 1024, 1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
@pytest.mark.parametrize("ordered", [False, True])
def test_integers_add_exactly_and_wrap(plans, device, dtype, ordered):
    src = (torch.iinfo(dtype).max - torch.arange(90, device=device)).to(dtype)
    arguments = src[:3], 0, torch.arange(90, device=device) % 2, src
    with deterministic(ordered):
        same(ops.scatter_add(*arguments), torch.scatter_add(*arguments))
    assert plans[-1].kernel == ("scatter_add_sorted" if ordered else "scatter_add_put")


@pytest.mark.parametrize("chip", ["h100", "ascend910b"])
@pytest.mark.parametrize(
    "lengths", [(1, 31, 32, 33, 927, 40), (1023, 2), (5, 1100, 1), (16, 33, 30, 33, 15, 32, 33)]
)
def test_segments_sum_each_row_once_wherever_they_meet_the_chunks(chip, lengths):
    index = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    index, source = index[torch.randperm(len(index))], torch.randint(1, 2**20, (len(index), 2))
    x = torch.ones(len(lengths), 2, dtype=torch.int64)
    with kernport.simulate(chip, cores=1), kernport.strict():
        same(ops.index_put(x, [index], source, True), x.index_put((index,), source, True))


@pytest.mark.parametrize("n_tokens", [600, 1100])
def test_gradient_of_an_embedding_sums_in_float32_whichever_sort_runs(n_tokens):
    """One core ranks up to 1024 keys itself. In bfloat16, the sums would stop at 256."""
    weight = torch.zeros(4, 2, dtype=torch.bfloat16, requires_grad=True)
    tokens = (torch.arange(n_tokens) % 20).clamp(max=2)
    upstream = torch.arange(1.0, 3.0).expand(n_tokens, 2).bfloat16()
    with kernport.simulate("mi300x", cores=1), kernport.strict():
        (gradient,) = torch.autograd.grad(ops.embedding(tokens, weight, 1), weight, upstream)
    counts = torch.tensor([n_tokens / 20, 0, n_tokens * 18 / 20, 0])
    same(gradient, torch.outer(counts, torch.tensor([1.0, 2.0])).bfloat16())


def test_gradient_of_a_padding_token_is_zero_even_if_its_upstream_is_nan(device):
    weight = torch.ones(3, 2, device=device, requires_grad=True)
    tokens = (torch.arange(70, device=device) > 0).long()
    ops.embedding(tokens, weight, 1).backward(torch.where(tokens == 1, torch.nan, 5.0)[:, None].expand(70, 2))
    assert weight.grad.tolist() == [[5, 5], [0, 0], [0, 0]]


def test_fill_values_share_a_plan_and_keep_their_bits(device):
    x, mask = torch.ones(4, device=device), torch.ones(4, dtype=torch.bool, device=device)
    assert ops.masked_fill(x, mask, 0.0)[0] == 0
    count = len(plan_cache.plans)
    assert copysign(1, ops.masked_fill(x, mask, -0.0)[0]) == -1
    assert ops.masked_fill(x, mask, float("nan")).isnan().all()
    assert len(plan_cache.plans) == count


def test_calls_with_more_and_fewer_tensors_do_not_share_a_plan(device):
    pieces = [torch.randn(2, 8, device=device) for _ in range(3)]
    for count in 1, 3, 2, 1:
        same(ops.vstack(pieces[:count]), torch.vstack(pieces[:count]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: ops.masked_fill(x, x > 0, torch.tensor(300)),
        lambda x, index: ops.scatter(x, 0, index, value=300),
        lambda x, index: ops.index_add(x[None], 0, index, x[None], alpha=300),
    ],
)
def test_number_that_the_dtype_cannot_hold_raises_as_in_pytorch(call):
    with kernport.simulate("h100"), pytest.raises(RuntimeError, match="without overflow"):
        call(torch.ones(3, dtype=torch.int8), torch.tensor([0]))


def test_triu_drops_a_nan_below_the_diagonal(device):
    x = torch.full((32, 32), torch.nan, device=device)
    same(ops.triu(x, 1), x.triu(1))


def test_krons_reference_takes_any_stride_on_a_dim_of_size_one():
    column = torch.tensor([[1.0, 2.0]]).t()
    with kernport.use_backend("reference"):
        assert ops.kron(column, torch.eye(2)).tolist() == [[1, 0], [0, 1], [2, 0], [0, 2]]


def test_real_tensor_is_its_own_conjugate_even_under_strict(device):
    x = torch.ones(3, device=device)
    assert ops.conj_physical(x) is x


def test_lazy_conjugate_is_not_read_as_its_memory():
    x = torch.randn(8, dtype=torch.complex64)
    with kernport.simulate("h100"):
        same(ops.conj_physical(x), x.conj().resolve_conj())
        same(ops.conj_physical(x.conj()).resolve_conj(), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, index: ops.index_select(x, 1, index) ** 2,
        lambda x, y, index: ops.index_add(x, 0, index, y, alpha=2) ** 2,
        lambda x, y, index: ops.scatter(x, 1, index[:2, None], y) ** 2,
        lambda x, y, index: ops.index_put(x, [None, index[:2]], y[0, :2]) ** 2,
        lambda x, y, index: ops.masked_fill(x, index > 0, y[0, 0]) ** 2,
        lambda x, y, index: ops.masked_select(x, index > 0) ** 2,
        lambda x, y, index: ops.kron(x, y[0]),
    ],
)
def test_second_derivatives_are_right(function):
    x, y = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    arguments = x, y, torch.tensor([2, 0, 2])
    assert torch.autograd.gradcheck(function, arguments)
    assert torch.autograd.gradgradcheck(function, arguments)


def test_backward_runs_its_ops_in_the_forwards_scope():
    x = torch.randn(4, 4, requires_grad=True)
    with kernport.simulate("mlu590"), kernport.testing.observe() as plans:
        y = ops.gather(x, 0, torch.zeros(2, 4, dtype=torch.int64))
        with kernport.use_backend("reference"):
            y.sum().backward()
    assert [(plan.backend, plan.kernel) for plan in plans] == [("mlu", "gather_take"), ("mlu", "scatter_put")]


@pytest.mark.parametrize("n", [2, 7, 1500])
def test_randperm_is_a_permutation_that_a_seed_repeats(device, n):
    def drawn(generator=None):
        return ops.randperm(n, generator=generator, device=device).tolist()

    torch.manual_seed(5)
    first, second = drawn(), drawn()
    torch.manual_seed(5)
    assert drawn() == first == drawn(torch.Generator(device).manual_seed(5))
    assert sorted(first) == sorted(second) == list(range(n))
    assert n < 10 or first != second


def test_randperm_gives_every_order_equally_often():
    """On the forward's reference, which the kit holds every kernel to, with all the draws at once."""
    spec, draws = kernport.get_op("randperm").spec, 24_000
    with kernport.simulate("h100"):
        (keys,), options = spec.arguments(5)
    all_keys = torch.randint(5 << 31, (draws, len(keys)))
    counts = Counter(
        map(tuple, torch.vmap(lambda keys: spec.forward.reference(keys, *options))(all_keys).tolist())
    )
    chi_square = sum((count - draws / 120) ** 2 / (draws / 120) for count in counts.values())
    assert len(counts) == 120
    assert chi_square < 173  # exceeded once in a thousand times, with 119 degrees of freedom


def test_randperm_without_a_backend_is_pytorchs_own():
    generators = [torch.Generator().manual_seed(1) for _ in range(2)]
    same(ops.randperm(9, generator=generators[0]), torch.randperm(9, generator=generators[1]))


def test_randperm_of_floats_is_pytorchs_own():
    generators = [torch.Generator().manual_seed(1) for _ in range(2)]
    with kernport.simulate("h100"):
        order = ops.randperm(9, generator=generators[0], dtype=torch.float32)
    same(order, torch.randperm(9, generator=generators[1], dtype=torch.float32))


def test_fill_value_on_another_device_is_left_to_pytorch():
    x = torch.ones(3)
    with kernport.simulate("h100"), pytest.raises(RuntimeError, match="same device"):
        ops.masked_fill(x, x > 0, torch.ones((), device="meta"))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 1e5), (torch.bfloat16, torch.finfo().min), (torch.int8, 300.0)],
    ids=str,
)
@pytest.mark.parametrize("learns", [False, True])
def test_tensor_value_that_the_dtype_cannot_hold_raises_as_in_pytorch(device, dtype, value, learns):
    x, mask = torch.zeros(2, dtype=dtype, device=device), torch.tensor([True, False], device=device)
    with pytest.raises(RuntimeError, match="without overflow"):
        ops.masked_fill(x, mask, torch.tensor(value, device=device, requires_grad=learns))
    assert ops.masked_fill(x, mask, torch.tensor(3.0, device=device, requires_grad=learns)).tolist() == [3, 0]


@pytest.mark.gpu
def test_graph_captures_a_tensor_value_of_a_wider_dtype():
    x, mask = torch.zeros(2, device="cuda").half(), torch.tensor([True, False], device="cuda")
    value, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with kernport.strict():
        ops.masked_fill(x, mask, value)
        with torch.cuda.graph(graph):
            filled = ops.masked_fill(x, mask, value)
    value.fill_(3)
    graph.replay()
    assert filled.tolist() == [3, 0]
