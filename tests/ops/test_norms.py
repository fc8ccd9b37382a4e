"""layer_norm, rms_norm and add_rms_norm, beyond their conformance samples."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kernport
from kernport.ops import add_rms_norm, layer_norm, rms_norm
from kernport.testing import compare_with_pytorch, observe

BF16, F32 = torch.bfloat16, torch.float32


def test_stride_zero_gradient(device):
    x = torch.tensor([1.0, 2, 3, 4], device=device, requires_grad=True)
    rms_norm(x, [4], torch.ones(4, device=device)).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.243432, 0.121716, 0, -0.121716], abs=1e-6)


def test_row_of_one_element_has_no_gradient_at_all(device):
    x, upstream = torch.randn(50, 1, device=device, requires_grad=True), torch.randn(50, 1, device=device)
    y = layer_norm(x, [1], torch.tensor([7.3], device=device))
    assert torch.autograd.grad(y, x, upstream)[0].tolist() == [[0]] * 50


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [7, 1000, 12_345, 40_001])
def test_constant_row_gives_exactly_the_bias(device, width, dtype):
    x = (1 + torch.rand(3, 1, device=device)).to(dtype).expand(3, width).contiguous()
    bias = torch.randn(width, device=device).to(dtype) / 1000
    assert torch.equal(layer_norm(x, [width], torch.ones_like(bias), bias), bias.expand_as(x))


def test_very_wide_row(plans, device):
    x = torch.ones(1, 65537, device=device)
    x[0, -1] = 257
    y = layer_norm(x, [65537])
    assert [y[0, 0].item(), y[0, -1].item()] == pytest.approx([-1 / 256, 256], rel=2e-5)
    assert plans[0].kernel == "layer_norm_looped"


def test_empty_batch_gives_zero_parameter_gradients(device):
    weight, bias = torch.ones(2, 8, device=device, requires_grad=True)
    gradients = torch.autograd.grad(
        layer_norm(torch.ones(0, 8, device=device), [8], weight, bias).sum(), [weight, bias]
    )
    assert [gradient.tolist() for gradient in gradients] == [[0] * 8] * 2


def test_gradient_shared_with_a_residual_branch_stays_intact(device):
    x = torch.randn(5, 64, device=device, requires_grad=True)
    weight, upstream = torch.randn(64, device=device), torch.randn(5, 64, device=device)
    before = upstream.clone()
    ours, theirs = (torch.autograd.grad(x + f(x, [64], weight), x, upstream) for f in (rms_norm, F.rms_norm))
    assert_close((ours, upstream), (theirs, before))


def test_input_and_residual_get_gradients_that_do_not_share_memory(device):
    x, residual = (torch.randn(3, 16, device=device, requires_grad=True) for _ in range(2))
    add_rms_norm(x, residual)[0].square().sum().backward()
    expected = x.grad.clone()
    x.grad.zero_()
    assert_close(residual.grad, expected, rtol=0, atol=0)


def test_sum_is_rounded_before_it_is_normalized(device):
    x, residual, weight = torch.randn(3, 5, 96, dtype=BF16, device=device)
    normed, added = add_rms_norm(x, residual, weight[0], 1e-6)
    assert_close(
        (normed, added), (rms_norm(x + residual, [96], weight[0], 1e-6), x + residual), rtol=0, atol=0
    )


def test_offset_is_added_in_float32_as_gemma_does(device):
    x = torch.randn(9, 64, dtype=BF16, device=device)
    weight = torch.full([64], 0.003, dtype=BF16, device=device)  # 1 + this rounds to 1 in bfloat16
    gemma = (F.rms_norm(x.float(), [64], eps=1e-6) * (1 + weight.float())).bfloat16()
    ours = rms_norm(x, [64], weight, 1e-6, weight_offset=1.0)
    assert (ours != gemma).sum() <= 2 < (rms_norm(x, [64], 1 + weight, 1e-6) != gemma).sum()


def test_float32_parameters_of_a_half_input_get_float32_digits(device):
    x, upstream = torch.randn(2, 300, 96, dtype=BF16, device=device)
    parameters = [torch.randn(96, device=device, requires_grad=True) for _ in range(2)]
    ours = torch.autograd.grad(layer_norm(x, [96], *parameters), parameters, upstream)
    theirs = torch.autograd.grad(F.layer_norm(x.float(), [96], *parameters), parameters, upstream.float())
    assert_close(ours, theirs, rtol=1e-5, atol=2e-5)


def test_frozen_parameters_cost_no_second_launch(plans, device):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    for learns in False, True:
        rms_norm(x, [64], torch.ones(64, device=device, requires_grad=learns)).sum().backward()
    assert [len(plan.grids) for plan in plans if plan.backward] == [1, 2]


def test_heads_of_a_fused_projection_are_read_in_place(device):
    heads = torch.randn(2, 5, 12, 64, device=device)[:, :, :8]
    assert kernport.explain("rms_norm", heads, [64]).forward.problem.copied == ()


@pytest.mark.parametrize(
    ("chip", "width", "dtype", "schedule", "rereads"),
    [
        ("h100", 9000, BF16, "resident", False),
        ("h100", 16383, F32, "resident", True),
        ("h100", 20000, F32, "looped", None),
        ("mi300x", 7000, BF16, "tiled", None),
        ("mlu590", 700, BF16, "row_loop", None),
        ("mlu590", 40000, F32, "looped", None),
    ],
)
def test_each_backward_accumulates_over_several_tiles_and_groups(chip, width, dtype, schedule, rereads):
    x, (weight, bias) = torch.randn(2, 4, width, dtype=dtype)[:, 1:], torch.randn(2, width, dtype=dtype)
    with kernport.simulate(chip, cores=2), kernport.strict(), observe() as plans:
        assert compare_with_pytorch("layer_norm", (x, [width], weight, bias)) == []
    assert (plans[1].kernel, plans[1].config.meta.get("REREADS")) == (
        f"layer_norm_backward_{schedule}",
        rereads,
    )


@settings(max_examples=25)
@given(
    chip=st.sampled_from(["h100", "mi300x", "mlu590"]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(8, 700)),
    on_chip_bytes=st.sampled_from([2**13, 2**16, 2**19]),
    cores=st.integers(1, 5),
    dtype=st.sampled_from([F32, torch.float16, BF16]),
    padding=st.integers(0, 9),
)
def test_any_shape_matches_pytorch_on_any_chip(chip, shape, on_chip_bytes, cores, dtype, padding):
    torch.manual_seed(0)
    *batch, width = shape
    x, residual = torch.randn(2, *batch, width + padding, dtype=dtype)[..., padding:]
    weight = torch.randn(width, dtype=dtype)
    with (
        kernport.simulate(chip, cores=cores, on_chip_bytes=on_chip_bytes, max_grid=(16, 1, 1)),
        kernport.strict(),
    ):
        assert compare_with_pytorch("layer_norm", (x, [width], weight, weight + 1)) == []
        assert compare_with_pytorch("add_rms_norm", (x, residual, weight)) == []
