"""`kernport.nn` beside `torch.nn`."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernport
from kernport.nn import GatedMLP

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def labels(*shape):
    return torch.randint(12, shape)


CASES = {
    "LayerNorm": lambda: ((12,), {"eps": 0.1}, [torch.randn(3, 12)]),
    "LayerNorm-no bias": lambda: (([3, 4],), {"bias": False}, [torch.randn(2, 3, 4)]),
    "LayerNorm-no parameters": lambda: ((12, 1e-5, False), {}, [torch.randn(3, 12)]),
    "RMSNorm": lambda: ((12, 0.1), {}, [torch.randn(3, 12)]),
    "RMSNorm-no parameters": lambda: ((12,), {"elementwise_affine": False}, [torch.randn(3, 12)]),
    "CrossEntropyLoss": lambda: (
        (torch.rand(12),),
        {"ignore_index": 3, "label_smoothing": 0.1, "reduction": "sum"},
        [torch.randn(30, 12), labels(30)],
    ),
    "LinearCrossEntropyLoss": lambda: (
        (8, 12),
        {
            "bias": True,
            "weight": torch.rand(12),
            "ignore_index": 3,
            "label_smoothing": 0.1,
            "reduction": "none",
        },
        [torch.randn(30, 8), labels(30)],
    ),
    "KLDivLoss": lambda: ((), {"reduction": "batchmean", "log_target": True}, list(torch.randn(2, 3, 12))),
}


def result_and_gradients(module, inputs, call=None):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = (module if call is None else call)(*inputs)
    leaves = [leaf for leaf in (*inputs, *module.parameters()) if leaf.requires_grad]
    return result, torch.autograd.grad((result.float() + 1).square().sum(), leaves)


def pytorchs(name):
    if not hasattr(torch.nn, name):
        pytest.skip(f"this torch has no {name}")
    return getattr(torch.nn, name)


@pytest.mark.parametrize("case", CASES)
def test_module_takes_pytorchs_arguments_and_state_and_gives_its_results(plans, device, case):
    name, (args, keywords, inputs) = case.split("-")[0], CASES[case]()
    kinds = getattr(kernport.nn, name), pytorchs(name)
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()] for kind in kinds
    )
    assert ours[: len(theirs)] == theirs
    ours, theirs = (kind(*args, **keywords).to(device) for kind in kinds)
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    inputs = [x.to(device) for x in inputs]
    assert_close(
        result_and_gradients(ours, inputs), result_and_gradients(theirs, inputs), rtol=1e-4, atol=1e-4
    )
    assert [(plan.backend, plan.backward) for plan in plans] == [("cuda", False), ("cuda", True)]


def test_linear_loss_with_further_dims_of_classes_matches_pytorch():
    ours, theirs = (
        kind(8, 12, out_features=(3,), bias=True)
        for kind in (kernport.nn.LinearCrossEntropyLoss, pytorchs("LinearCrossEntropyLoss"))
    )
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(5, 8), labels(5, 3)
    assert_close(result_and_gradients(ours, inputs), result_and_gradients(theirs, inputs))


def test_further_options_reach_the_ops(device):
    x, other, target = *torch.randn(2, 6, 12, device=device), labels(6).to(device)
    norm = kernport.nn.RMSNorm(12, weight_offset=1.0, device=device)
    assert norm.weight.tolist() == [0] * 12
    assert_close(norm(x), F.rms_norm(x, [12]))

    def capped_loss(logits):
        logits = 0.5 * (logits / 0.5).tanh()
        return F.cross_entropy(logits, target) + 0.1 * logits.logsumexp(-1).square().mean()

    assert_close(kernport.nn.CrossEntropyLoss(softcap=0.5, z_loss=0.1)(x, target), capped_loss(x))
    fused = kernport.nn.LinearCrossEntropyLoss(12, 12, softcap=0.5, z_loss=0.1, device=device)
    assert_close(fused(x, target), capped_loss(fused.linear(x)))

    student, teacher, counted = x.log_softmax(-1), other.log_softmax(-1), target != target[0]
    expected = F.kl_div(student[counted], teacher[counted], reduction="batchmean", log_target=True)
    assert_close(kernport.nn.JSDLoss(0.0, ignore_index=int(target[0]))(student, teacher, target), expected)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: GatedMLP(4, 8, "gelu-tanh"), kernport.UnknownNameError, "did you mean 'gelu_tanh'"),
        (lambda: kernport.nn.JSDLoss(2), ValueError, "beta must be between 0 and 1"),
        (
            lambda: kernport.nn.LinearCrossEntropyLoss(4, 8, weight=torch.ones(7)),
            RuntimeError,
            r"shape \[8\]",
        ),
        (
            lambda: kernport.nn.LinearCrossEntropyLoss(4, 8, label_smoothing=2),
            RuntimeError,
            "label_smoothing",
        ),
    ],
)
def test_bad_argument_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def plain(mlp):
    return lambda x: mlp.down_proj(ACTIVATIONS[mlp.activation](mlp.gate_proj(x)) * mlp.up_proj(x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8)], ids=str)
@pytest.mark.parametrize("frozen", [(), ("down_proj",), ("gate_proj", "up_proj")], ids=str)
def test_gated_mlp_matches_the_plain_one(plans, device, activation, shape, frozen):
    mlp, x = GatedMLP(8, 21, activation, bias=True, device=device), torch.randn(shape, device=device)
    for name in frozen:
        getattr(mlp, name).requires_grad_(False)
    assert_close(result_and_gradients(mlp, [x]), result_and_gradients(mlp, [x], plain(mlp)))
    assert [bool(plan.kernel) for plan in plans] == [x.numel() > 0] * 2


@pytest.mark.parametrize("chip", ["h100", "mi300x", "mlu590", None])
def test_gated_mlp_keeps_two_wide_tensors_for_the_backward_not_four(chip):
    mlp, x = GatedMLP(8, 21), torch.randn(5, 8)

    def count_wide(call):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
            result = result_and_gradients(mlp, [x], call)
        return kept.count((5, 21)), result

    with kernport.simulate(chip), kernport.strict(chip is not None):
        (ours, result), (theirs, expected) = count_wide(mlp), count_wide(plain(mlp))
    assert (ours, theirs) == (2, 4)
    assert_close(result, expected)


def test_gated_mlp_takes_autocast_changes_in_place_checkpoints_and_second_derivatives(device):
    mlp, x = GatedMLP(8, 24, bias=True, device=device), torch.randn(2, 3, 8, device=device)

    def mixed(call):
        return torch.autocast(device.type, torch.bfloat16)(call)

    def slope(call):
        return lambda x: torch.autograd.grad(call(x).square().sum(), x, create_graph=True)[0]

    for wrap, tolerance in (
        (mixed, 0.06),
        (lambda call: lambda x: call(x).mul_(2), 1e-5),
        (lambda call: lambda x: checkpoint(call, x, use_reentrant=False), 1e-5),
        (slope, 1e-5),
        (lambda call: torch.compile(call, fullgraph=True, backend="aot_eager"), 1e-5),
    ):
        ours, theirs = (result_and_gradients(mlp, [x], wrap(call)) for call in (mlp, plain(mlp)))
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
