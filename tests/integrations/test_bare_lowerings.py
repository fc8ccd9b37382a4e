"""ATen ops that a bare device gets from another op's kernels or from a decomposition."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bare_calls import assert_matches, ran, values
from kernport.testing import observe

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "function", "shapes"),
    [
        ("softmax", lambda x: aten._softmax(x, 0, False), [(3, 4)]),
        ("log_softmax", lambda x: aten._log_softmax(x, 1, False), [(3, 4)]),
        ("layer_norm", lambda x, w, b: aten.native_layer_norm(x, [4], w, b, 1e-2)[0], [(3, 4), (4,), (4,)]),
        (
            "batch_norm",
            lambda x, w, b: aten.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-2)[0],
            [(3, 2, 5), (2,), (2,)],
        ),
        ("conv2d", lambda x, w, b: F.conv1d(x, w, b, 2, 1), [(2, 3, 9), (4, 3, 3), (4,)]),
        ("conv2d", lambda x, w: F.conv3d(x, w, None, 2, 1, (2, 1, 1), 2), [(1, 4, 5, 3, 4), (4, 2, 2, 2, 2)]),
        (
            "conv2d",
            lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), 1, 1, dilation=2),
            [(2, 3, 5, 4), (3, 4, 2, 3), (4,)],
        ),
        ("min", lambda x: x.amin((0, 2), keepdim=True), [(2, 3, 4)]),
        ("var_mean", lambda x: x.std(1), [(2, 3, 4)]),
        ("upsample_nearest2d", lambda x: aten.upsample_nearest2d(x, [5, 4]), [(1, 2, 3, 2)]),
    ],
)
def test_a_leaf_op_and_its_backward_run_on_an_ops_kernels(served, op, function, shapes):
    with observe() as plans, torch.autograd.set_multithreading_enabled(False):
        assert_matches(function, served, *(values(*shape) for shape in shapes))
    assert op in ran(plans)


def test_a_variance_with_no_degree_of_freedom_is_nan(served):
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert values(1).to(served).var().isnan()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, size=5, mode="linear"),
        lambda x: F.pad(x, (1, 2), mode="replicate"),
        lambda x: F.softshrink(x, 0.3),
    ],
)
def test_a_backward_with_no_decomposition_is_the_derivative_of_the_forwards(served, function):
    assert_matches(function, served, values(1, 2, 3))


def test_searching_repeating_and_unique_need_no_kernels_of_their_own(served):
    def call(counts):
        found = torch.searchsorted(counts.cumsum(0), counts, side="right")
        repeated = counts.repeat_interleave(counts)
        unique = *repeated.view(2, 3).unique(True, True, True), *repeated.unique_consecutive(True, True, 0)
        return [each.cpu() for each in (found, repeated, *unique)]

    counts = torch.tensor([2, 0, 3, 1])
    assert_close(call(counts.to(served)), call(counts))


def test_a_list_is_copied_and_zeroed_by_the_kernels(served):
    sources = [values(3, 4).t(), values(5), values(2, 1)]
    targets = [torch.ones(shape).to(served) for shape in [(4, 3), (5,), (2, 6)]]
    with observe() as plans:
        torch._foreach_copy_(targets, [x.to(served) for x in sources])
        copies = [x.cpu() for x in targets]
        torch._foreach_zero_(targets)
    assert ran(plans) == {"copy", "fill"}
    for source, copied, zeroed in zip(sources, copies, targets, strict=True):
        assert torch.equal(copied, source.expand_as(copied))
        assert not zeroed.cpu().any()
