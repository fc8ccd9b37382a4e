"""batch_norm, instance_norm and weight_norm, beyond their conformance samples."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import kernport
import timed_chip
from fakes import PORTABLE
from kernport.backends import caches
from kernport.backends.scope import current_token
from kernport.integrations import overrides
from kernport.kernels.batch_norm import launches
from kernport.ops import batch_norm, instance_norm, weight_norm
from kernport.planning import selection
from kernport.testing import compare_with_pytorch, observe

both = pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])


def arguments(device, samples=2):
    """The input, the running statistics and the parameters."""
    generator = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, 3, 5, generator=generator) + 2
    mean, variance, weight, bias = (t.clone().to(device) for t in torch.rand(4, 3, generator=generator))
    return x.to(device).requires_grad_(), mean, variance, weight.requires_grad_(), bias.requires_grad_()


def step(function, x, mean, variance, weight, bias):
    """All that one training step leaves."""
    y = function(x, mean, variance, weight, bias, True)
    return y, mean, variance, *torch.autograd.grad(y.sin().sum(), (x, weight, bias))


def ran(plans):
    return {(plan.op, plan.backward) for plan in plans if plan.kernel}


def test_running_statistics_move_by_the_momentum_and_use_the_unbiased_variance(device):
    x = torch.tensor([[[1.0, 3.0]], [[5.0, 11.0]]], device=device)
    for function, unbiased in (batch_norm, 56 / 3), (instance_norm, (2 + 18) / 2):
        mean, variance = torch.zeros(1, device=device), torch.ones(1, device=device)
        for _ in range(2):
            function(x, mean, variance, None, None, True, 0.5)
        assert [mean.item(), variance.item()] == pytest.approx([0.75 * 5, 0.25 + 0.75 * unbiased])


@both
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, partial(FlopCounterMode, display=False)])
def test_version_counters_rise_only_where_pytorchs_do(device, name, mode):
    def counted(ops):
        x, mean, variance, *parameters = arguments(device)
        with mode():
            getattr(ops, name)(x, mean, variance, *parameters, True)
        return mean, variance, mean._version > 0, variance._version > 0

    assert_close(counted(kernport.ops), counted(F))


@both
def test_statistics_made_in_inference_mode_are_updated(device, name):
    with torch.inference_mode():
        ours, theirs = arguments(device), arguments(device)
        getattr(kernport.ops, name)(*ours, True), getattr(F, name)(*theirs, True)
    assert_close(ours, theirs)


def test_evaluations_gradient_survives_a_later_update(device):
    x, mean, variance, weight, bias = arguments(device)
    expected = (weight / (variance + 1e-5).sqrt())[:, None].expand_as(x)
    y = batch_norm(x, mean, variance, weight, bias)
    batch_norm(x, mean, variance, weight, bias, True)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@both
def test_tuned_first_call_updates_once(name, install, monkeypatch):
    monkeypatch.setattr(selection, "load_on_device", timed_chip.load)
    monkeypatch.setattr(timed_chip, "clock", timed_chip.Clock())
    install("acme", "from timed_chip import kernport_match_device, kernport_runtime\n" + PORTABLE)
    ours, theirs = arguments("cpu"), arguments("cpu")
    with kernport.autotune(), kernport.strict():
        assert_close(getattr(kernport.ops, name)(*ours, True), getattr(F, name)(*theirs, True))
    assert len(timed_chip.clock.timed) > 1
    assert_close(ours, theirs)


@both
def test_compiled_step_updates_once_at_each_size(plans, device, name):
    compiled = torch.compile(getattr(kernport.ops, name), backend="aot_eager", fullgraph=True, dynamic=True)
    for samples in 2, 4:
        expected = step(getattr(F, name), *arguments(device, samples))
        assert_close(step(compiled, *arguments(device, samples)), expected)
    assert ran(plans) == {(name, False), (name, True)}


@both
def test_compiled_reference_updates_once(name):
    with kernport.use_backend("reference"):
        compiled = torch.compile(getattr(kernport.ops, name), backend="eager", fullgraph=True)
        assert_close(step(compiled, *arguments("cpu")), step(getattr(F, name), *arguments("cpu")))


def test_exported_and_fx_graphs_update_once_a_call(device):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)

    x, expected = arguments(device)[0].detach(), nn.BatchNorm1d(3, device=device)
    expected(x)
    exported = torch.export.export(Model(3, device=device), (x,)).module()
    graph = make_fx(partial(batch_norm, training=True))(x, *arguments(device)[1:3])
    mean, variance = torch.zeros(3, device=device), torch.ones(3, device=device)
    exported(x), graph(x, mean, variance)
    assert all("kernport.batch_norm" in traced.code for traced in (exported, graph))
    for found in (exported.running_mean, exported.running_var), (mean, variance):
        assert_close(found, (expected.running_mean, expected.running_var))


def test_registered_op_passes_opcheck(device):
    tensors, options = kernport.get_op("batch_norm").spec.arguments(*arguments(device), True)
    given, checks = (*tensors, *options, current_token()), ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.kernport.batch_norm, given, test_utils=checks).values()) == {
        "SUCCESS"
    }


def test_asking_about_a_call_updates_nothing(device):
    x, mean, variance, *_ = arguments(device)
    assert kernport.explain("batch_norm", x, mean, variance, training=True).kernel == "batch_norm_tiled"
    assert_close((mean, variance), arguments(device)[1:3], rtol=0, atol=0)


def test_asking_about_a_call_that_pytorch_must_try_updates_nothing():
    x, mean, variance, weight, _ = arguments("cpu")  # where PyTorch takes such a weight
    with kernport.simulate("h100"), kernport.strict():
        assert kernport.explain("batch_norm", x, mean, variance, weight[None], training=True).kernel is None
    assert_close((mean, variance), arguments("cpu")[1:3], rtol=0, atol=0)


def test_call_that_enable_declines_updates_once(monkeypatch):
    def call():
        x, mean, variance, weight, _ = arguments("cpu")
        return F.batch_norm(x, mean, variance, weight[None], training=True), mean, variance

    expected = call()
    monkeypatch.setattr(overrides, "_policy", lambda *_, **__: overrides._Policy(1, False, current_token()))
    with kernport.simulate("h100"), kernport.enable("batch_norm"):
        assert_close(call(), expected)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("batch_norm", lambda: nn.BatchNorm2d(2, momentum=None)),
        ("batch_norm", lambda: nn.BatchNorm2d(2).eval()),
        ("instance_norm", lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True)),
        ("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 3, 2))),
        ("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3), dim=None)),
    ],
)
def test_enable_sends_modules_to_the_kernels(device, name, make):
    def train(module):
        for x in batches:
            module(x).sin().sum().backward()
        return module.state_dict(), [parameter.grad for parameter in module.parameters()]

    module, batches = make().to(device), torch.randn(2, 2, 2, 3, 4, device=device)
    expected = train(copy.deepcopy(module))
    with kernport.enable(name), observe() as plans:
        assert_close(train(module), expected, rtol=1e-4, atol=1e-4)
    assert ran(plans) == {(name, False), (name, True)}


@pytest.mark.parametrize(("samples", "channels"), [(3, 1), (1, 3)])
def test_images_of_one_row_take_a_transposed_upstream_gradient(device, samples, channels):
    """PyTorch's CPU kernel misreads that layout."""
    x = torch.randn(samples, channels, 1, 9, device=device, requires_grad=True)
    upstream = torch.randn(9, channels, 1, samples, device=device).transpose(0, -1)
    y = instance_norm(x, x.new_zeros(channels), x.new_full([channels], 4), use_input_stats=False, eps=1e-12)
    assert_close(torch.autograd.grad(y, x, upstream)[0], upstream / 2)


@pytest.mark.parametrize("chip", ["mlu590", "ascend910b"])
def test_gradient_summed_over_many_short_rows_stays_accurate(chip):
    x, bias = torch.zeros(600, 2, 2), torch.zeros(2, requires_grad=True)
    with kernport.simulate(chip), kernport.strict():
        y = batch_norm(x, torch.zeros(2), torch.ones(2), torch.ones(2), bias)
        (gradient,) = torch.autograd.grad(y, bias, torch.full_like(x, 0.1))
    assert_close(gradient, torch.full([2], 120.0), rtol=1e-6, atol=0)


def test_kit_finds_a_wrong_update(device, monkeypatch):
    right = launches._arguments
    monkeypatch.setattr(launches, "_arguments", lambda *given: right(*given) | {"bessel": 1.0})
    caches.clear()
    problems = compare_with_pytorch("batch_norm", (*arguments(device), True))
    caches.clear()
    assert [problem.split(" has ")[0] for problem in problems] == ["the updated running_var"]


@pytest.mark.parametrize("shape", [(4, 1, 300), (2, 1, 40_000), (3000, 2)])
def test_variance_survives_a_large_mean(device, shape):
    x = 1e4 + torch.randn(shape, device=device) / 10
    mean, variance = torch.zeros(2, shape[1], device=device)
    batch_norm(x, mean, variance, training=True, momentum=1.0)
    exact = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1)
    assert_close((variance.double(), mean.double()), exact, rtol=1e-4, atol=0)


def test_running_mean_of_one_short_sample_is_as_accurate_as_a_plain_sum():
    x = torch.randn(1, 3, 150, generator=torch.Generator().manual_seed(2))
    mean, variance = torch.zeros(2, 3)
    with kernport.simulate("h100"), kernport.strict():
        batch_norm(x, mean, variance, training=True, momentum=1.0)
    assert_close(mean.double(), x.double().mean((0, 2)), rtol=0, atol=1.43e-8)  # what the kit allows


@pytest.mark.parametrize(("chip", "schedule"), [("h100", "tiled"), ("mlu590", "looped")])
def test_rounding_errors_of_a_mean_near_zero_average_out(chip, schedule):
    """Summing `x - mean` would leave an error near 8e-9, however long the channel is."""
    x = torch.randn(2, 24, 2100, generator=torch.Generator().manual_seed(0))
    mean, variance = torch.zeros(2, 24)
    with kernport.simulate(chip), kernport.strict(), observe() as plans:
        batch_norm(x, mean, variance, training=True, momentum=1.0)
    assert plans[0].kernel == f"batch_norm_{schedule}"
    assert (mean - x.double().mean((0, 2))).square().mean().sqrt() < 3e-9


def test_variance_survives_a_start_unlike_the_rest(plans, device):
    x = 1000 + torch.randn(70, 1, 64, device=device)
    x[0] = 0
    mean, variance = torch.zeros(2, 1, device=device)
    with kernport.simulate(None if x.is_cuda else "ascend910b"):  # it takes one sample per step
        batch_norm(x, mean, variance, training=True, momentum=1.0)
    assert variance.item() == pytest.approx(x.double().var().item(), rel=1e-6)


@both
def test_constant_channel_gives_its_bias(device, name):
    x, bias = torch.full((3, 2, 7, 7), 1234.567, device=device), torch.tensor([0.5, -2.0], device=device)
    y = getattr(kernport.ops, name)(x, None, None, None, bias, True)
    assert torch.equal(y, bias[:, None, None].expand_as(x))


@both
@pytest.mark.parametrize("training", [False, True])
def test_channels_last_result_is_laid_out_as_pytorchs(device, name, training):
    x = torch.randn(2, 4, 2, 3, 3, device=device).contiguous(memory_format=torch.channels_last_3d)
    given = x[:, :3], *arguments(device)[1:], training
    assert getattr(kernport.ops, name)(*given).stride() == getattr(F, name)(*given).stride()


@pytest.mark.parametrize(
    "call",
    [
        lambda ops, x, *vectors: ops.batch_norm(x, *vectors, True),
        lambda ops, x, *vectors: ops.batch_norm(x, *vectors, False),
        lambda ops, x, *vectors: ops.instance_norm(x, *vectors, True),
    ],
)
def test_second_derivative(device, call):
    def second(ops):
        x, *vectors = arguments(device)
        (dx,) = torch.autograd.grad(call(ops, x, *vectors).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, *vectors[2:]))

    assert_close(second(kernport.ops), second(F), rtol=1e-4, atol=1e-4)


def test_second_derivative_of_weight_norm(device):
    v, g = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (1, 3, 1)))

    def second(function):
        (dv,) = torch.autograd.grad(function(v, g, 1).sin().sum(), v, create_graph=True)
        return torch.autograd.grad(dv.square().sum(), (v, g))

    assert_close(second(weight_norm), second(torch._weight_norm))


def test_weight_norm_reads_minus_one_as_the_whole_tensor(device):
    v, g = torch.tensor([[3.0, 0], [0, 4]], device=device), torch.tensor(10.0, device=device)
    assert_close(weight_norm(v, g, -1), 2 * v)


def test_weight_norm_refuses_a_short_g_that_pytorch_would_read_past(device):
    with pytest.raises(RuntimeError, match="expects g to have 4 elements"):
        weight_norm(torch.ones(4, 8, device=device), torch.ones(3, 1, device=device))


def test_compiled_weight_norm_has_its_gradients(plans, device):
    v, g = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (3, 1)))
    compiled = torch.compile(weight_norm, backend="aot_eager", fullgraph=True, dynamic=True)
    found = [torch.autograd.grad(f(v, g).sin().sum(), (v, g)) for f in (compiled, torch._weight_norm)]
    assert_close(*found)
    assert ran(plans) == {("weight_norm", False), ("weight_norm", True)}
