"""What only a real GPU shows of conv2d: its pipelines, TF32, large tensors and graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernport import ops

pytestmark = pytest.mark.gpu
BF16, NHWC = torch.bfloat16, torch.channels_last


def small_integers(*shape, device, dtype=BF16):
    """Their sums are exact in float32, so that one stale or missing term shows."""
    return torch.randint(-2, 3, shape, device=device, dtype=dtype)


def results(function, tensors, upstream, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves, **options)
    return output.detach(), *torch.autograd.grad(output, leaves, upstream)


def in_float64(tensors, upstream, **options):
    return results(F.conv2d, [tensor.double() for tensor in tensors], upstream.double(), **options)


@pytest.mark.parametrize(
    ("shape", "filters", "layout", "options", "kernel"),
    [
        ((64, 256, 14, 14), (256, 256, 3, 3), NHWC, {"padding": 1}, "boxes"),
        ((9, 128, 55, 56), (192, 128, 3, 3), torch.contiguous_format, {"padding": 1}, "boxes"),
        ((13, 80, 45, 38), (144, 40, 3, 5), NHWC, {"stride": 2, "padding": (1, 3), "groups": 2}, "implicit"),
        ((11, 72, 37, 41), (72, 1, 3, 3), NHWC, {"padding": 2, "dilation": 2, "groups": 72}, "depthwise"),
    ],
)
def test_large_convolution_is_exact_every_time(plans, device, shape, filters, layout, options, kernel):
    tensors = [small_integers(*sizes, device=device).to(memory_format=layout) for sizes in (shape, filters)]
    y = F.conv2d(*tensors, **options)
    upstream = torch.empty_like(y).copy_(small_integers(*y.shape, device=device))
    expected = [tensor.round().to(BF16) for tensor in in_float64(tensors, upstream, **options)]
    for _ in range(20):
        assert_close(results(ops.conv2d, tensors, upstream, **options), expected, rtol=0, atol=0)
    if kernel == "boxes" and torch.cuda.get_device_capability() != (9, 0):
        kernel = "implicit"
    assert {plan.kernel for plan in plans} == {f"conv2d_{kernel}", f"conv2d_backward_{kernel}"}


@pytest.mark.parametrize(("allowed", "least", "most"), [(True, 1e-4, 4e-4), (False, 0, 1e-6)])
def test_float32_follows_cudnns_tf32_setting(device, allowed, least, most):
    x, weight = torch.randn(8, 32, 20, 20, device=device), torch.randn(64, 32, 3, 3, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        y = ops.conv2d(x, weight)
    exact = F.conv2d(x.double(), weight.double())
    assert least <= (y - exact).norm() / exact.norm() <= most


def test_graph_replays_on_new_values(device):
    x = small_integers(64, 256, 14, 14, device=device).to(memory_format=NHWC)
    weight = small_integers(256, 256, 3, 3, device=device)
    ops.conv2d(x, weight, padding=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.conv2d(x, weight, padding=1)
    for tensor in x, weight:
        tensor.copy_(small_integers(*tensor.shape, device=device))
    graph.replay()
    assert torch.equal(y, F.conv2d(x.double(), weight.double(), padding=1).round().to(BF16))


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_last_image_past_two_billion_elements_is_right(device):
    x, weight = small_integers(130, 16, 1024, 1024, device=device), small_integers(8, 16, 3, 3, device=device)
    upstream, options = x.new_zeros(130, 8, 512, 512), {"stride": 2, "padding": 1}
    upstream[-1:] = small_integers(1, 8, 512, 512, device=device)
    y, dx, dweight = results(ops.conv2d, (x, weight), upstream, **options)
    expected = [tensor.round().to(BF16) for tensor in in_float64((x[-1:], weight), upstream[-1:], **options)]
    assert_close([y[-1:], dx[-1:], dweight], expected, rtol=0, atol=0)
