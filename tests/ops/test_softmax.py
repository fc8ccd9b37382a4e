"""softmax and log_softmax, on the inputs that broke other kernel libraries."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.ops import log_softmax, softmax
from kernport.testing import compare_with_pytorch, observe


def both(op):
    return getattr(kernport.ops, op), getattr(torch, op)


def test_very_wide_row_of_zeros_is_uniform(device):
    y = softmax(torch.zeros(1, 65537, device=device), -1)
    assert_close(y, torch.full_like(y, 1.525856e-5), rtol=1e-6, atol=0)


def test_empty_tensor_needs_no_kernel_even_when_strict(device):
    x = torch.empty(0, 8, device=device, requires_grad=True)
    y = log_softmax(x, -1)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 8), (0, 8))


def test_transposed_input_is_read_through_its_strides(device):
    y = softmax(torch.arange(6.0, device=device).view(2, 3).t(), -1)
    assert_close(y.cpu(), torch.tensor([[0.047426, 0.952574]] * 3))


def test_first_dim_is_normalized_down_the_columns(device):
    y = log_softmax(torch.arange(6.0, device=device).view(2, 3), 0)
    assert_close(y.cpu(), torch.tensor([[-3.048587] * 3, [-0.048587] * 3]))


@pytest.mark.parametrize("width", [3, 1000, 70000])
def test_log_softmax_keeps_values_whose_exponential_underflows(device, width):
    x = torch.full((width,), -1e4, device=device)
    x[:2] = torch.tensor([0.0, -200.0])
    assert torch.equal(log_softmax(x, 0), x)


def test_softmax_keeps_subnormal_results(device):
    y = softmax(torch.tensor([0.0, -90.0], device=device), 0)
    assert y[1].item() == pytest.approx(math.exp(-90), rel=1e-4, abs=0)


@pytest.mark.parametrize("width", [4, 2000, 70000])
def test_stride_zero_gradient_of_a_sum(device, width):
    x = torch.randn(2, width, device=device, requires_grad=True)
    log_softmax(x, -1).sum().backward()
    assert_close(x.grad, (1 - width * torch.softmax(x.double(), -1)).float(), rtol=1e-5, atol=1e-5)


def test_gradient_shared_with_a_residual_branch_stays_intact(device, op):
    x = torch.randn(3, 700, device=device, requires_grad=True)
    upstream = torch.randn(3, 700, device=device)
    original = upstream.clone()
    ours, theirs = (torch.autograd.grad(f(x, -1) + x, x, upstream)[0] for f in both(op))
    assert torch.equal(upstream, original)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("shape", "strides", "dim"),
    [
        ((3, 64), (2**30, 1), 1),
        ((3, 1024), (2**30, 1), 1),
        ((3, 40000), (2**30, 1), 1),
        ((3, 64), (2**30, 1), 0),
        ((2, 40000), (1, 2**16), 1),
    ],
)
@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_offsets_beyond_32_bits_reach_the_right_elements(device, op, shape, strides, dim):
    # Only the touched pages of this are ever backed by memory on a CPU.
    x = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=device)
    x.copy_(torch.randn(shape))
    ours, theirs = both(op)
    assert_close(ours(x, dim), theirs(x.contiguous().float(), dim).bfloat16())


def test_bfloat16_input_gives_float32_in_one_launch(plans, device, op):
    x = torch.randn(4, 3000, dtype=torch.bfloat16, device=device)
    ours, theirs = both(op)
    assert_close(ours(x, -1, dtype=torch.float32), theirs(x.float(), -1))
    (plan,) = plans
    assert (plan.launch.dtypes, len(plan.grids)) == ((torch.bfloat16, torch.float32), 1)


def test_narrower_dtype_rounds_the_input_first(device):
    x = torch.tensor([256.0, 257.0], device=device)  # equal in bfloat16
    assert softmax(x, 0, torch.bfloat16).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "view",
    [lambda x: (x, 1), lambda x: (x[:, :-1], 2), lambda x: (x.transpose(0, 2), 0), lambda x: (x.mT, 2)],
)
def test_middle_dims_slices_and_transposes_are_not_copied(plans, device, op, view):
    assert compare_with_pytorch(op, view(torch.randn(3, 20, 48, device=device))) == []
    assert [plan.problem.copied for plan in plans] == [()] * 4


def test_second_backward_gives_the_same_gradient(plans, device, op):
    x = torch.randn(3, 50, device=device, requires_grad=True)
    y, upstream = both(op)[0](x, -1), torch.randn(3, 50, device=device)
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert [plan.backward for plan in plans] == [False, True, True]


def test_gradient_of_a_gradient_matches_pytorch(device, op):
    x, weights = torch.randn(3, 50, device=device, requires_grad=True), torch.randn(3, 50, device=device)

    def second_order(function):
        (gradient,) = torch.autograd.grad((function(x, -1) * weights).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    assert_close(*map(second_order, both(op)))


def test_changing_the_saved_output_is_an_error_as_in_pytorch(device):
    y = softmax(torch.randn(3, 5, device=device, requires_grad=True), -1)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_none_is_wanted(device, mode):
    x = torch.nn.Parameter(torch.randn(3, 5, device=device))
    with mode():
        y = softmax(x, -1)
    assert not y.requires_grad
    assert_close(y, torch.softmax(x.detach(), -1))


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_autocast_gives_pytorchs_dtype(device, op, dtype):
    x = torch.randn(3, 40, dtype=torch.bfloat16, device=device)
    ours, theirs = both(op)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(ours(x, -1, dtype=dtype), theirs(x, -1, dtype=dtype), rtol=0.02, atol=0.02)


def test_other_spellings_of_the_arguments_work_as_in_pytorch(device):
    x = torch.randn(2, 3, 4, device=device)
    assert_close(softmax(input=x, dim=np.int64(1)), torch.softmax(x, 1))
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        assert_close(softmax(x), torch.softmax(x, 0))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dim", [1.0, True, "1", [1]])
def test_a_warm_plan_does_not_let_a_bad_dim_through(device, dim):
    x = torch.randn(2, 3, device=device)
    softmax(x, 1)
    with pytest.raises(Exception) as expected:  # noqa: PT011 - whatever this torch raises
        torch.softmax(x, dim)
    with pytest.raises(expected.type):
        softmax(x, dim)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_dim_out_of_range_has_pytorchs_message(device, shape):
    messages = []
    for function in both("softmax"):
        with pytest.raises(IndexError) as caught:
            function(torch.zeros(shape, device=device), 2)
        messages.append(str(caught.value).splitlines()[0])
    assert messages[0] == messages[1]


@pytest.mark.parametrize("value", [[1.0, 2.0], None])
def test_non_tensor_raises_a_type_error(device, value):
    with pytest.raises(TypeError, match="Tensor"):
        softmax(value, 0)


def test_a_warm_plan_is_not_used_for_a_misaligned_twin(plans, device):
    values = torch.randn(2 * 1024 + 1, device=device)
    for x in values[:-1].view(2, 1024), values[1:].view(2, 1024):
        assert_close(softmax(x, -1), torch.softmax(x, -1))
    assert [plan.launch.tensor("x").aligned for plan in plans] == [True, False]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.double(),
        lambda x: x.to("meta"),
        lambda x: x._neg_view(),
        lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    ],
    ids=["float64", "meta", "negated view", "zero tensor"],
)
def test_what_no_kernel_can_read_goes_to_the_reference(device, make):
    plain = torch.randn(2, 5, device=device)
    softmax(plain, -1)  # warms the plan of its twin
    x = make(plain)
    with pytest.raises(kernport.NoKernelError):
        softmax(x, -1)
    with kernport.strict(False), observe() as plans:
        assert_close(softmax(x, -1), torch.softmax(x, -1))
    assert [plan.backend for plan in plans] == ["reference"]


def test_nested_tensor_goes_to_the_reference(device):
    parts = [torch.randn(2, 5, device=device), torch.randn(3, 5, device=device)]
    with kernport.strict(False):
        y = softmax(torch.nested.nested_tensor(parts, layout=torch.jagged), -1)
    assert_close(list(y.unbind()), [torch.softmax(part, -1) for part in parts])


def test_reference_path_passes_gradcheck(op):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    function = getattr(kernport.ops, op)
    assert torch.autograd.gradcheck(function, (x, 0), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, (x, 0))


def test_ops_can_be_pickled():
    assert pickle.loads(pickle.dumps(softmax)) is softmax
