"""The resizing ops at real sizes, and where PyTorch's CUDA kernels differ from its CPU's."""

import pytest
import torch

import kernport
from kernport.testing.comparison import compare_with_pytorch
from upsampling_calls import BICUBIC, NEAREST, OPS, pytorchs, with_gradient

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("op", "shape", "size", "memory_format"),
    [
        (NEAREST, (8, 64, 56, 56), (112, 112), torch.contiguous_format),
        (NEAREST, (3, 40, 37, 53), (61, 131), torch.channels_last),
        (BICUBIC, (2, 3, 517, 389), (224, 224), torch.contiguous_format),
    ],
)
def test_large_and_ragged_images_are_as_accurate_as_pytorchs(device, op, shape, size, memory_format):
    x = torch.randn(shape, device=device).bfloat16().contiguous(memory_format=memory_format)
    assert compare_with_pytorch(op, (x, size)) == []


@pytest.mark.parametrize("op", OPS)
def test_autocast_gives_float32_and_a_gradient_of_the_inputs_dtype(device, op):
    x = torch.randn(2, 8, 16, 16, device=device).half()
    with torch.autocast("cuda"):
        actual, expected = (with_gradient(f, x, (32, 32)) for f in (getattr(kernport.ops, op), pytorchs(op)))
    assert [tensor.dtype for tensor in actual] == [torch.float32, torch.float16]
    torch.testing.assert_close(actual, expected)


def test_graph_replays_with_new_pixels(device):
    x = torch.randn(2, 3, 517, 389, device=device).bfloat16()
    kernport.ops.upsample_bicubic2d_aa(x, (224, 224))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernport.ops.upsample_bicubic2d_aa(x, (224, 224))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, pytorchs(BICUBIC)(x.float(), (224, 224)).bfloat16(), atol=1e-4, rtol=8e-3)


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
@pytest.mark.parametrize("op", OPS)
def test_last_image_is_right_past_two_billion_elements(device, op):
    x = torch.randn(2049, 1, 512, 512, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = getattr(kernport.ops, op)(x, (1024, 1024))
    (gradient,) = torch.autograd.grad(y, x, y)
    expected = with_gradient(pytorchs(op), x[-1:].float(), (1024, 1024), upstream=y[-1:].float())
    assert y.numel() > 2**31
    torch.testing.assert_close((y[-1:].float(), gradient[-1:].float()), expected, atol=1e-4, rtol=8e-3)
