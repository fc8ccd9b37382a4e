"""`enable()` changes nothing but rounding: no strides, no random draws, and no op that nobody timed."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from torch._prims_common import suggest_memory_format
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import kernport
from fakes import PORTABLE, hook
from kernport.testing import observe
from kernport.testing.dry_run import planned_example
from torch_calls import CALLS, torch_calls

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this torch is too old")
MATRIX_OPS = ["addmm", "bmm", "conv2d", "mm", "mv", "scaled_dot_product_attention", "scaled_mm"]


def layout(tensor):
    """The stride of a dim of one shows only in the memory format that later ops read from it."""
    steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.dtype, tensor.shape, steps if tensor.numel() else None, suggest_memory_format(tensor)


@pytest.mark.parametrize("op", [op.name for op in kernport.list_ops() if op.spec.aten])
def test_override_gives_pytorchs_strides(plans, op):
    @settings(max_examples=15)
    @given(torch_calls(op))
    def check(call):
        try:
            expected = call()
        except RuntimeError:  # PyTorch refuses some layouts of these
            assume(op not in ("kron", "scaled_dot_product_attention"))
            raise
        with kernport.enable(op):
            try:
                actual = call()
            except kernport.NoKernelError:  # outside strict(), PyTorch gets it
                assume(False)
        assert list(map(layout, tree_leaves(actual))) == list(map(layout, tree_leaves(expected)))

    assert op in CALLS
    check()
    assert op in {plan.op for plan in plans if plan.kernel}


def channels_last(device):
    return torch.rand(2, 3, 4, 8, device=device).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0, 0][torch.zeros(3, 2, dtype=torch.long, device=x.device).t()],
        lambda x: F.kl_div(x, x, reduction="none", log_target=True),
        lambda x: F.rms_norm(x, [8]),
        lambda x: torch.kron(x.contiguous()[0, 0].t(), x.contiguous()[1, 1].t()),
        lambda x: torch.vstack([x[:, :1].contiguous().movedim(1, -1).contiguous().movedim(-1, 1)] * 2),
        lambda x: F.batch_norm(x.contiguous().transpose(2, 3), None, None, training=True),
        lambda x: F.scaled_dot_product_attention(*[x.contiguous()] * 3),
        lambda x: F.scaled_dot_product_attention(x.permute(0, 2, 1, 3), *[x[:1].permute(0, 2, 1, 3)] * 2),
    ],
    ids=["index", "kl_div", "rms_norm", "kron", "vstack", "batch_norm", "attention", "broadcast attention"],
)
def test_result_that_follows_its_inputs_layout_still_does(device, call):
    x = channels_last(device)
    expected = call(x)
    with kernport.enable():
        actual = call(x)
    assert layout(actual) == layout(expected)
    assert_close(actual, expected)


def test_random_draws_stay_pytorchs_unless_the_op_is_named(plans, device):
    def draws():
        torch.manual_seed(1)
        return torch.randperm(50, device=device).tolist(), torch.rand(3, device=device).tolist()

    expected = draws()
    with kernport.enable():
        assert (draws(), plans) == (expected, [])
        with kernport.enable("randperm"):
            assert draws() != expected
        assert draws() == expected


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("enabled_in", ["forward", "backward"])
def test_checkpoint_draws_the_same_again_even_if_the_op_is_named(device, reentrant, enabled_in):
    x = torch.arange(40.0, device=device, requires_grad=True)
    with kernport.enable("randperm" if enabled_in == "forward" else ()):
        y = checkpoint(lambda x: x[torch.randperm(40, device=device)[:20]], x, use_reentrant=reentrant)
    with kernport.enable("randperm" if enabled_in == "backward" else ()):
        y.sum().backward()
    assert x.grad.nonzero().flatten().tolist() == sorted(y.tolist())


@pytest.mark.parametrize("chip", ["a100", "mi300x", "rx7900xtx", "mlu590", "ascend910b", "chip"])
def test_library_keeps_the_matrix_ops_on_hardware_that_nobody_timed(install, chip):
    install("acme", PORTABLE + hook("known_devices()", "{'chip': chip(on_chip_bytes=2**24)}"))
    for op in set(MATRIX_OPS) - {"scaled_mm"}:
        shape = (2, 4, 512, 64)[{"bmm": 1, "conv2d": 0, "scaled_dot_product_attention": 0}.get(op, 2) :]
        assert "nobody has timed" in planned_example(chip, op, shape).forward.reason
        with kernport.strict():
            assert planned_example(chip, op, shape).kernel


@pytest.mark.parametrize("chip", ["mi300x", "mlu590"])
def test_enable_leaves_them_to_it_too_unless_it_names_them(chip):
    x = torch.randn(256, 512)
    with kernport.simulate(chip, cores=1), kernport.enable(), observe() as plans:
        expected = x.mv(x[0])
        assert plans == []
        with kernport.enable("mv"):
            assert_close(x.mv(x[0]), expected, rtol=1e-5, atol=1e-4)
        x.mv(x[0])
    assert [plan.kernel for plan in plans] == ["mv_streamed"]
