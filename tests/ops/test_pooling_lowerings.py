"""PyTorch's own pooling functions, on a device with no operator library."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from kernport.testing import observe

aten = torch.ops.aten
IMAGES, VOLUMES = (2, 4, 7, 6), (1, 2, 5, 4, 6)

CALLS = {
    "max_pool1d": ((2, 3, 9), lambda x: F.max_pool1d(x, 3, 2, 1)),
    "avg_pool1d": ((3, 9), lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False)),
    "adaptive_avg_pool1d": ((2, 3, 9), lambda x: F.adaptive_avg_pool1d(x, 4)),
    "max_pool2d": (IMAGES, lambda x: F.max_pool2d(x, 2)),
    "max_pool2d with indices": (IMAGES, lambda x: F.max_pool2d(x, 3, 2, 1, (2, 1), True, True)),
    "max_pool2d, no batch dim": (IMAGES[1:], lambda x: F.max_pool2d(x, 3, 1)),
    "avg_pool2d": (IMAGES, lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    "adaptive_avg_pool2d": (IMAGES, lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
    "avg_pool3d": (VOLUMES, lambda x: F.avg_pool3d(x, (3, 2, 3), 2, 1, True, False)),
    "avg_pool3d with a divisor": (VOLUMES[1:], lambda x: F.avg_pool3d(x, 2, divisor_override=3)),
    "adaptive_avg_pool3d": (VOLUMES, lambda x: F.adaptive_avg_pool3d(x, (2, 3, 4))),
}


def results(function, x):
    x = x.detach().requires_grad_()
    outputs = function(x)
    y, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = (torch.arange(y.numel()).view(y.shape) % 7).to(y)
    return y.detach(), *others, *torch.autograd.grad(y, x, upstream)


def assert_as_on_the_cpu(function, x, device):
    actual, expected = results(function, x.to(device)), results(function, x)
    torch.testing.assert_close([tensor.cpu() for tensor in actual], list(expected))
    assert [tensor.stride() for tensor in actual] == [tensor.stride() for tensor in expected]


@pytest.mark.parametrize("name", CALLS)
def test_forward_and_backward_run_on_the_pooling_kernels(served, name):
    shape, function = CALLS[name]
    with observe() as plans, torch.autograd.set_multithreading_enabled(False):  # to observe the backward
        assert_as_on_the_cpu(function, torch.randn(shape), served)
    assert {plan.backward for plan in plans if plan.kernel and "pool2d" in plan.op} == {False, True}


@pytest.mark.parametrize("bare", ["h100"], indirect=True)
@pytest.mark.parametrize("name", [name for name, (shape, _) in CALLS.items() if shape == IMAGES])
def test_channels_last_results_have_atens_strides(served, name):
    x = torch.randn(IMAGES).contiguous(memory_format=torch.channels_last)
    assert_as_on_the_cpu(CALLS[name][1], x, served)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        pytest.param(VOLUMES, partial(F.max_pool3d, kernel_size=3, stride=2, padding=1), id="max_pool3d"),
        pytest.param(IMAGES, partial(F.adaptive_max_pool2d, output_size=(7, 3)), id="adaptive_max_pool2d"),
        pytest.param(VOLUMES, partial(F.adaptive_max_pool3d, output_size=1), id="adaptive_max_pool3d"),
        pytest.param((0, 2, 4, 4), partial(F.max_pool2d, kernel_size=2), id="no images"),
    ],
)
def test_pools_that_need_no_pooling_kernel_have_a_backward(served, shape, function):
    assert_as_on_the_cpu(function, torch.randn(shape), served)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.max_pool2d(x, 3, 1, 2), "pad should be"),
        (lambda x: F.avg_pool2d(x, 9), "Output size is too small"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "divisor must be not zero"),
        (lambda x: aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None), r"\[2, 4, 3, 3\]"),
        (lambda x: aten.max_pool2d_with_indices_backward(x, x, [1], [1], [0], [1], False, x), "indices"),
        (lambda x: aten._adaptive_avg_pool2d_backward(x[:1], x), "grad_output"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_cause(served, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(IMAGES).to(served))
