"""How `enable()` serves ATen on a device that has no operator library."""

import copy
import io
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kernport
from kernport import ops
from kernport.integrations.bare import route_of
from kernport.testing import observe
from kernport.testing.host_device import run_with_stand_in

aten = torch.ops.aten


@pytest.fixture
def served(bare):
    with kernport.enable():
        yield bare


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def ran(plans):
    return {plan.op for plan in plans if plan.launch}


def with_gradients(function, device, *inputs):
    inputs = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    output = function(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(output, leaves, values(*output.shape).to(device))
    return [x.detach().cpu() for x in (output, *gradients)]


def assert_matches(function, device, *inputs):
    found, expected = (with_gradients(function, each, *inputs) for each in (device, "cpu"))
    assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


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


# Forms


def test_out_is_resized_and_in_place_keeps_its_tensor(served):
    x, out = values(3, 3).to(served), torch.empty(0, device=served)
    assert torch.mm(x, x, out=out) is out
    version = out._version
    assert out.addmm_(x, x, beta=2).tril_() is out
    assert out._version == version + 2
    assert_close(out.cpu(), (3 * values(3, 3) @ values(3, 3)).tril())
    with pytest.warns(UserWarning, match="was resized"):
        torch.sum(x, 0, out=out)
    assert_close(out.cpu(), values(3, 3).sum(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.mm(x, x, out=x.half()), "Expected out tensor to have dtype"),
        (lambda x: torch.mm(x, x, out=x.cpu()), "Expected out tensor to have device"),
        (lambda x: x.long().logit_(), "can't be cast"),
        (lambda x: x[0].xlogy_(x.clone()), "doesn't match the broadcast shape"),
        (lambda x: torch.triu(x[:2], out=x[1:]), "refer to a single memory location"),
        (lambda x: x[1:].copy_(x[:2]), "refer to a single memory location"),
        (lambda x: x[0].expand(3, 3).copy_(x.clone()), "more than one element"),
        (lambda x: x.mm(x[:2]), "cannot be multiplied"),
        (lambda x: x.sum((0, 0)), "multiple times"),
        (lambda x: x[:0].amax(0), "non-zero size"),
        (lambda x: F.conv1d(x[None], x[:, :2, None]), "channels"),
        (lambda x: F.conv_transpose1d(x[None], x[:2, :, None]), "channels"),
        (lambda x: F.conv3d(x[None, None, None], x[None, None, None], dilation=0), "dilation"),
        (lambda x: x @ x.cpu(), "same device"),
        (lambda x: torch._assert_async(x.sum().isnan(), "it is a number"), "it is a number"),
    ],
)
def test_a_bad_call_raises_pytorchs_error(served, call, message):
    with pytest.raises((RuntimeError, IndexError), match=message) as raised:
        call(values(3, 3).to(served))
    assert not isinstance(raised.value, kernport.MissingOpError)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:0] + 1,
        lambda x: x[:0].sum(0),
        lambda x: x[:0].mean(0),
        lambda x: x[:0].all(),
        lambda x: x[:0] @ x,
        lambda x: x[:, :0] @ x[:0],
        lambda x: torch.addmm(x, x[:, :0], x[:0], beta=2),
        lambda x: torch.addmm(x, x, x, alpha=0),
        lambda x: torch.sum(x[:0], 0, out=x.new_empty(0)),
        lambda x: x[:0].log_softmax(1),
        lambda x: F.layer_norm(x[:0], (3,), x[0]),
        lambda x: F.conv1d(x[None][:0], x[..., None]),
        lambda x: torch.arange(0, device=x.device),
        lambda x: torch.randperm(0, device=x.device),
    ],
)
def test_a_call_with_nothing_to_compute(served, call):
    found = call(values(3, 3).to(served))
    assert found.device == served
    assert_close(found.cpu(), call(values(3, 3)), equal_nan=True)


def test_a_foreach_op_updates_each_tensor_once_beside_an_empty_one(served):
    tensors = [each.to(served) for each in (torch.ones(3), torch.ones(0), torch.ones(2))]
    torch._foreach_add_(tensors, 1.0)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2], [], [2, 2]]


def test_a_foreach_op_that_fails_midway_updates_no_tensor_twice(served):
    tensors = [torch.ones(3).to(served), torch.ones(3).double().to(served)]
    with pytest.raises(kernport.MissingOpError, match="float64"):
        torch._foreach_add_(tensors, 1.0)
    assert tensors[0].max() <= 2


# Copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.bool])
@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[:, ::2], lambda x: x[0].expand(2, 4), lambda x: x[1, 1]]
)
def test_a_copy_takes_any_strides_in_each_direction(served, dtype, view):
    x = values(3, 4).relu().to(dtype)
    assert_close(view(x).to(served).cpu(), view(x))
    assert_close(view(x.to(served)).cpu(), view(x))
    assert_close(view(x.to(served)).contiguous().cpu(), view(x))


def test_a_transfer_casts_and_broadcasts(served):
    def fill(target, source):
        target[:, ::2] = source[0, :2]
        target[1].copy_(source[2, 3])
        return target.to("cpu", torch.float64)

    x = values(3, 4)
    expected = fill(torch.zeros(3, 4).half(), x)
    assert_close(fill(torch.zeros(3, 4).half().to(served), x.double()), expected)
    assert_close(fill(torch.zeros(3, 4).half(), x.to(served)), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transfer_needs_no_pinned_memory(served, workers):
    x = values(4, 2)
    loader = torch.utils.data.DataLoader(x, batch_size=2, pin_memory=True, num_workers=workers)
    batches = [batch.to(served, non_blocking=True) for batch in loader]
    assert_close(torch.cat(batches).to("cpu", non_blocking=True), x)


def test_a_lazy_negation_or_conjugation_is_copied(served):
    x = torch.view_as_complex(values(3, 2))
    assert_close(x.to(served).conj().cpu(), x.conj())
    assert_close(x.conj().imag.to(served).cpu(), -x.imag)
    assert_close(x.to(served).conj().imag.clone().cpu(), -x.imag)


def test_a_tensor_is_printed_compared_and_saved(served):
    x, file = torch.tensor([[1.5, -2.0], [0.0, 4.0]]).to(served).t(), io.BytesIO()
    assert str(x) == str(x.cpu()).replace(")", f", device='{served}')")
    torch.save(x, file)
    file.seek(0)
    assert torch.equal(torch.load(file), x)
    assert torch.equal(copy.deepcopy(x), x)
    assert not torch.equal(x, x.t())
    assert x.tolist() == [[1.5, 0.0], [-2.0, 4.0]]


# Lowerings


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


# Missing ops


@pytest.mark.parametrize(
    ("call", "op", "caller", "words"),
    [
        (torch.linalg.cholesky_ex, "linalg_cholesky_ex", None, 'Lowering\\(name="linalg_cholesky_ex"'),
        (torch.digamma, "digamma", None, 'only into itself(.|\n)*pointwise\\(aten="digamma"\\)'),
        (torch.special.log_ndtr, "special_erfcx", "aten::special_log_ndtr", "^aten::special_log_ndtr needs"),
        (
            lambda x: x.cpu().double().to(x.device).sum(0),
            "sum.dim_IntList",
            None,
            "another dtype than float64",
        ),
    ],
)
def test_a_missing_op_is_named_with_the_way_to_add_it(served, call, op, caller, words):
    with pytest.raises(kernport.MissingOpError, match=words) as raised:
        call(values(2, 2).to(served))
    assert isinstance(raised.value, NotImplementedError)
    assert (raised.value.op, raised.value.caller) == (f"aten::{op}", caller)


def test_a_missing_op_in_a_backward_raises_and_serving_goes_on(served):
    x = values(3).to(served).requires_grad_()
    y = checkpoint(torch.sin, x, use_reentrant=False)
    y.register_hook(torch.digamma)
    with pytest.raises(kernport.MissingOpError, match="digamma"):
        y.sum().backward()
    assert_matches(torch.sin, served, values(3))


def test_an_op_that_is_defined_later_is_served_in_all_its_forms(served):
    x = values(3).abs()
    with pytest.raises(kernport.MissingOpError):
        torch.special.spherical_bessel_j0(x.to(served))

    @kernport.pointwise(promotion="float", aten="special_spherical_bessel_j0")
    def sinc(x):
        return tl.sin(x) / x

    out = torch.special.spherical_bessel_j0(x.to(served), out=torch.empty(0, device=served))
    assert_close([torch.special.spherical_bessel_j0(x.to(served)).cpu(), out.cpu()], [x.sin() / x] * 2)


def test_the_devices_own_kernel_takes_what_no_op_does(bare):
    def on_host(op):
        return lambda *args: op(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args)).to(bare)

    x = values(3).double()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in aten.mul.Tensor, aten.digamma.default:
            library.impl(op, on_host(op), "PrivateUse1")
        with kernport.enable(), observe() as plans:
            assert_close((x.to(bare) * 0.1).digamma().cpu(), (x * 0.1).digamma())
            assert not ran(plans)
            assert_close((x.float().to(bare) * 0.1).cpu(), x.float() * 0.1)
            assert ran(plans) == {"mul"}


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("mm.out", ("kernel", "mm")),
        ("layer_norm", ("kernel", "layer_norm")),
        ("convolution_backward", ("kernel", "conv2d")),
        ("transpose.int", ("device", None)),
        ("baddbmm", ("decomposition", None)),
        ("upsample_bilinear2d_backward", ("decomposition", None)),
        ("digamma", ("missing", None)),
        ("_fft_r2c", ("missing", None)),
    ],
)
def test_a_route_is_known_without_a_device(name, route):
    assert route_of(name) == route
