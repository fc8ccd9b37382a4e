"""upsample_nearest2d and upsample_bicubic2d_aa: PyTorch's pixels, layouts and special values."""

import pytest
import torch
import torch.nn.functional as F

import kernport
from kernport.testing.comparison import compare_with_pytorch
from upsampling_calls import BICUBIC, NEAREST, OPS, pytorchs, with_gradient

MODES = {NEAREST: {"mode": "nearest"}, BICUBIC: {"mode": "bicubic", "antialias": True}}


@pytest.fixture(params=OPS)
def op(request):
    return request.param


def stages_on_kernels(plans):
    return [(plan.op, plan.backward) for plan in plans if plan.kernel]


def test_nearest_repeats_each_pixel_and_sums_its_gradient(device):
    x = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]], device=device, requires_grad=True)
    y = kernport.ops.upsample_nearest2d(x, (3, 4))
    y.sum().backward()
    assert y.tolist() == [[[[1, 1, 2, 2], [1, 1, 2, 2], [3, 3, 4, 4]]]]
    assert x.grad.tolist() == [[[[4, 4], [2, 2]]]]


@pytest.mark.parametrize(
    ("sizes", "output_size", "scales"),
    [
        pytest.param((2, 26), (82, 22), (), id="float32 rounds below a whole number"),
        pytest.param((14, 6), (46, 74), (), id="the inverse scale rounds otherwise"),
        pytest.param((4, 4), (4, 8), (1.2, 2.2), id="kept and doubled sides with other scales"),
        pytest.param((4, 61), (8, 122), (2.2, 2.01), id="those, in a larger result"),
        pytest.param((3, 4), (7, 9), (1.0, 3.0), id="scales that run off the end, and short of it"),
        pytest.param((3, 4), (5, 7), (0.0, -1.0), id="scales that stand for none"),
        pytest.param((2, 3), (6, 24), (), id="three and eight times"),
        pytest.param((5, 8), (5, 8), (), id="the same size"),
    ],
)
def test_nearest_picks_the_very_pixels_that_pytorch_picks(device, sizes, output_size, scales):
    x = torch.randn(1, 1, *sizes, device=device)
    actual = with_gradient(kernport.ops.upsample_nearest2d, x, output_size, *scales)
    torch.testing.assert_close(
        actual, with_gradient(pytorchs(NEAREST), x, output_size, *scales), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(((2, 3), False), id="a band longer than a table's tile"),
        pytest.param(((1, 9), True), id="aligned corners of one pixel"),
        pytest.param(((3, 8), False, 1.7, 0.2), id="scales that run off the end"),
        pytest.param(((9, 12), False, 1.1, 1.05), id="the same size with other scales"),
    ],
)
def test_bicubic_is_as_accurate_as_pytorch(device, arguments):
    assert compare_with_pytorch(BICUBIC, (torch.randn(1, 2, 9, 12, device=device), *arguments)) == []


def test_bicubic_filters_the_height_of_a_result_that_is_one_pixel_wide(device):
    """PyTorch's CPU kernel repeats the first line there, so the transposed image is the judge."""
    x = torch.randn(1, 2, 9, 3, device=device)
    torch.testing.assert_close(
        kernport.ops.upsample_bicubic2d_aa(x, (7, 1)), pytorchs(BICUBIC)(x.mT, (1, 7)).mT
    )


@pytest.mark.parametrize("size", [(13, 7), (8, 20)])
def test_special_values_reach_only_what_they_reach_in_pytorch(op, device, size):
    x, upstream = torch.randn(1, 2, 8, 16, device=device), torch.randn(1, 2, *size, device=device)
    for tensor in x, upstream:
        tensor[0, 0, 3, 0], tensor[0, 1, -1, -1], tensor[0, 1, 0, 2] = torch.nan, torch.inf, -torch.inf
    actual = with_gradient(getattr(kernport.ops, op), x, size, upstream=upstream)
    expected = with_gradient(pytorchs(op), x, size, upstream=upstream)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    "lay_out",
    [
        pytest.param(lambda x: x.contiguous(memory_format=torch.channels_last), id="channels-last"),
        pytest.param(lambda x: x.contiguous(memory_format=torch.channels_last)[:, :4, 1:], id="with gaps"),
        pytest.param(lambda x: x[:, :1].to(memory_format=torch.channels_last), id="one channel"),
        pytest.param(lambda x: x.transpose(2, 3), id="transposed"),
        pytest.param(lambda x: x[:, :1, :1].expand_as(x), id="expanded"),
    ],
)
def test_result_is_laid_out_as_pytorchs(op, device, lay_out):
    x = lay_out(torch.randn(2, 8, 4, 4, device=device))
    torch.testing.assert_close(
        getattr(kernport.ops, op)(x, (6, 6)), pytorchs(op)(x, (6, 6)), check_stride=True
    )


@pytest.mark.parametrize("channels", [3, 8])
def test_channels_last_gradient_stays_so(op, device, channels):
    x = torch.randn(2, channels, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    _, gradient = with_gradient(getattr(kernport.ops, op), x, (4, 4))
    assert gradient.stride() == x.stride()
    torch.testing.assert_close(gradient, with_gradient(pytorchs(op), x, (4, 4))[1])


def test_half_precision_gradient_accumulates_in_float32(device):
    x = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    kernport.ops.upsample_nearest2d(x, (36, 8)).sum().backward()
    assert x.grad.item() == 288


@pytest.mark.parametrize("target", [{"size": (7, 7)}, {"scale_factor": 1.7}])
def test_enable_sends_upsample_and_its_gradient_to_kernels(op, device, plans, target):
    x = torch.randn(1, 2, 4, 4, device=device)
    expected = with_gradient(F.interpolate, x, **target, **MODES[op])
    with kernport.enable(op):
        layer = torch.nn.Upsample(**target) if op == NEAREST else None
        actual = with_gradient(layer or (lambda x: F.interpolate(x, **target, **MODES[op])), x)
    assert stages_on_kernels(plans) == [(op, False), (op, True)]
    torch.testing.assert_close(actual, expected)


def test_enable_leaves_pytorch_its_own_errors(device):
    x = torch.randn(1, 2, 4, 4, device=device)
    with kernport.enable(NEAREST):
        with pytest.raises(RuntimeError, match="exactly one of output_size and scale_factors"):
            torch.ops.aten.upsample_nearest2d.vec(x, [8, 8], [2.0, 2.0])
        with pytest.raises(RuntimeError, match="sizes should be greater than 0"):
            F.interpolate(x, scale_factor=0.1)


def test_gradient_of_the_gradient_is_the_forward(op, device):
    x, upstream = (torch.randn(1, 2, side, side, device=device, requires_grad=True) for side in (3, 5))
    y = getattr(kernport.ops, op)(x, (5, 5))
    (gradient,) = torch.autograd.grad(y, x, upstream, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gradient, upstream, x)[0], y)


def test_grid_stride_loop_covers_a_limited_grid(op):
    x = torch.randn(2, 3, 9, 9)
    with kernport.simulate("ascend910b", cores=2, on_chip_bytes=2**15), kernport.strict():
        assert kernport.explain(op, x, (11, 11)).forward.grids[0] == (2,)
        actual = with_gradient(getattr(kernport.ops, op), x, (11, 11))
    torch.testing.assert_close(actual, with_gradient(pytorchs(op), x, (11, 11)))
