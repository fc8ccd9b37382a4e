"""How `enable()` serves ATen on a device that has no operator library."""

import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kernport
from bare_calls import assert_matches, ran, values, with_gradients
from kernport import ops
from kernport.testing import observe
from kernport.testing.host_device import run_with_stand_in

aten = torch.ops.aten


def block(x):
    attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return F.layer_norm(F.gelu(attended) + x, (16,)).softmax(-1)


def test_the_smallest_call_runs_a_kernel_with_no_strict_scope(served):
    x = values(1, 1)
    with observe() as plans:
        found = (x.to(served) @ x.to(served) + 1).sum()
    assert ran(plans) == {"mm", "add", "sum"}
    assert found.item() == pytest.approx(x.item() ** 2 + 1)


def test_disable_undoes_it_all(bare):
    def registrations():
        keys = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
        kernels = [set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys]
        replaced = torch._tensor_str._tensor_str, torch.amp.GradScaler.unscale_
        return kernels, replaced, torch.backends.mha.get_fastpath_enabled()

    x, before = values(3).to(bare), registrations()
    kernport.enable()
    assert registrations() != before
    kernport.disable()
    assert registrations() == before
    with pytest.raises(NotImplementedError, match="Could not run"):
        x + x


def test_another_thread_is_served(served):
    x, found = values(2, 3), []
    thread = threading.Thread(target=lambda: found.append(x.to(served).exp().sum(1).cpu()))
    thread.start()
    thread.join()
    assert_close(found, [x.exp().sum(1)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_the_fused_kernels(served, reentrant):
    x = values(1, 2, 4, 16)
    leaf = x.to(served).requires_grad_()
    with observe() as plans:
        output = checkpoint(block, leaf, use_reentrant=reentrant)
    output.backward(values(*x.shape).to(served))
    assert {"scaled_dot_product_attention", "layer_norm", "softmax"} <= ran(plans)
    assert_close([output.cpu(), leaf.grad.cpu()], with_gradients(block, "cpu", x))


def test_a_checkpoint_may_recompute_outside_the_mode_of_its_forward(served):
    def counted(x):
        with FlopCounterMode(display=False):
            return checkpoint(block, x, use_reentrant=False)

    assert_matches(counted, served, values(1, 2, 4, 16))


def test_a_mode_sees_atens_ops_and_none_of_their_parts(served):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    x, seen = values(3, 3), []
    given = x.to(served)
    with Recorder():
        found = given.tril().softmax(0)
    assert seen == [aten.tril.default, aten._softmax.default]
    assert_close(found.cpu(), x.tril().softmax(0))


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.no_grad, kernport.strict, lambda: kernport.use_backend("reference")],
)
def test_a_context_does_not_starve_the_device(served, context):
    x = values(1, 2, 4, 16)
    with context():
        assert_close(block(x.to(served)).cpu(), block(x))


def test_an_ops_reference_is_served(served):
    x = values(2, 8)
    with kernport.use_backend("reference"):
        assert_close(ops.swiglu(x.to(served), x.to(served)).cpu(), F.silu(x) * x)


def test_no_library_is_faster(served):
    x = values(4, 4).to(served)
    with observe() as plans:
        ops.mm(x, x)
    assert [plan.kernel for plan in plans] == ["mm_tiled"]


def test_forward_mode_and_torch_func_see_ordinary_ops(served):
    def derivatives(x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual((forward_ad.make_dual(x, x) @ x).sin()).tangent
        return tangent.cpu(), torch.vmap(torch.func.grad(lambda row: row.softmax(0)[0]))(x).cpu()

    assert_close(derivatives(values(3, 3).to(served)), derivatives(values(3, 3)))


def test_a_second_derivative(served):
    def penalty(x):
        return torch.autograd.grad(F.layer_norm(x @ x, (3,)).sin().sum(), x, create_graph=True)[0]

    assert_matches(penalty, served, values(3, 3))


def test_autocast_has_cudas_rules_and_stays_out_of_an_op(served):
    x = values(4, 4).to(served)
    with torch.autocast(served.type, torch.bfloat16):
        product, written = F.linear(x, x), torch.mm(x, x, out=torch.empty_like(x))
        widened = [product.softmax(0), product.sum(), product.exp(), torch.addcmul(x, product, product)]
        assert (product.dtype, product.relu().dtype) == (torch.bfloat16,) * 2
    assert {each.dtype for each in widened} == {torch.float32}
    assert_close(written.cpu(), values(4, 4) @ values(4, 4))


def test_a_grad_scaler_skips_an_overflow_and_then_grows(served):
    def train(device):
        weight = torch.ones(3).to(device).requires_grad_()
        optimizer, scales = torch.optim.SGD([weight], 0.1), []
        scaler = torch.amp.GradScaler(weight.device.type, 4.0, growth_interval=2)
        for factor in torch.inf, 1.0, 2.0:
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight.detach().cpu(), scales

    assert_close(train(served), train("cpu"))


def test_a_0d_host_tensor_goes_with_the_devices(served):
    def call(x):
        two = torch.tensor(2.0)
        return [each.cpu() for each in (two - x, x.maximum(two), x.xlogy(two), (x > 0) & (two > 0))]

    assert_close(call(values(3).to(served)), call(values(3)))


def test_a_transformer_layer_runs_in_inference(served):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), values(2, 3, 8)
    with torch.no_grad():
        assert_close(layer(x), layer.to(served)(x.to(served)).cpu())


@pytest.mark.slow
def test_torch_compile_does_not_trace_the_serving_after_a_graph_break(served):
    def broken(x):
        return (x @ x).softmax(0).tril() + x[x > 0].sum().item()

    assert_matches(torch.compile(broken, backend="aot_eager"), served, values(3, 3))


@pytest.mark.slow
@pytest.mark.usefixtures("bare")  # for its skip
def test_a_device_needs_no_views_of_its_own(tmp_path):
    source = """
        import copy, json, torch, kernport
        from kernport.testing import bare
        bare._VIEWS = (torch.ops.aten.set_.source_Storage_storage_offset,)
        device = bare.bare_device("mlu590")
        with kernport.enable():
            x = torch.arange(6.0, device=device).requires_grad_()
            y = x.view(2, 3).t().reshape(6).unfold(0, 2, 3).square()
            y.sum().backward()
            print(json.dumps([y.tolist(), copy.deepcopy(x.grad).tolist()]))
    """
    assert run_with_stand_in(tmp_path, source) == [[[0, 9], [16, 4]], [0, 0, 4, 6, 8, 0]]


def test_exclude_leaves_an_op_to_its_decomposition_and_ops_narrows_nothing(bare):
    x = values(3, 3)
    with kernport.enable("cat", exclude="softmax"):
        for inner, has_kernel in (
            (nullcontext, False),
            (lambda: kernport.enable("softmax"), True),
            (nullcontext, False),
        ):
            with inner(), observe() as plans:
                assert_close(x.to(bare).softmax(0).cpu(), x.softmax(0))
            assert ("softmax" in ran(plans)) == has_kernel
