"""What the reductions promise beyond their samples."""

import itertools
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.backends import caches
from kernport.backends.scope import scoped
from kernport.launch.binding import list_bindings
from kernport.testing import compare_with_pytorch

INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_promoted_and_wrap_as_in_pytorch(device, dtype):
    x = torch.randint(-100, 100, (3, 45), device=device).to(dtype)
    for op in "sum", "prod", "amax", "min", "all", "count_nonzero":
        same(getattr(ops, op)(x, 1), getattr(torch, op)(x, 1))
    for result in torch.int8, torch.bool, torch.float32:
        same(ops.sum(x, 1, dtype=result), torch.sum(x, 1, dtype=result))


def test_dtype_casts_each_element_first(device):
    x = torch.tensor([[0.9, 0.9, -2.5, 257.0]], device=device)
    same(ops.sum(x, 1, dtype=torch.int32), torch.tensor([255], dtype=torch.int32, device=device))
    same(ops.prod(x, 1, dtype=torch.bool), torch.tensor([True], device=device))
    assert ops.sum(torch.tensor([257.0, -256.0], device=device), dtype=torch.bfloat16) == 0


@pytest.mark.parametrize("width", [4, 1027, 40_001])
def test_first_nan_wins_and_otherwise_the_first_tie(device, width):
    x = torch.zeros(4, width, device=device)
    x[0, 1], x[0, -1], x[0, 2] = nan, nan, inf
    x[1, -1] = x[1, -2] = 5
    x[2] = -inf
    x[3, 0] = -0.0
    values, indices = ops.max(x, 1)
    same(values.cpu(), torch.tensor([nan, 5, -inf, 0]))
    assert indices.tolist() == ops.argmax(x, 1).tolist() == [1, width - 2, 0, 0]
    assert ops.argmin(-x.t(), 0).tolist() == [1, width - 2, 0, 0]


def test_max_along_a_dim_names_its_results(device):
    x = torch.tensor([1.0, 3.0, 2.0], device=device, requires_grad=True)
    result = ops.max(x, 0)
    assert isinstance(result, torch.return_types.max)
    assert (result.values.item(), result.indices.item(), result.indices.requires_grad) == (3, 1, False)


def test_empty_reduction_gives_pytorchs_values_and_errors(device):
    x = torch.zeros(2, 0, device=device)
    assert ops.mean(x, 1).isnan().tolist() == [True, True]
    assert ops.prod(x, 1).tolist() == [1, 1]
    with pytest.raises(IndexError):
        ops.amax(x, 1)


def test_fp16_and_bf16_accumulate_in_float32(device):
    ones = torch.ones(70_000, dtype=torch.float16, device=device)
    assert ops.mean(ones) == 1
    assert ops.vector_norm(200 * ones[:10_000]) == 20_000
    assert ops.sum(ones.bfloat16()[:4096]) == 4096


def test_variance_survives_a_large_mean(device):
    x = torch.randn(3, 5000, device=device) + 1e4
    variance, mean = ops.var_mean(x, 1)
    assert_close(variance.double(), x.double().var(1), rtol=1e-3, atol=0)
    assert_close(mean.double(), x.double().mean(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [0.1, 3e38])
@pytest.mark.parametrize("width", [3, 40_001])
def test_equal_terms_have_no_variance_at_all(device, value, width):
    x = torch.full((width,), value, device=device)
    assert ops.var_mean(x) == (0, x[0])


@pytest.mark.parametrize(("rows", "width", "dim"), [(5, 7, 1), (5, 700, 0), (5, 300, 1), (5, 40_001, 1)])
def test_mean_with_infinite_terms_is_that_of_torch_mean(device, rows, width, dim):
    x = torch.randn(rows, width, device=device)
    x[0, 0], x[1, -1], x[2, ::2], x[3, 1], x[3, -2] = inf, -inf, inf, inf, -inf
    x = x if dim else x.T.contiguous()
    with scoped(limits={"cores": 1 if width == 300 else 4}):
        variance, mean = ops.var_mean(x, dim)
    assert_close(mean, x.mean(dim), equal_nan=True)
    assert variance.isnan().tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(("width", "dim"), [(3, 1), (3, 0), (1027, 1), (40_001, 1)])
def test_gradient_of_a_product_is_the_product_of_the_other_factors(device, width, dim):
    factors = torch.tensor(list(itertools.product([0, -2, inf, -inf, nan], repeat=3)), device=device)
    factors = factors if width == 3 else factors[[2, 4, 8, 11, 32, 38, 46]]
    places = [0, width // 2, width - 1]
    x = torch.ones(len(factors), width, device=device)
    x[:, places] = factors
    expected = factors.prod(1, keepdim=True).repeat(1, width)
    expected[:, places] = factors.roll(1, 1) * factors.roll(-1, 1)
    leaf = (x if dim else x.T.contiguous()).requires_grad_()
    ops.prod(leaf, dim).sum().backward()
    assert_close(leaf.grad if dim else leaf.grad.T, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([inf, 0, 0, 2], [0, 0, 0, 0]),
        ([0, nan, -inf, -0.0], [0, 0, 0, 0]),
        ([1e30, 1e30, 0, 0], [0, 0, 0, 0]),
        ([1e30, 1e30, 0, 2], [0, 0, inf, 0]),
        ([inf, 0, 2, 3], [0, inf, nan, nan]),
        ([nan, 0, 2, 3], [0, nan, nan, nan]),
        ([nan, nan, 0, 3], [nan, nan, nan, nan]),
    ],
)
@pytest.mark.parametrize(("width", "backend"), [(4, None), (40_001, None), (4, "reference")])
def test_two_zeros_cancel_anything_in_the_gradient_of_a_whole_product(factors, expected, width, backend):
    x, places = torch.ones(width), [0, 1, width // 2, width - 1]
    x[places] = torch.tensor(factors)
    x.requires_grad_()
    with kernport.simulate("h100"), kernport.use_backend(backend) if backend else kernport.strict():
        (gradient,) = torch.autograd.grad(ops.prod(x), x)
    same(gradient[places], torch.tensor(expected, dtype=torch.float32))
    same(gradient, torch.autograd.grad(x.double().prod(), x)[0])  # in which 1e60 times 0 is 0


@pytest.mark.parametrize(("shape", "dim"), [((5, 4), 1), ((4, 5), 0), ((600, 260), 1), ((40_000,), 0)])
def test_gradient_of_a_half_precision_variance_has_the_unrounded_mean(device, shape, dim):
    """The mean is 257, which bfloat16 cannot hold."""
    signs = (-1.0) ** torch.arange(shape[dim], device=device)
    signs = (signs if dim else signs.view(-1, *[1] * (len(shape) - 1))).expand(shape)
    x = (257 + signs).bfloat16().requires_grad_()
    variance, mean = ops.var_mean(x, dim, correction=0)
    mean.zero_()
    variance.sum().backward()
    assert_close(x.grad, (2 * signs / shape[dim]).bfloat16())


def test_variance_over_an_empty_list_of_dims_has_the_gradient_of_the_whole(device):
    x = torch.tensor([1.0, 2.0, 3.0, 6.0], device=device, requires_grad=True)
    ops.var_mean(x, (), correction=0)[0].backward()
    assert x.grad.tolist() == [-1, -0.5, 0, 1.5]


@pytest.mark.parametrize("order", [0, 0.5, -1, -2.1, -inf, 6])
def test_norm_of_any_order_matches_with_zeros_among_the_terms(device, order):
    x = 30 * torch.randn(6, 20, device=device)
    x[0, 3], x[1] = 0, 0
    assert compare_with_pytorch("vector_norm", (x, order, 1), frozen=["x"] * (order == 0)) == []


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("order", "beside_infinity"), [(3, 0.0), (1.5, 0.0), (0.5, nan), (-2, 0.0)])
def test_zero_has_no_gradient_unless_its_norm_is_not_finite(device, order, beside_infinity, create_graph):
    x = torch.tensor([[0, 1.5], [0, nan], [0, inf]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.vector_norm(x, order, 1).sum(), x, create_graph=create_graph)
    same(gradient[:, 0].cpu(), torch.tensor([0, nan, beside_infinity]))


@pytest.mark.parametrize("order", [2, 3, 0.5, -1])
def test_norm_of_one_term_has_a_nan_gradient_at_an_infinity_or_a_nan(device, order):
    x = torch.tensor([[-1e30], [0], [inf], [nan]], dtype=torch.bfloat16, device=device, requires_grad=True)
    norm = ops.vector_norm(x, order, 1)
    norm.sum().backward()
    same(norm, x[:, 0].abs())
    same(x.grad.flatten().float().cpu(), torch.tensor([-1, 0, nan, nan]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.sum(x, 1) ** 2,
        lambda x: ops.mean(x, 0) ** 2,
        lambda x: ops.prod(x, 1),
        lambda x: ops.prod(x),
        lambda x: ops.amax(x, 1) ** 2,
        lambda x: ops.min(x, 1).values ** 2,
        lambda x: ops.max(x) ** 2,
        lambda x: ops.var_mean(x, 1),
        lambda x: ops.vector_norm(x, 2, 1),
        lambda x: ops.vector_norm(x, 3, 0),
    ],
)
def test_second_derivatives_are_right(function):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize(
    ("shape", "dims", "kernel"),
    [
        ((8192, 8192), 1, "inner"),
        ((8192, 8192), 0, "split"),
        ((8, 2**20), 1, "split"),
        ((64, 1024, 4096), 1, "outer"),
    ],
)
def test_schedule_follows_the_layout(shape, dims, kernel):
    with kernport.simulate("h100"):
        assert (
            kernport.explain("sum", torch.zeros(1).expand(2**28).new_empty(shape), dims).kernel
            == f"sum_{kernel}"
        )


def test_many_short_rows_stay_within_an_mlus_grid():
    with kernport.simulate("mlu590"):
        plan = kernport.explain("sum", torch.empty(2**23, 2), 1).forward
    assert plan.kernel == "sum_inner"
    assert plan.grids[0][0] <= 16383


def test_declined_calls_say_why_and_still_give_pytorchs_result():
    x = torch.randn(3, 1)
    with kernport.simulate("h100"):
        assert "second tensor" in kernport.explain("max", x, x).forward.reason
        same(ops.max(x, -x), x.abs())
        with pytest.warns(UserWarning, match="degrees of freedom"):
            assert ops.var_mean(x, 1)[0].isnan().all()


def functions_of(plans):
    return {
        binding.function.fn.__name__ for plan in plans for binding in list_bindings(plan.launch, plan.config)
    }


@pytest.mark.triton32
@pytest.mark.parametrize(
    ("width", "dtype"), [(256, torch.bfloat16), (263, torch.float32), (1001, torch.float16)]
)
def test_vectorized_reduction_keeps_ties_nans_and_unaligned_ends(plans, device, width, dtype):
    x = torch.randn(13, width, device=device).mul(2).round().clamp(-4, 4)
    x[0], x[1, 0], x[2, -1], x[3, -1], x[3, 1], x[4, 0], x[4, -1] = 3, 9, 9, 9, 9, -9, -9
    x[5], x[6, -1], x[7, 2], x[7, 100], x[8, 200], x[8, 3] = -inf, nan, nan, nan, nan, inf
    far_from_zero = torch.randn(13, width, device=device) + 100
    far_from_zero[0], far_from_zero[1, 0], far_from_zero[2, -1] = 0.1, 1e4, nan
    with scoped(limits={"cores": 1}):
        for op, values in ("max", x), ("min", x), ("var_mean", far_from_zero):
            assert compare_with_pytorch(op, (values.to(dtype), -1), frozen=["input"]) == []
        variance, mean = ops.var_mean(torch.full((5, width), 3e38, device=device), 1)
    same(torch.stack([variance, mean]), torch.tensor([[0.0], [3e38]], device=device).expand(2, 5))
    assert functions_of(plans) == {"reduce_vectors"}


@pytest.fixture(params=["shared", "privatized"])
def histc_kernel(request, monkeypatch):
    """NVIDIA's kernel, and then the portable one that it would hide."""
    if request.param == "privatized":
        monkeypatch.setattr("kernport_cuda.histogram.Shared.cannot", lambda *_: "it is set aside")
    caches.clear()
    yield f"histc_{request.param}"
    caches.clear()


@pytest.mark.parametrize(("bins", "low", "high"), [(7, -0.3, 1.1), (100, 0.0, 1.0), (1000, -3.3, 1e-3)])
def test_histogram_rounds_as_pytorch_does_at_every_edge(histc_kernel, plans, device, bins, low, high):
    edges = torch.linspace(low, high, bins + 1, device=device)
    x = torch.cat([edges, *(edges.nextafter(edges + side) for side in (-1, 1))])
    same(ops.histc(x, bins, low, high), torch.histc(x, bins, low, high))
    assert plans[-1].kernel == histc_kernel


@pytest.mark.usefixtures("histc_kernel")
@pytest.mark.parametrize("value", [nan, inf])
def test_histogram_over_the_datas_range_raises_unless_that_is_finite(device, value):
    x = torch.zeros(5000, device=device)
    x[-1] = value
    with pytest.raises(RuntimeError, match="is not finite"):
        ops.histc(x)


@pytest.mark.usefixtures("histc_kernel")
def test_histogram_of_a_huge_constant_has_it_in_the_middle(device):
    assert ops.histc(torch.full((3,), 1e10, device=device), 5).tolist() == [0, 0, 3, 0, 0]


@pytest.mark.gpu
@pytest.mark.usefixtures("histc_kernel")
@pytest.mark.parametrize("bins", [4, 4096, 16384])
def test_histogram_counts_exactly_past_the_integers_of_float32(device, bins):
    counts = ops.histc(torch.zeros(2**25 + 4, device=device), bins, 0, 1)
    assert counts[0].item() == counts.sum().item() == 2**25 + 4
