"""kl_div and jsd, beyond their conformance samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport.ops import jsd, kl_div
from training_calls import both


def kl(log_p, log_q):
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


@pytest.mark.parametrize("beta", [0, 0.5, 0.1, 1])
def test_underflow_gives_no_loss_no_gradient_and_no_nan(device, beta):
    student, teacher = (torch.tensor([[0.0, low]], device=device, requires_grad=True) for low in (-120, -110))
    loss = jsd(student, teacher, beta)
    loss.backward()
    # At either end it is a plain KL, whose gradient is the probability itself.
    gradient = {0: -1, 1: 1}.get(beta, 0)
    assert (loss.item(), student.grad.tolist(), teacher.grad.tolist()) == (
        0,
        [[gradient, 0]],
        [[-gradient, 0]],
    )


def test_beta_weighs_the_teacher_and_its_ends_are_forward_and_reverse_kl(device):
    student, teacher = torch.randn(2, 5, 30, device=device).log_softmax(-1)
    mixture = (0.2 * teacher.exp() + 0.8 * student.exp()).log()
    expected = [
        kl(teacher, student),
        0.2 * kl(teacher, mixture) + 0.8 * kl(student, mixture),
        kl(student, teacher),
    ]
    assert_close([jsd(student, teacher, beta) for beta in (0, 0.2, 1)], expected)


@pytest.mark.parametrize("other", [-1.0, -math.inf])
@pytest.mark.parametrize("function", both("jsd"), ids=["kernel", "reference"])
def test_nan_reaches_both_gradients_of_its_class(device, function, other):
    pair = [torch.tensor([-1, x], device=device, requires_grad=True) for x in (math.nan, other)]
    gradients = torch.autograd.grad(function(*pair), pair)
    assert [gradient.isnan().tolist() for gradient in gradients] == [[False, True]] * 2


def test_disjoint_distributions_are_log_two_apart(device):
    student = torch.tensor([[0, -math.inf]], device=device, requires_grad=True)
    loss = jsd(student, student.detach().flip(1))
    loss.backward()
    assert [loss.item(), *student.grad[0].tolist()] == pytest.approx([math.log(2), math.log(2) / 2, 0])


def test_mean_is_over_the_counted_rows_whatever_the_others_hold(device):
    student, teacher = torch.randn(2, 4, 30, device=device).log_softmax(-1)
    student[1] = math.nan
    loss = jsd(student.requires_grad_(), teacher, labels=torch.tensor([3, -100, 0, -100], device=device))
    loss.backward()
    assert_close(loss, jsd(student[::2], teacher[::2]))
    assert student.grad[1::2].count_nonzero() == 0


def test_all_labels_ignored_give_a_nan_loss_and_a_zero_gradient(device):
    student = torch.zeros(2, 4, device=device, requires_grad=True)
    loss = jsd(student, student.detach() - 1, labels=torch.full([2], -100, device=device))
    loss.backward()
    assert (math.isnan(loss.item()), student.grad.count_nonzero()) == (True, 0)


def test_zero_target_adds_nothing_and_has_pytorchs_gradients(device):
    x, target = (torch.tensor(values, device=device, requires_grad=True) for values in ([-1.0, -2], [0.0, 1]))
    losses = [function(x, target, reduction="sum") for function in (kl_div, F.kl_div)]
    assert_close(*([loss, *torch.autograd.grad(loss, [x, target])] for loss in losses), equal_nan=True)
    assert losses[0].item() == 2


def test_broadcast_input_keeps_pytorchs_batch_size(device):
    x, target = torch.randn(1, 8, device=device), torch.rand(4, 8, device=device)
    with kernport.strict(False):
        assert_close(kl_div(x, target, reduction="batchmean"), F.kl_div(x, target, reduction="batchmean"))


@pytest.mark.filterwarnings("ignore:size_average")
def test_takes_the_deprecated_reductions(device):
    x, target = torch.rand(2, 4, 8, device=device)
    for legacy in (False, True), (True, False), (True, None):
        assert_close(kl_div(x, target, *legacy), F.kl_div(x, target, *legacy))
