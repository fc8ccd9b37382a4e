"""`enable` and `disable`: unchanged torch code, through ATen."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from conftest import HAS_GPU
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernport
from fakes import KNOWS_A_CHIP
from kernport.testing import compare_with_pytorch, observe

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this torch is too old")


def labels(x):
    return torch.arange(len(x), device=x.device) % x.shape[1]


CALLS = {
    "softmax": lambda x, w: x.softmax(0),
    "softmax-dtype": lambda x, w: F.softmax(x.half(), -1, dtype=torch.float32),
    "log_softmax": lambda x, w: torch.nn.LogSoftmax(-1)(x),
    "layer_norm": lambda x, w: F.layer_norm(x, [24], w, 2 * w, 0.1),
    "layer_norm-defaults": lambda x, w: torch.layer_norm(x, [24]),
    "rms_norm": lambda x, w: F.rms_norm(x, [24], w, 0.1),
    "rms_norm-defaults": lambda x, w: F.rms_norm(x, [24]),
    "cross_entropy": lambda x, w: F.cross_entropy(x, labels(x)),
    "cross_entropy-options": lambda x, w: F.cross_entropy(
        x, labels(x), w.detach().abs(), ignore_index=2, reduction="none", label_smoothing=0.1
    ),
    "kl_div": lambda x, w: F.kl_div(x, w.expand_as(x), reduction="batchmean", log_target=True),
    "kl_div-defaults": lambda x, w: torch.kl_div(x, x.detach().exp()),
}
OPS = sorted({case.split("-")[0] for case in CALLS})
ATEN = ["softmax.int", "log_softmax.int", "layer_norm", "rms_norm", "cross_entropy_loss", "kl_div", "neg"]
ATEN += ["sum.dim_IntList", "vstack", "randperm"]


def registrations():
    return {name: torch._C._dispatch_dump_table(f"aten::{name}") for name in ATEN}


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    before = registrations()
    yield
    after = registrations()
    kernport.disable()
    assert after == before


def inputs(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((6, 24), (24,))]


def result_and_gradients(call, x, w):
    y = call(x, w)
    return y, torch.autograd.grad((y + 1).square().sum(), (x, w), materialize_grads=True)


def ops_reached(device):
    with observe() as plans:
        for op in OPS:
            CALLS[op](*inputs(device))
    return [plan.op for plan in plans]


@pytest.mark.parametrize("case", CALLS)
def test_torch_code_reaches_the_kernels_and_keeps_its_gradients(plans, device, case):
    x, w = inputs(device)
    expected = result_and_gradients(CALLS[case], x, w)
    with kernport.enable(OPS):
        actual = result_and_gradients(CALLS[case], x, w)
        with torch.inference_mode():
            assert_close(CALLS[case](x.clone(), w.clone()), actual[0], rtol=0, atol=0)
    tolerance = 1e-3 if case == "softmax-dtype" else 2e-5
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert [(plan.op, plan.backend, plan.backward) for plan in plans] == [
        (case.split("-")[0], "cuda", backward) for backward in (False, True, False)
    ]


@pytest.mark.parametrize("op", OPS)
def test_autocast_gives_the_dtype_that_it_gave(device, op):
    x, w = (tensor.bfloat16() for tensor in inputs(device))
    with torch.autocast(device.type, torch.bfloat16):
        expected = CALLS[op](x, w)
        with kernport.enable():
            assert_close(CALLS[op](x, w), expected, rtol=0.02, atol=0.05)


def test_call_lasts_until_disable_and_blocks_nest(device):
    kernport.enable(["softmax", "kl_div"])
    assert ops_reached(device) == ["kl_div", "softmax"]
    with kernport.enable("rms_norm", exclude="softmax"):
        assert ops_reached(device) == ["kl_div", "rms_norm"]
        with kernport.enable():
            assert ops_reached(device) == OPS
        assert ops_reached(device) == ["kl_div", "rms_norm"]
    assert ops_reached(device) == ["kl_div", "softmax"]
    with kernport.enable():
        kernport.disable()
        assert ops_reached(device) == []
    assert ops_reached(device) == []


def test_blocks_may_end_in_any_order_and_by_an_error(device):
    first, second = kernport.enable("softmax"), kernport.enable("kl_div")
    with pytest.raises(IndexError, match="Dimension out of range"), first:
        torch.ones(3, device=device).softmax(2)
    with second:
        assert ops_reached(device) == ["kl_div"]


def test_other_threads_and_scopes_that_begin_later_are_served():
    def run():
        with kernport.simulate("mlu590"), kernport.strict():
            return ops_reached("cpu")

    with kernport.enable(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(run).result() == OPS
        with kernport.strict():  # no backend has the CPU in this thread
            assert ops_reached("cpu") == []


def test_small_and_declined_calls_stay_with_the_original_kernel():
    large = torch.randn(32, 16384, requires_grad=True)
    with kernport.simulate("h100", cores=1), observe() as plans, kernport.enable():
        assert "Kernport" in large.softmax(-1).grad_fn.name()
        assert large[:8].softmax(-1).grad_fn.name() == "SoftmaxBackward0"
        large[:8].detach().softmax(-1)  # without a backward, this size gains
        large[:7].detach().softmax(-1)
        assert large.double().softmax(-1).grad_fn.name() == "SoftmaxBackward0"
        assert F.cross_entropy(large, large.detach().exp()).requires_grad  # of probabilities, so in parts
        with kernport.use_backend("reference"):
            assert large.softmax(-1).grad_fn.name() == "SoftmaxBackward0"
    assert all(plan.kernel for plan in plans)
    assert [plan.op for plan in plans] == ["softmax", "softmax", "log_softmax", "sum"]


def test_strict_raises_for_a_call_that_no_kernel_takes(device):
    with kernport.enable(), pytest.raises(kernport.NoKernelError, match="float64"):
        torch.ones(3, dtype=torch.float64, device=device).softmax(0)


def test_reference_bypasses_it(plans, device):
    x, w = inputs(device)
    with kernport.enable():
        assert kernport.get_op("softmax").spec.reference(x, -1).grad_fn.name() == "SoftmaxBackward0"
        with pytest.raises(RuntimeError, match="shape"):
            F.layer_norm(x, [23])
        assert plans == []
        assert compare_with_pytorch("layer_norm", (x.detach(), [24], w.detach())) == []
        assert len(plans) == 4
        with kernport.strict(False), kernport.use_backend("reference", "linear_cross_entropy"):
            kernport.ops.linear_cross_entropy(x, x, labels(x)).backward()
    assert [plan.backend for plan in plans[4:]] == ["reference"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_may_recompute_after_the_block(device, reentrant):
    x, w = inputs(device)

    def model(x, w):
        return F.layer_norm(x, [24], w).log_softmax(-1).sum()

    with kernport.enable():
        loss = checkpoint(model, x, w, use_reentrant=reentrant)
    loss.backward()
    assert_close((x.grad, w.grad), torch.autograd.grad(model(x, w), (x, w)))


def test_second_derivative_matches(device):
    def slope(x, w):
        return torch.autograd.grad(
            CALLS["layer_norm"](x, w).softmax(-1).square().sum(), x, create_graph=True
        )[0]

    x, w = inputs(device)
    expected = result_and_gradients(slope, x, w)
    with kernport.enable():
        assert_close(result_and_gradients(slope, x, w), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        lambda function: torch.func.grad(lambda x: function(x).square().sum()),
        torch.func.jacfwd,
        lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
        pytest.param(
            lambda function: lambda x: torch.jit.trace(function, torch.zeros_like(x))(x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
        ),
    ],
    ids=["vmap", "grad", "jacfwd", "compile", "jit.trace"],
)
def test_tracers_and_transforms_give_what_they_gave(device, transform):
    def function(x):
        return F.layer_norm(x, [9]).softmax(-1)

    x = torch.randn(2, 4, 9, device=device)
    expected = transform(function)(x)
    torch.compiler.reset()
    with kernport.enable():
        assert_close(transform(function)(x), expected)


def test_fake_tensors_launch_nothing(plans, device):
    with kernport.enable(), FakeTensorMode():
        assert torch.empty(3, 8, device=device).softmax(-1).shape == (3, 8)
    assert plans == []


@pytest.mark.skipif(HAS_GPU, reason="the GPU's backend registers its own")
def test_op_that_is_always_left_to_the_library_is_registered_only_under_strict(install):
    kernels = "[faulty_kernel('Sound', library_is_faster='it always is')]"
    install("acme", f"{KNOWS_A_CHIP}\n@hookimpl\ndef kernport_kernels(profile): return {kernels}")
    before, x = registrations(), torch.randn(2, 8)
    with kernport.simulate("chip"), kernport.enable(), observe() as plans:
        assert registrations() == before
        assert "it always is" in kernport.explain("softmax", x, -1).forward.reason
        with kernport.strict():
            x.softmax(-1)
            assert [name for name in ATEN if registrations()[name] != before[name]] == ["softmax.int"]
    assert [plan.backend for plan in plans] == ["acme"]


def test_plugins_op_joins_by_its_spec_and_a_leaf_keeps_pytorchs_gradient(install):
    source = """
import dataclasses
softmax = kernport.specs.catalog.built_in["softmax"].spec
from_aten = lambda x, dim, half_to_float: None if half_to_float else {"input": x, "dim": dim}
SPEC = dataclasses.replace(
    softmax, name="leaf", backward=None, kernels=(), aten=[AtenOp(name="_softmax", arguments=from_aten)]
)

@hookimpl
def kernport_ops(): return [SPEC]

@hookimpl
def kernport_kernels(profile): return [Kernel(name="own", op="leaf", code="faulty_kernels:Sound")]
"""
    install("acme", KNOWS_A_CHIP + source)
    x, w = inputs("cpu")
    expected = result_and_gradients(lambda x, w: x.softmax(-1), x, w)
    with kernport.simulate("chip"), kernport.strict(), kernport.enable("leaf"), observe() as plans:
        actual = result_and_gradients(lambda x, w: x.softmax(-1), x, w)
    assert_close(actual, expected)
    assert (actual[0].grad_fn.name(), [plan.op for plan in plans]) == ("SoftmaxBackward0", ["leaf"])


def test_mistakes_are_named_and_change_nothing(device, monkeypatch):
    with pytest.raises(kernport.UnknownNameError, match="did you mean 'softmax'"):
        kernport.enable(exclude=["sofmax"])
    with pytest.raises(
        ValueError, match=r"ATen has no op that swiglu stands for; call kernport\.ops\.swiglu"
    ):
        kernport.enable(["softmax", "swiglu"])
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(kernport.KernportError, match=r"needs torch 2\.9 or newer"):
        kernport.enable()
    assert ops_reached(device) == []
