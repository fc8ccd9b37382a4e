"""What only a real GPU shows of batch, instance and weight norm: large tensors, races and graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernport.ops import batch_norm
from kernport.testing import compare_with_pytorch

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def vectors(channels, device):
    """The running statistics and the parameters."""
    return [torch.rand(channels, device=device) + 0.5 for _ in range(4)]


@pytest.mark.parametrize(
    ("op", "shape", "memory_format", "schedule"),
    [
        ("batch_norm", (50, 112, 56, 56), torch.contiguous_format, "looped"),
        ("batch_norm", (31, 72, 27, 29), torch.channels_last, "split"),
        ("instance_norm", (33, 301, 7, 7), torch.contiguous_format, "tiled"),
    ],
)
def test_large_call_matches_pytorch(plans, device, op, shape, memory_format, schedule):
    x = (torch.randn(shape, dtype=BF16, device=device) + 3).contiguous(memory_format=memory_format)
    assert compare_with_pytorch(op, (x, *vectors(shape[1], device), True)) == []
    assert plans[0].kernel == f"{op}_{schedule}"


def test_large_weight_matches_pytorch(device):
    v, g = torch.randn(1000, 513, 3, device=device), torch.randn(1000, 1, 1, device=device)
    assert compare_with_pytorch("weight_norm", (v, g)) == []


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_tensor_past_two_to_the_31_elements(device):
    x = torch.randn(1, 128, 4096, dtype=BF16, device=device).repeat(4097, 1, 1)
    x[-1] += 64
    mean, variance = torch.zeros(2, 128, device=device)
    y = batch_norm(x, mean, variance, training=True, momentum=1.0)
    exact_variance, exact_mean = torch.var_mean(x[:, -1].double())
    assert [mean[-1].item(), variance[-1].item()] == pytest.approx(
        [exact_mean.item(), exact_variance.item()], rel=1e-5, abs=1e-6
    )
    assert_close(
        y[-1, -1],
        ((x[-1, -1] - exact_mean.item() * torch.ones(1, device=device)) / exact_variance.sqrt()).to(BF16),
    )


def test_each_replay_of_a_cuda_graph_updates_once(device):
    x, ours = torch.randn(8, 16, 12, 12, device=device), vectors(16, device)
    batch_norm(x, *ours, True)
    theirs, graph = [vector.clone() for vector in ours], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = batch_norm(x, *ours, True)
    for _ in range(3):
        x.normal_(2, 3)
        graph.replay()
        assert_close((y, ours), (F.batch_norm(x, *theirs, True), theirs))
