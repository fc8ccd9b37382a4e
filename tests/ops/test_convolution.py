"""What conv2d promises beyond its samples."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.explanation import explain_on
from kernport.launch.binding import list_bindings, load_nothing
from kernport.testing import compare_with_pytorch, observe

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
NCHW, NHWC = torch.contiguous_format, torch.channels_last


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def meta(*shape, dtype=torch.bfloat16, layout=NCHW):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout, requires_grad=True)


def planned(*args, device="h100", **options):
    with kernport.simulate(device):
        return explain_on(torch.device("cpu"), "conv2d", *args, options, load=load_nothing)


def launches(plan):
    return [binding.function.fn.__name__ for binding in list_bindings(plan.launch, plan.config)]


@settings(max_examples=25)
@given(
    pairs(1, 7), pairs(1, 3), pairs(1, 4), pairs(0, 3), pairs(1, 3), st.sampled_from([NCHW, NHWC]),
    st.sampled_from([(1, 3, 2), (2, 5, 3), (3, 1, 1), (2, 1, 3), (2, 1, 9), (1, 8, 1)]),
)  # fmt: skip
def test_any_geometry_matches_pytorch(device, size, taps, stride, padding, dilation, layout, widths):
    axes = zip(size, taps, padding, dilation, strict=True)
    assume(all(length + 2 * pad > gap * (count - 1) for length, count, pad, gap in axes))
    groups, channels, filters = widths
    x = torch.randn(2, groups * channels, *size, device=device).to(memory_format=layout)
    weight = torch.randn(groups * filters, channels, *taps, device=device)
    assert compare_with_pytorch("conv2d", (x, weight, None, stride, padding, dilation, groups)) == []


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((1, 2, 5, 6), (3, 2, 2, 4), {"padding": "same"}),
        ((2, 8, 7, 8), (4, 8, 1, 1), {"stride": 2}),
        ((1, 2, 2, 12), (2, 1, 1, 11), {"padding": (0, 5), "groups": 2}),
    ],
    ids=["same with an even window", "a stride that skips pixels", "a long depthwise window"],
)
def test_window_matches_pytorch(device, shape, filters, options):
    x, weight = torch.randn(shape, device=device), torch.randn(filters, device=device)
    assert compare_with_pytorch("conv2d", (x, weight, options)) == []


@pytest.mark.parametrize(("shape", "taps"), [((32, 128, 1, 2), (1, 2)), ((1, 64, 8, 32), (2, 1))])
def test_tma_boxes_across_the_batch_and_within_an_image_match_pytorch(shape, taps):
    x, weight = torch.randn(shape).half(), torch.randn(64, shape[1], *taps).half() / 8
    with kernport.simulate("h100"), kernport.strict(), observe() as plans:
        assert compare_with_pytorch("conv2d", (x, weight, {"padding": "same"})) == []
    assert {plan.kernel for plan in plans} == {"conv2d_boxes", "conv2d_backward_boxes"}


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(("x_layout", "weight_layout"), [(NCHW, NCHW), (NHWC, NCHW), (NCHW, NHWC)])
def test_results_have_pytorchs_layout(device, x_layout, weight_layout, groups):
    x = torch.randn(2, 4, 4, 5, device=device).to(memory_format=x_layout).requires_grad_()
    weight = torch.randn(4, 4 // groups, 2, 2, device=device).to(memory_format=weight_layout)
    outputs = [function(x, weight, groups=groups) for function in (ops.conv2d, F.conv2d)]
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in outputs]
    for ours, theirs in outputs, gradients:
        assert_close(ours, theirs, check_stride=True, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("groups", [1, 4])
def test_sliced_and_broadcast_tensors_match_pytorch(device, groups):
    x = torch.randn(2, 9, 6, 10, device=device)[:, 1::2, 1:, ::2].transpose(2, 3)
    weight = torch.randn(4, 4 // groups, 1, 4, device=device)[..., ::2].expand(-1, -1, 3, -1)
    bias = torch.randn(1, device=device).expand(4)
    assert compare_with_pytorch("conv2d", (x, weight, bias, {"groups": groups})) == []


@pytest.mark.parametrize("wanted", ["input", "weight", "bias"])
def test_one_gradient_alone_is_right(device, wanted):
    tensors = [torch.randn(shape, device=device) for shape in ((1, 4, 4, 4), (3, 4, 3, 3), (3,))]
    assert compare_with_pytorch("conv2d", tensors, frozen={"input", "weight", "bias"} - {wanted}) == []


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (3, 2), (1, 2)])
def test_nan_reaches_only_the_windows_that_hold_it(device, channels, groups):
    x = torch.ones(2, channels * groups, 4, 4, device=device)
    x[0, -1, -1, -1] = torch.nan
    y = ops.conv2d(x, torch.ones(groups, channels, 3, 3, device=device), padding=1, groups=groups)
    assert y.isnan().nonzero().tolist() == [[0, groups - 1, row, col] for row in (2, 3) for col in (2, 3)]


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (3, 2), (1, 2)])
def test_infinite_pixel_stays_infinite_in_the_result_and_the_weights_gradient(device, channels, groups):
    x = torch.ones(2, channels * groups, 4, 4, device=device)
    x[0, -1, -1, -1] = torch.inf
    weight = torch.ones(groups, channels, 3, 3, device=device, requires_grad=True)
    y = ops.conv2d(x, weight, padding=1, groups=groups)
    (gradient,) = torch.autograd.grad(y.sum(), weight)
    for values, corner in (y, y[0, -1, 2:, 2:]), (gradient, gradient[-1, -1, 1:, 1:]):
        assert (corner.isposinf().sum().item(), (~values.isfinite()).sum().item()) == (4, 4)


def test_half_precision_accumulates_in_float32(device):
    x = torch.ones(1, 1024, 1, 1, dtype=torch.bfloat16, device=device)
    assert ops.conv2d(x, x).item() == 1024


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"padding": "same"}])
def test_gradients_can_be_differentiated(device, options):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 4, 5), (3, 2, 2, 2)))

    def penalty_gradients(function):
        first = torch.autograd.grad(
            function(x, weight, **options).sin().sum(), (x, weight), create_graph=True
        )
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), (x, weight))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(penalty_gradients(ops.conv2d), penalty_gradients(F.conv2d), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"padding": -1},
        {"padding": "full"},
        {"dilation": (1, 1, 1)},
        {"groups": 3},
        {"stride": 1.5},
    ],
    ids=str,
)
def test_bad_option_raises_pytorchs_error_before_any_launch(plans, device, options):
    x, weight = torch.randn(1, 4, 5, 5, device=device), torch.randn(2, 4, 3, 3, device=device)
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        F.conv2d(x, weight, **options)
    with pytest.raises(theirs.type) as ours:
        ops.conv2d(x, weight, **options)
    assert (str(ours.value)[:40], plans) == (str(theirs.value)[:40], [])


@pytest.mark.parametrize("padding", [1, "same"])
def test_enable_sends_a_module_and_its_gradients_to_the_kernels(plans, device, padding):
    module = torch.nn.Conv2d(3, 4, 3, padding=padding, device=device)
    x = torch.randn(1, 3, 4, 4, device=device, requires_grad=True)

    def results():
        y = module(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, *module.parameters()))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = results()
        with kernport.enable("conv2d"):
            assert_close(results(), expected)
    assert [plan.kernel for plan in plans] == ["conv2d_implicit", "conv2d_backward_implicit"]


def test_enable_leaves_other_convolutions_to_pytorch(plans, device):
    x = torch.ones(1, 1, 2, 2, device=device)
    with kernport.enable("conv2d"):
        outputs = F.conv_transpose2d(x, x), F.conv1d(x[0], x[0]), F.conv3d(x[None], x[None])
    assert ([y.sum().item() for y in outputs], plans) == ([16, 4, 4], [])


@pytest.mark.parametrize(
    ("taps", "layout", "expected"),
    [(3, NHWC, ["igemm_fprop"]), (1, NCHW, ["igemm_fprop"]), (3, NCHW, ["pack", "pack", "igemm_fprop"])],
)
def test_only_nchw_images_that_taps_shift_are_packed(taps, layout, expected):
    x, weight = meta(8, 96, 28, 28, layout=layout), meta(96, 96, taps, taps, layout=layout)
    with kernport.strict():
        assert launches(planned(x, weight, padding=taps // 2).forward) == expected


@pytest.mark.parametrize("layout", [NCHW, NHWC])
def test_call_left_to_pytorch_is_one_convolution_each_way_and_no_further_copy(layout):
    x, weight = (torch.randn(size, 4, 3, 3).to(memory_format=layout).requires_grad_() for size in (2, 5))

    def counts(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = function(x, weight, padding=1)
            torch.autograd.grad(y, (x, weight), y.detach())
        names = [event.name for event in profile.events()]
        return [names.count(f"aten::{name}") for name in ("convolution", "convolution_backward", "copy_")]

    with kernport.use_backend("reference"):
        assert counts(ops.conv2d) == counts(F.conv2d)
