"""The pooling ops: PyTorch's windows, ties, layouts and special values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import kernport
from kernport import ops
from kernport.testing import observe
from kernport.testing.comparison import compare_with_pytorch

INF, NAN = math.inf, math.nan
FORMATS = torch.contiguous_format, torch.channels_last


def results(function, x, *args):
    """The outputs and the gradient. Whole upstream values make the sums exact in any order."""
    x = x.detach().requires_grad_()
    outputs = function(x, *args)
    y, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = torch.empty_like(y).copy_(torch.arange(y.numel()).view(y.shape) % 23 + 1)
    return y, *others, *torch.autograd.grad(y, x, upstream)


def formats_of(tensor):
    return [tensor.is_contiguous(memory_format=memory_format) for memory_format in FORMATS]


def assert_as_on_the_cpu(op, x, *args):
    """PyTorch's CUDA kernels differ from its CPU's for windows of only -inf. Returns the kernels that ran."""
    with observe() as plans:
        actual = results(getattr(ops, op), x, *args)
    expected = results(getattr(F, op), x.cpu(), *args)
    torch.testing.assert_close(
        actual, expected, equal_nan=True, check_device=False, msg=lambda m: f"{args} {m}"
    )
    assert [formats_of(y) for y in actual[:-1]] == [formats_of(y) for y in expected[:-1]]
    assert formats_of(actual[-1]) == formats_of(x)
    return [plan.kernel for plan in plans]


def test_first_of_equal_maxima_and_last_nan_get_the_gradient(device):
    rows = [[1, 3, NAN, 0, -INF, -INF], [3, 2, NAN, INF, -INF, -INF]]
    x = torch.tensor([rows], device=device)
    y, indices, dx = results(ops.max_pool2d, x, 2, 2, 0, 1, False, True)
    torch.testing.assert_close(y.cpu(), torch.tensor([[[3, NAN, -INF]]]), equal_nan=True)
    assert indices.tolist() == [[[1, 8, 4]]]
    assert (
        dx.tolist() == results(ops.max_pool2d, x, 2)[1].tolist() == [[[0, 1, 0, 0, 3, 0], [0, 0, 2, 0, 0, 0]]]
    )


def test_infinite_upstream_gradient_reaches_only_its_own_window(device):
    x = torch.tensor([[[1.0, 0, 2, 0, 0, 3]]], device=device, requires_grad=True)
    upstream = torch.tensor([[[INF, 6, 2]]], device=device)
    gradients = [torch.autograd.grad(f(x, (1, 2)), x, upstream)[0] for f in (ops.max_pool2d, ops.avg_pool2d)]
    assert [dx.flatten().tolist() for dx in gradients] == [[INF, 0, 6, 0, 0, 2], [INF, INF, 3, 3, 1, 1]]


def random_call(op, draw, device):
    sizes = [draw.randint(1, 2), draw.choice([1, 3, 4, 8]), draw.randint(1, 9), draw.choice([2, 5, 16, 27])]
    x = torch.randn(sizes).round().to(device).contiguous(memory_format=draw.choice(FORMATS))
    if op == "adaptive_avg_pool2d":
        return x, (draw.randint(1, 7), draw.choice([1, 2, 3, 11]))
    kernel = [draw.randint(1, size) for size in sizes[2:]]
    if draw.random() < 0.6:
        kernel = [min(taps, draw.randint(2, 4)) for taps in kernel]
    stride = [
        draw.choice([1, 2, 3, taps]) if taps < 5 else draw.randint(taps // 2, taps + 1) for taps in kernel
    ]
    window, flags = (
        (kernel, stride, [draw.randint(0, taps // 2) for taps in kernel]),
        draw.choices([False, True], k=2),
    )
    if op == "avg_pool2d":
        return x, *window, *flags, draw.choice([None, None, 3])
    dilation = [
        2 if 2 * taps <= size and draw.random() < 0.3 else 1
        for taps, size in zip(kernel, sizes[2:], strict=True)
    ]
    return x.masked_fill(x < -1, -INF).masked_fill_(x > 2, NAN), *window, dilation, *flags


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", ["max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"])
def test_random_windows_give_pytorchs_values_and_layouts(device, op, count):
    draw = random.Random(count)
    kernels = {
        name for _ in range(count) for name in assert_as_on_the_cpu(op, *random_call(op, draw, device))
    }
    assert kernels >= {f"{op}_gathered", f"{op}_backward_gathered"}


@pytest.mark.parametrize(("window", "kept"), [((16, 16), torch.uint8), ((16, 17), torch.int64)])
def test_backward_keeps_one_byte_a_window_while_that_tells_its_pixels_apart(device, window, kept):
    x = torch.randn(1, 1, 19, 26, device=device, requires_grad=True)
    y = ops.max_pool2d(x, window, 8)
    assert [saved.dtype for saved in y.grad_fn.saved_tensors] == [kept]
    assert_as_on_the_cpu("max_pool2d", x, window, 8, 3)


def test_gradient_of_the_gradient_finds_the_maxima_from_their_positions(device):
    def second(function):
        leaf = x.detach().requires_grad_()
        (dx,) = torch.autograd.grad(function(leaf, 3, 2, 1, (2, 1)).square().sum(), leaf, create_graph=True)
        return dx, *torch.autograd.grad(dx.square().sum(), leaf)

    x = torch.randn(1, 2, 7, 150, device=device)
    torch.testing.assert_close(second(ops.max_pool2d), second(F.max_pool2d))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.randn(1, 1, 190, 200), id="one run of pixels"),
        pytest.param(lambda: torch.randn(1, 1, 400, 70)[..., :65], id="strips of rows"),
        pytest.param(lambda: torch.randn(1, 64, 70, 8).movedim(3, 1), id="channels-last"),
    ],
)
def test_average_of_a_few_large_images_is_summed_in_strips(device, make):
    x = make().add_(1)
    x = torch.empty_strided(x.shape, x.stride(), device=device).copy_(x)
    with observe() as plans:
        y = ops.adaptive_avg_pool2d(x, 1)
    assert [len(plan.grids) for plan in plans] == [2]
    torch.testing.assert_close(y, x.double().mean((2, 3), keepdim=True).float())


@pytest.mark.parametrize("window", [(2, 2), (3, 8)])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("avg_pool2d", torch.int64),
        *(("max_pool2d", dtype) for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)),
    ],
)
def test_integers_are_pooled_exactly_where_pytorch_takes_them(op, dtype, window):
    info = torch.iinfo(dtype)
    x = torch.randint(info.min // 32, info.max // 32, (1, 2, 6, 16), dtype=dtype)
    if op == "max_pool2d":
        x[0, 1], x[0, 0, 3, 3] = info.min, info.max
    flags = {"return_indices": True} if op == "max_pool2d" else {}
    with kernport.simulate("h100"), kernport.strict():
        actual = getattr(ops, op)(x, window, padding=1, **flags)
    torch.testing.assert_close(actual, getattr(F, op)(x, window, padding=1, **flags), rtol=0, atol=0)


def test_empty_output_size_needs_no_kernel(device):
    assert ops.adaptive_avg_pool2d(torch.ones(2, 3, 3, device=device), (0, 2)).shape == (2, 0, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize(
    ("op", "shape", "args"),
    [
        ("max_pool2d", (8, 64, 112, 112), (3, 2, 1)),
        ("max_pool2d", (3, 40, 37, 53), (13, 1, 6, 1, False, True)),
        ("avg_pool2d", (5, 288, 35, 35), (3, 1, 1, False, False)),
        ("adaptive_avg_pool2d", (2, 3, 517, 389), (7,)),
        ("adaptive_avg_pool2d", (16, 2048, 7, 7), (1,)),
    ],
)
def test_large_and_ragged_images_are_as_accurate_as_pytorchs(device, op, shape, args, memory_format):
    x = torch.randn(shape, device=device).bfloat16().contiguous(memory_format=memory_format)
    assert compare_with_pytorch(op, (x, *args)) == []


def test_channels_last_average_with_padding_has_the_cpus_gradient(device):
    """PyTorch's own CUDA kernel gets it wrong, so the kit's comparison would allow any error."""
    x = torch.randn(2, 8, 9, 7, device=device).contiguous(memory_format=torch.channels_last)
    assert_as_on_the_cpu("avg_pool2d", x, 3, 1, 1)


def test_wide_windows_at_every_pixel_share_their_loads(device):
    x = torch.randn(1, 1, 6, 8, device=device).round()
    assert_as_on_the_cpu("max_pool2d", x, (31, 3), 1, (15, 1))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize(("op", "size"), [("max_pool2d", 2), ("avg_pool2d", 2), ("adaptive_avg_pool2d", 4)])
def test_last_image_is_right_past_two_to_the_31(device, op, size, memory_format):
    x = torch.empty(2049, 16, 256, 256, dtype=torch.bfloat16, device=device, memory_format=memory_format)
    x = x.normal_().requires_grad_()
    last = x[-1:].detach().requires_grad_()
    y, expected = getattr(ops, op)(x, size), getattr(F, op)(last.float(), size).bfloat16()
    torch.testing.assert_close(y[-1:], expected)
    (dx,) = torch.autograd.grad(y, x, y.detach())
    torch.testing.assert_close(dx[-1:], torch.autograd.grad(expected, last, y[-1:].detach())[0])
