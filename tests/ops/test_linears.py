"""linears, gated_mlp and rms_norm_rope, beyond their samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.launch.binding import list_bindings
from kernport.specs.linears.samples import mlp, projections
from kernport.testing.calls import example_call
from kernport.testing.compilation import plan_builds
from kernport.testing.conformance import tensor_maker
from kernport.testing.dry_run import planned_example
from kernport.testing.targets import Target

BF16 = torch.bfloat16


def test_linears_is_each_layer_plus_its_scaled_adapter(plans, device):
    make = tensor_maker(torch.float32, device)
    x, weights, others = projections(make, make(2, 5, 24), 16, 8, 40, ranks=(8, 0, 3), biases=True)
    expected = [
        F.linear(x, weight, bias) + (0 if a is None else 1.5 * x @ a.T @ b.T)
        for weight, bias, a, b in zip(
            weights, others["biases"], others["lora_a"], others["lora_b"], strict=True
        )
    ]
    assert_close(ops.linears(x, weights, **others), tuple(expected))
    assert [plan.kernel for plan in plans] == ["linears_chained"]


def test_rms_norm_rope_is_the_norm_and_then_the_rotation(plans, device):
    make = tensor_maker(torch.float32, device)
    q, weight, cos, sin = make(2, 5, 3, 16).transpose(1, 2), make(16), make(1, 5, 16), make(1, 5, 16)
    normed = F.rms_norm(q, (16,), weight + 1, 0.1)
    expected = normed * cos + torch.cat([-normed[..., 8:], normed[..., :8]], -1) * sin
    found = ops.rms_norm_rope(q, weight, cos, sin, 0.1, weight_offset=1.0)
    assert_close(found, expected)
    assert (found.stride(), plans[0].kernel) == (q.stride(), "rms_norm_rope_heads")


@pytest.mark.parametrize("op", ["linears", "gated_mlp"])
def test_float32_weights_get_gradients_that_were_never_rounded_to_bfloat16(plans, device, op):
    make = tensor_maker(torch.float32, device)
    x, *weights, _, _ = mlp(make, make(40, 16), 24)
    weights = [each.requires_grad_() for each in weights[: 3 if op == "gated_mlp" else 2]]
    with torch.autocast(device.type, BF16):
        results = [ops.gated_mlp(x, *weights)] if op == "gated_mlp" else ops.linears(x, weights)
    found = torch.autograd.grad(results, weights, [torch.randn_like(y) for y in results])
    assert [y.dtype for y in results] == [BF16] * len(results)
    assert [(each != each.bfloat16()).float().mean() > 0.9 for each in found] == [True] * len(weights)
    assert [bool(plan.kernel) for plan in plans] == [True, True]


def saved_shapes(call):
    shapes = []
    with saved_tensors_hooks(lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x):
        call()
    return [shape for shape in shapes if 7 in shape]


def test_only_what_the_gradients_need_is_saved_for_each_token(device):
    make = tensor_maker(BF16, device)
    x, weights, adapters = projections(make, make(7, 16).requires_grad_(), 32, 24, ranks=(8, 8))
    assert saved_shapes(lambda: ops.linears(x, weights)) == []
    adapters["lora_b"][0].requires_grad_()
    assert saved_shapes(lambda: ops.linears(x, weights, **adapters)) == [(7, 16), (7, 16)]
    *arguments, _ = mlp(make, x, 40)
    assert saved_shapes(lambda: ops.gated_mlp(*arguments)) == [(7, 16), (7, 40), (7, 40)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.linears(x, w), "a sequence of 1 to 3 weights"),
        (lambda x, w: ops.linears(x, [w, w], [None]), "biases to have a tensor or None for each of 2 layers"),
        (lambda x, w: ops.linears(x, [w, None]), r"weights\[1\] to be a floating-point tensor"),
        (lambda x, w: ops.linears(x, [w], [x[0]]), r"a bias of \[4\], but got \[8\]"),
        (lambda x, w: ops.linears(x, [w], lora_a=[x], lora_b=[w]), "an adapter of the shapes"),
        (lambda x, w: ops.linears(x, [w], lora_a=[x], lora_rows=[x]), "lora_a or lora_rows, but got both"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T.half()), "weights in the input's dtype"),
    ],
)
def test_bad_argument_is_named(plans, device, call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.ones(2, 8, device=device), torch.ones(4, 8, device=device))
    assert plans == []


def launches(plan):
    return {binding.function.fn.__name__ for binding in list_bindings(plan.launch, plan.config)}


def test_hopper_puts_the_gate_into_the_epilogues_but_for_decoding():
    training = planned_example("h100", "gated_mlp", (8, 2048))
    assert "gate_up_kernel" in launches(training.forward)
    assert "down_dgrad_kernel" in launches(training.backward)
    with torch.no_grad():
        kernels = [planned_example("h100", "gated_mlp", (n, 2048)).kernel for n in (8, 1000)]
    assert kernels == ["gated_mlp_chained", "gated_mlp_warp_specialized"]


def test_simulator_says_why_it_passes_over_a_gluon_kernel():
    make = tensor_maker(BF16, "cpu")
    with kernport.simulate("h100"), kernport.testing.observe() as plans:
        ops.gated_mlp(*mlp(make, make(200, 16), 16)[:-1])
    assert (plans[0].kernel, [each.reason for each in plans[0].refusals]) == (
        "gated_mlp_chained",
        ["the simulator cannot run it"],
    )


@pytest.mark.parametrize(
    ("op", "shapes", "variant"),
    [
        ("linears", [(n, 4096) for n in (8192, 2, 17, 40001)], {"rank": 16}),
        ("gated_mlp", [(n, 4096) for n in (8192, 2, 17, 40001)], {"rank": 16, "width": 14336}),
        ("rms_norm_rope", [(4, n, 16, 128) for n in (2048, 2, 17, 9001)], {}),
    ],
)
def test_no_count_of_tokens_in_training_needs_another_binary(op, shapes, variant):
    spec, target = kernport.get_op(op).spec, Target(backend="cuda", simulated="h100")
    calls = [example_call(spec, kernport.Benchmark(shape=shape, variant=variant)) for shape in shapes]
    assert len(plan_builds(target, calls)) == len(plan_builds(target, calls[:1])) > 0
