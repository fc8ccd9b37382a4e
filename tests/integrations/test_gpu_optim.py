"""`kernport.optim.AdamW` on a GPU: real sizes, graphs, host syncs and compiles."""

import math

import pytest
import torch
import triton
from torch.testing import assert_close

import kernport
from kernport.optim import AdamW
from optimizers import OPTIONS, assert_same, give_gradients, kernels_run, parameters, params_of, step

pytestmark = pytest.mark.gpu
MANY = [(1000, 1027), (4096,), (50257,), (), (16, 4096), (7,), (0,)] * 11


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_blocks_are_as_near_to_float64_as_pytorchs_fused_step(plans, device, dtype, amsgrad):
    options = OPTIONS | {"amsgrad": amsgrad}
    ours = AdamW(params := parameters(device, MANY, dtype), **options)
    theirs = torch.optim.AdamW(parameters(device, MANY, dtype), **options, fused=True)
    exact = torch.optim.AdamW([param.detach().double().requires_grad_() for param in params], **options)
    for _ in range(10):
        for own, other, wide in zip(params, params_of(theirs), params_of(exact), strict=True):
            own.grad = other.grad = torch.randn_like(own)
            wide.grad = own.grad.double()
        ours.step(), theirs.step(), exact.step()

    def flat(optimizer, name):
        return torch.cat([optimizer.state[x].get(name, x).detach().flatten() for x in params_of(optimizer)])

    for name in "param", "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq":
        own, other = (flat(each, name) - flat(exact, name).to(device) for each in (ours, theirs))
        assert own.norm() <= 2 * other.norm(), name
        assert own.abs().max() <= 2 * other.abs().max(), name
    assert kernels_run(plans) == ["fused_adamw"] * 10


def test_scaled_and_clipped_steps_never_wait_for_the_device(device):
    ours = AdamW(parameters(device, MANY[:6]), **OPTIONS, eps=1e-3, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(parameters(device, MANY[:6]), **OPTIONS, eps=1e-3)
    scaler = torch.amp.GradScaler()
    for seed, factor in enumerate([1.0, math.inf, 1.0]):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.1 * (1 + seed)
        give_gradients(ours, seed)
        for param in params_of(ours):
            param.grad = factor * scaler.scale(param.grad)
        torch.cuda.set_sync_debug_mode("error")
        try:
            scaler.step(ours)
            scaler.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if factor == 1:
            assert_close(ours.grad_norm, step(theirs, seed=seed, clip=1.0))
    assert_same(ours, theirs)


def test_graph_replays_count_steps_and_read_a_tensor_rate(device):
    lr = torch.tensor([0.1], device=device)
    ours = AdamW(parameters(device), lr, eps=0.1, capturable=True, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(parameters(device), 0.1, eps=0.1)
    step(ours, theirs, clip=1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for seed in range(1, 4):
        theirs.param_groups[0]["lr"] = lr.fill_(0.1 / seed).item()
        give_gradients(theirs, seed)
        torch._foreach_copy_(*([param.grad for param in params_of(each)] for each in (ours, theirs)))
        graph.replay()
        assert_close(ours.grad_norm, step(theirs, seed=seed, clip=1.0))
    step(ours, theirs, clip=1.0)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_first_step_cannot_be_captured(device):
    give_gradients(ours := AdamW(parameters(device), capturable=True), 0)
    with pytest.raises(RuntimeError, match="take a step before"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours.step()


def test_gradients_at_ever_new_addresses_on_two_streams(device, monkeypatch):
    monkeypatch.setattr("kernport.launch.tables._MOST_NUMBERS", 4096)
    shapes, kept = [(1 + at, 9) for at in range(600)], []
    ours = AdamW(parameters(device, shapes), **OPTIONS, eps=0.1, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(parameters(device, shapes), **OPTIONS, eps=0.1)
    for seed, stream in enumerate([torch.cuda.Stream(), torch.cuda.current_stream()] * 3):
        with torch.cuda.stream(stream):
            norm = step(ours, theirs, seed=seed, clip=1.0)
        stream.synchronize()
        kept.append([param.grad for param in params_of(ours)])
        assert_close(ours.grad_norm, norm)
    assert_same(ours, theirs)


def test_groups_may_span_devices(plans, device):
    ours, theirs = (
        kind(parameters(device) + parameters("cpu", seed=1), **OPTIONS, eps=0.1, **options)
        for kind, options in ((AdamW, {"max_grad_norm": 1.0}), (torch.optim.AdamW, {}))
    )
    with kernport.strict(False):
        step(ours, theirs, clip=1.0)
    assert_same(ours, theirs)
    assert kernels_run(plans).count("fused_adamw") == 1


def test_other_sizes_and_rates_compile_nothing(device, monkeypatch):
    step(AdamW(parameters(device, MANY[:6]), max_grad_norm=1.0))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **named: compiled.append(named))
    for count in 5, 64, 90:
        step(
            AdamW(parameters(device, [(1 + 15 * at,) for at in range(count)]), 1 / count, max_grad_norm=count)
        )
    assert compiled == []


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_parameter_of_more_than_2_to_the_31_elements(device):
    param = torch.ones(2**31 + 2**20 + 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    param.grad = torch.zeros_like(param)
    param.grad[-16:] = 2
    ours = AdamW([param], lr=0.5, weight_decay=0.5, max_grad_norm=1.0)
    ours.step()
    assert ours.grad_norm == 8
    assert [float(x) for x in param.detach()[:-16].aminmax()] == [0.75, 0.75]
    assert param[-16:].tolist() == [0.25] * 16
