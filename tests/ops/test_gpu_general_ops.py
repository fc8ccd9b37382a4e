"""What only a real GPU shows of the general ops: large tensors, races, graphs and asserts."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import kernport
from general_calls import CALLS, SIZED_BY_VALUES, TORCH, TRACEABLE, arguments, with_gradient
from kernport import ops
from kernport.backends import caches
from kernport.testing import compare_with_pytorch, observe

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ["sum", "amax", "max", "var_mean", "count_nonzero"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((600, 5027), 1), ((3001, 1000), 0), ((3, 1_000_003), 1), ((2048, 6, 512), 1), ((70_000, 24), 1)],
)
def test_large_reduction_matches_pytorch(device, op, shape, dim):
    assert compare_with_pytorch(op, (torch.randn(shape, dtype=BF16, device=device) + 0.25, dim)) == []


@pytest.mark.parametrize("skew", [0.0, 0.6])
@pytest.mark.parametrize(("count", "width", "kernel"), [(9000, 1000, "sorted"), (300_000, 3, "put")])
def test_many_repeated_indices_add_up_exactly(plans, device, count, width, kernel, skew):
    x, source = (torch.randint(-3, 4, (rows, width), device=device).float() for rows in (5000, count))
    index = torch.randint(5000, (count,), device=device).masked_fill(
        torch.rand(count, device=device) < skew, 17
    )
    same(ops.index_add(x, 0, index, source), x.index_add(0, index, source))
    same(ops.index_put(x, [index], source, True), x.index_add(0, index, source))
    assert plans[0].kernel == f"index_add_{kernel}"


def test_deterministic_sums_have_the_same_bits_on_every_call(device):
    x, source = torch.randn(50, 40, device=device), torch.randn(50, 90_000, device=device)
    index = torch.randint(40, source.shape, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (ops.scatter(x, 1, index, source, reduce="add") for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)
    assert_close(first, x.double().scatter_add(1, index, source.double()).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("density", [1e-5, 0.5, 1.0])
def test_compaction_keeps_the_order_across_programs(device, density):
    x = torch.randn(37, 501, 703, device=device)
    mask = torch.rand(x.shape, device=device) < density
    same(ops.nonzero(mask), mask.nonzero())
    same(ops.masked_select(x, mask), x.masked_select(mask))
    selected = ops.masked_select(x.requires_grad_(), mask)
    same(torch.autograd.grad(selected, x, selected.detach())[0], x.detach() * mask)


def test_large_randperm_has_no_trend_and_few_fixed_points(device):
    n = 3_000_001
    order, positions = ops.randperm(n, device=device), torch.arange(n, device=device)
    same(order.sort().values, positions)
    assert (order == positions).sum() < 8
    for first, second in (positions, order), (order[:-1], order[1:]), (order[:-1024], order[1024:]):
        cells = torch.bincount(first * 32 // n * 32 + second % 32).double()
        assert 850 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 1200  # about 1000, give or take 45


def test_every_op_replays_in_a_cuda_graph(device):
    def everything(namespace, x, index):
        calls = [call for op, call in CALLS.items() if op not in SIZED_BY_VALUES]
        return [with_gradient(partial(call, namespace), x, index) for call in calls]

    x, index = arguments(device)
    graph = torch.cuda.CUDAGraph()
    caches.clear()  # so that planning is captured too
    with torch.cuda.graph(graph):
        captured, order = everything(ops, x, index), ops.randperm(99, device=device)
    orders = set()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_close(captured, everything(TORCH, x.detach().requires_grad_(), index))
        orders.add(tuple(order.tolist()))
    assert len(orders) == 2


def test_inductor_takes_every_op(device):
    def everything(namespace, x, index):
        return torch.cat([CALLS[op](namespace, x, index).flatten().float() for op in TRACEABLE])

    inputs, compiled = arguments(device), torch.compile(partial(everything, ops), fullgraph=True)
    assert_close(with_gradient(compiled, *inputs), with_gradient(partial(everything, TORCH), *inputs))


def test_tuned_calls_give_the_same_results_the_first_time(device):
    inputs = arguments(device)
    with kernport.autotune(), observe() as plans:
        for op in "index_add", "index_put", "masked_select", "sum":
            assert_close(CALLS[op](ops, *inputs), CALLS[op](TORCH, *inputs))
    assert all(plan.tuning for plan in plans)


@pytest.mark.parametrize("call", ["index_select(x, 0, index)", "index_put(x, [index], x[0], True)"])
def test_index_out_of_range_asserts_on_the_device(call):
    source = (
        "import torch, kernport; x = torch.ones(4, 8).cuda(); index = torch.tensor([1, 2**40]).cuda()\n"
        f"with kernport.strict(): kernport.ops.{call}\n"
        "torch.cuda.synchronize()"
    )
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode
    assert "device-side assert" in result.stderr
    assert "an index is out of bounds" in result.stderr + result.stdout


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_more_than_two_billion_elements(device):
    rows, width = 2**16 + 3, 2**15 + 8
    x = torch.zeros(rows, width, dtype=torch.int8, device=device)
    x[-1, -2], x[-1, -1], x[5, 0] = 7, 2, 1
    last = torch.tensor([rows - 1, rows - 1], dtype=torch.int32, device=device)
    assert (ops.sum(x), ops.argmax(x), ops.count_nonzero(ops.masked_fill(x, x == 0, 1))) == (
        10,
        x.numel() - 2,
        x.numel(),
    )
    assert (ops.sum(x, 1)[-1], ops.max(x, 0).indices[-2], ops.sum(ops.triu(x, -rows + width))) == (
        9,
        rows - 1,
        3,
    )
    assert ops.nonzero(x).tolist() == [[5, 0], [rows - 1, width - 2], [rows - 1, width - 1]]
    same(ops.index_select(x, 0, last), x[-1].expand(2, -1))
    assert ops.index(x, [last, last * 0 - 2]).tolist() == [7, 7]
    assert ops.index_add(x, 0, last, x[-2:])[-1, -2:].tolist() == [14, 4]
    same(ops.vstack([x, x[-1]])[-2:], x[-1].expand(2, -1))
