"""NVIDIA's kernels with atomics in shared memory. Their sums are of small integers, and so exact."""

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport import Config, ops
from kernport.backends.scope import scoped
from kernport.planning.candidates import on_trial
from kernport.testing import observe


@pytest.fixture
def device(device):
    """With one core, a few rows are enough."""
    with scoped(limits={"cores": 1}):
        yield device


def same(actual, expected):
    assert_close(actual.cpu(), expected, rtol=0, atol=0)


def scatter_arguments(rows, bound, width, dtype=torch.float32):
    x, source = (torch.randint(-3, 4, (rows, length)).to(dtype) for length in (bound, width))
    return x, torch.randint(bound, (rows, width)), source


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [(1100, 2, 5), (37, 100, 8), (3, 8192, 1), (2, 1025, 4100)], ids=str)
def test_rows_add_each_element_once(plans, device, sizes, dtype):
    x, index, source = scatter_arguments(*sizes, dtype)
    actual = ops.scatter_add(x.to(device), 1, index.to(device), source.to(device))
    same(actual, x.scatter_add(1, index, source))
    assert plans[-1].kernel == "scatter_add_resident"


@pytest.mark.parametrize(
    ("sizes", "dim"), [((3, 8193, 5), 1), ((3, 4, 17), 1), ((4, 4, 4), 0)], ids=["long", "crowded", "columns"]
)
def test_other_scatters_keep_to_global_atomics(plans, device, sizes, dim):
    x, index, source = scatter_arguments(*sizes)
    actual = ops.scatter_add(x.to(device), dim, index.to(device), source.to(device))
    same(actual, x.scatter_add(dim, index, source))
    assert plans[-1].kernel == "scatter_add_put"


def test_rows_take_int32_indices_and_a_transposed_source(plans, device):
    x, index, source = scatter_arguments(70, 33, 40)
    transposed = source.t().contiguous().to(device).t()
    actual = ops.scatter(x.to(device), 1, index.int().to(device), transposed, reduce="add")
    same(actual, x.scatter_add(1, index, source))
    assert plans[-1].kernel == "scatter_resident"


def test_rows_that_the_index_does_not_reach_are_copied(device):
    x, index, source = scatter_arguments(5, 16, 16)
    actual = ops.scatter_add(x.to(device), 1, index[:3].to(device), source.to(device))
    same(actual, x.scatter_add(1, index[:3], source))


@pytest.mark.parametrize("bare", ["h100"], indirect=True)
@pytest.mark.parametrize(("width", "kernel"), [(30, "scatter_add_resident"), (3, "scatter_add_put")])
def test_in_place_leaves_the_gaps_between_rows(served, width, kernel):
    whole, index, source = scatter_arguments(270, 40, width)
    actual, index = whole.to(served), index % 33
    with observe() as plans:
        actual[:, 2:35].scatter_add_(1, index.to(served), source.to(served))
    whole[:, 2:35].scatter_add_(1, index, source)
    same(actual, whole)
    assert kernel in {plan.kernel for plan in plans}


def test_gathers_gradient_adds_in_float32(plans, device):
    """In bfloat16, the sum would stop at 256."""
    x = torch.zeros(2, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    ops.gather(x, 1, torch.full((2, 1024), 7, device=device)).sum().backward()
    same(x.grad[:, 6:9], torch.tensor([[0, 1024, 0]] * 2).bfloat16())
    assert plans[-1].kernel == "scatter_resident"


@pytest.mark.parametrize("wrong", [-1, 16])
def test_index_out_of_range_raises(wrong):
    x, index, source = scatter_arguments(5, 16, 16)
    index[4, 15] = wrong
    with kernport.simulate("h100", cores=1), pytest.raises(RuntimeError, match=f"index {wrong} is out of"):
        ops.scatter_add(x, 1, index, source)


def test_tile_with_fewer_elements_than_threads_is_not_repeated(plans, device):
    x, index, source = scatter_arguments(9, 8, 20)
    tiny = [Config(meta={"BLOCK": 16}, num_warps=8)]
    with on_trial({"scatter_add_resident": tiny, "histc_shared": tiny}):
        actual = ops.scatter_add(x.to(device), 1, index.to(device), source.to(device))
        same(actual, x.scatter_add(1, index, source))
        same(ops.histc(source.to(device), 7, -3, 3), source.histc(7, -3, 3))
    assert [(plan.config.meta["BLOCK"], plan.config.num_warps) for plan in plans] == [(16, 8)] * 2


@pytest.mark.parametrize(("bins", "kernel"), [(1, "shared"), (8192, "shared"), (8193, "privatized")])
def test_histogram_counts_in_shared_memory_while_the_bins_fit(plans, device, bins, kernel):
    x = torch.randn(20_000)
    same(ops.histc(x.to(device), bins, -2, 2), x.to(device).histc(bins, -2, 2).cpu())
    assert plans[-1].kernel == f"histc_{kernel}"
