"""token_logprobs: its precision, and what it holds for the backward."""

import math

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.explanation import explain_on
from kernport.launch.binding import load_nothing
from kernport.ops import token_logprobs
from kernport.specs.linear_losses import token_logprobs as spec
from kernport.testing.comparison import compare_with_pytorch
from kernport.testing.dry_run import meta

BF16 = torch.bfloat16
EVERY_RESULT = {"entropy": True, "top1": True, "mean_logit": True}
either_backend = pytest.mark.parametrize("backend", ["cuda", "reference"])


def of_logits(logits, targets, device, backend="cuda", **options):
    """The results for these logits, which are the bias, and the gradients of `logprobs` and `entropy`."""
    bias = torch.tensor(logits, device=device, requires_grad=True)
    x, weight = bias.new_zeros(len(targets), 8), bias.new_zeros(len(logits), 8)
    with kernport.strict(backend == "cuda"), kernport.use_backend(backend):
        found = token_logprobs(
            x, weight, torch.tensor(targets, device=device), linear_bias=bias, **EVERY_RESULT, **options
        )
    return found, *(torch.autograd.grad(each.sum(), bias, retain_graph=True)[0] for each in found[:2])


@either_backend
@pytest.mark.parametrize("classes", [4, 4200])
@pytest.mark.parametrize("lead", [20.0, 60.0])
def test_nearly_certain_token_keeps_its_relative_precision(device, backend, classes, lead):
    found, gradient, entropy_gradient = of_logits(
        [100.0] * (classes - 1) + [100 + lead], [classes - 1], device, backend
    )
    rest = (classes - 1) * math.exp(-lead)
    ours = [
        found.logprobs,
        found.entropy,
        gradient[-1],
        gradient[0],
        entropy_gradient[-1],
        entropy_gradient[0],
    ]
    exact = [-rest, rest * (1 + lead), rest, -math.exp(-lead), -rest * lead, lead * math.exp(-lead)]
    assert [each.item() for each in ours] == pytest.approx(exact, rel=3e-5, abs=0)


def test_entropy_is_precise_where_the_model_is_certain_of_another_class(device):
    found, *_ = of_logits([0.0, 40.0, 0.0], [0], device)
    assert (found.logprobs.item(), found.entropy.item()) == pytest.approx(
        (-40, 82 * math.exp(-40)), rel=1e-5, abs=0
    )


@either_backend
@pytest.mark.parametrize("ties", [(1, 2), (5, 4100), (4100, 4199)], ids=str)
def test_first_of_tied_classes_is_the_top_one(device, backend, ties):
    logits = [50.0 * (index in ties) for index in range(4200)]
    found, *_ = of_logits(logits, [*ties, 0], device, backend)
    assert found.top1.tolist() == [True, False, False]
    assert found.logprobs.tolist() == pytest.approx([-math.log(2), -math.log(2), -50 - math.log(2)])


@either_backend
def test_masked_classes_count_for_nothing(device, backend):
    found, gradient, entropy_gradient = of_logits([-math.inf] * 4198 + [1.0, 1.0], [4199], device, backend)
    assert (found.logprobs.item(), found.entropy.item()) == pytest.approx((-math.log(2), math.log(2)))
    assert (gradient[-3:].tolist(), gradient.count_nonzero(), entropy_gradient.abs().max()) == (
        [0, -0.5, 0.5],
        2,
        0,
    )


@either_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logit_that_is_no_number_gives_nan(device, backend, bad):
    found, *_ = of_logits([0.0, bad, 0.0], [0, 1], device, backend)
    assert (found.logprobs.isnan().all(), found.entropy.isnan().all(), found.top1.any()) == (
        True,
        True,
        False,
    )


@either_backend
@pytest.mark.parametrize("tokens", [6, 200])
def test_ignored_token_gives_zero_and_spoils_no_gradient_with_its_nan(device, backend, tokens):
    x, weight = (torch.randn(rows, 16, device=device) for rows in (tokens, 70))
    target = torch.randint(70, [tokens], device=device)
    target[1::2], x[1::2] = -100, math.nan

    def results(x, target):
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        with kernport.strict(backend == "cuda"), kernport.use_backend(backend):
            found = token_logprobs(*leaves, target, max_targets=tokens // 2, **EVERY_RESULT)
        return *found, *torch.autograd.grad(found.logprobs.sum() + found.entropy.sum(), leaves)

    (*per_token, dw), (*expected, expected_dw) = results(x, target), results(x[::2], target[::2])
    assert_close([*(each[::2] for each in per_token), dw], [*expected, expected_dw])
    assert [each[1::2].count_nonzero().item() for each in per_token] == [0] * 5


@pytest.mark.parametrize("held_classes", [0, 32768, 2**20], ids=["none", "some", "all"])
def test_held_and_recomputed_classes_give_one_result(plans, device, monkeypatch, held_classes):
    monkeypatch.setattr(spec, "MAX_HELD_BYTES", 2 * 2 * held_classes)
    x, weight = (torch.randn(rows, 8, device=device, dtype=BF16) for rows in (2, 33000))
    call = x, weight, torch.tensor([5, 32999], device=device), {"entropy": True}
    assert compare_with_pytorch("token_logprobs", call) == []
    logits = plans[0].problem.tensors["logits"]
    assert (logits.span // 2 if logits else 0) == min(held_classes, 32960)
    with torch.no_grad():
        frozen = token_logprobs(*call[:3]).logprobs
    assert torch.equal(token_logprobs(x.requires_grad_(), *call[1:3]).logprobs, frozen)


def test_kept_graph_leaves_the_held_logits_intact(device):
    x, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (5, 130))
    total = token_logprobs(x, weight, torch.arange(5, device=device)).logprobs.sum()
    assert_close(*(torch.autograd.grad(total, (x, weight), retain_graph=keeps) for keeps in (True, False)))


@pytest.mark.parametrize(
    ("tokens", "low_memory", "mebibytes"),
    [(8192, False, 2374), (8192, True, 0), (32768, False, 4096), (500_000, False, 3906), (2**21, False, 0)],
)
def test_held_logits_stay_within_four_gibibytes(tokens, low_memory, mebibytes):
    call = meta((tokens, 2048)).requires_grad_(), meta((151936, 2048)), meta((tokens,), torch.long)
    with kernport.simulate("h100"):
        plans = explain_on(
            torch.device("cpu"), "token_logprobs", *call, {"low_memory": low_memory}, load=load_nothing
        )
    logits = plans.forward.problem.tensors["logits"]
    assert (2 * logits.span >> 20 if logits else 0) == mebibytes


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("stray", [-1, 8])
def test_target_out_of_range_is_an_error(has_kernels, stray):
    with (
        kernport.simulate("h100" if has_kernels else None),
        pytest.raises(IndexError, match=f"Target {stray} is out"),
    ):
        token_logprobs(torch.randn(2, 4), torch.randn(8, 4), torch.tensor([0, stray]))
