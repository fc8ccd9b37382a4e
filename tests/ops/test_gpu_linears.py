"""linears and gated_mlp on a GPU, where Hopper's warp-specialized kernels can run."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kernport
from kernport import ops
from kernport.specs.linears.samples import mlp, projections
from kernport.testing import compare_with_pytorch
from kernport.testing.conformance import tensor_maker

pytestmark = pytest.mark.gpu
BF16, F16 = torch.bfloat16, torch.float16
BASES = "gate_weight", "up_weight", "down_weight"


def assert_ran_hoppers(plans, kernel):
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert {plan.kernel.endswith(kernel if is_hopper else "chained") for plan in plans} == {True}


@pytest.mark.parametrize(
    ("sizes", "dtype", "options", "frozen"),
    [
        ((4099, 1032, 2568), BF16, {}, ()),
        ((9000, 8, 1024), F16, {"activation": "gelu"}, ()),
        ((1, 520, 40000), BF16, {"activation": "quick_gelu"}, BASES),
        ((8100, 1024, 1288), BF16, {"activation": "gelu_tanh", "ranks": (16, 8, 32)}, BASES),
        ((3001, 512, 1024), F16, {"ranks": (72, 64, 8)}, ("input",)),
    ],
    ids=str,
)
def test_many_tiles_of_an_mlp_are_as_accurate_as_pytorchs_and_repeat(
    plans, device, sizes, dtype, options, frozen
):
    (tokens, hidden, width), make = sizes, tensor_maker(dtype, device)
    assert (
        compare_with_pytorch("gated_mlp", mlp(make, make(tokens, hidden), width, **options), frozen=frozen)
        == []
    )
    assert_ran_hoppers(plans, "warp_specialized")


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (BF16, {"ranks": (16, 8, 32), "biases": True}), (F16, {"ranks": (8, 0, 72)})],
    ids=str,
)
def test_many_tiles_of_projections_are_as_accurate_as_pytorchs_and_repeat(plans, device, dtype, options):
    make = tensor_maker(dtype, device)
    assert (
        compare_with_pytorch("linears", projections(make, make(8101, 1016), 2040, 504, 512, **options)) == []
    )
    assert_ran_hoppers(plans, "segmented")


def with_gradients(function, x, *others):
    *weights, activation, adapters = others
    leaves = [each.requires_grad_() for each in tree_leaves((x, weights, adapters)) if torch.is_tensor(each)]
    y = function(x, *weights, activation, **adapters)
    return y, *torch.autograd.grad(y, leaves, x.detach())


def test_mlp_without_gradients_gives_the_same_bits(plans, device):
    make = tensor_maker(BF16, device)
    call = mlp(make, make(700, 256), 520, ranks=(8, 8, 8))
    with torch.no_grad():
        untracked = ops.gated_mlp(*call[:-1], **call[-1])
    assert torch.equal(untracked, with_gradients(ops.gated_mlp, *call)[0])
    assert_ran_hoppers(plans, "warp_specialized")


def test_a_graph_replays_new_inputs_with_no_wait(device):
    make = tensor_maker(BF16, device)
    x, *others = mlp(make, make(700, 256), 520, ranks=(8, 8, 8))
    with_gradients(ops.gated_mlp, x, *others)
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(ops.gated_mlp, x, *others)
    x.data.copy_(make(700, 256))
    graph.replay()
    assert all(map(torch.equal, captured, with_gradients(ops.gated_mlp, x, *others)))


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_the_end_of_more_than_two_billion_activations_is_right(plans, device):
    make = tensor_maker(BF16, device)
    x, *others = mlp(make, make(2**18 + 3, 64), 8192)
    found = with_gradients(ops.gated_mlp, x, *others)
    expected = with_gradients(kernport.get_op("gated_mlp").spec.reference, x.detach()[-5:], *others)
    for ours, theirs in zip(found[:2], expected, strict=False):
        assert (ours[-5:] - theirs).norm() < 0.02 * theirs.norm()
    assert_ran_hoppers(plans, "warp_specialized")
