"""cross_entropy, beyond its conformance samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport.backends.scope import scoped
from kernport.explanation import explain_on
from kernport.launch.binding import list_bindings, load_nothing
from kernport.ops import cross_entropy, linear_cross_entropy
from kernport.testing import compare_with_pytorch
from kernport.testing.dry_run import meta


def fused(logits, target, **keywords):
    """The same loss through an identity head."""
    return linear_cross_entropy(logits, torch.eye(logits.shape[1]).to(logits), target, **keywords)


either = pytest.mark.parametrize("loss", [cross_entropy, fused])


def logits_and_target(device, rows=6, classes=40):
    return torch.randn(rows, classes, device=device, requires_grad=True), torch.randint(
        classes, [rows], device=device
    )


@either
def test_softcap_and_z_loss_have_the_documented_meaning(device, loss):
    logits, weight = (
        torch.tensor([[0.0, 2], [9, 9], [0, 0]], device=device),
        torch.tensor([1.0, 3], device=device),
    )
    capped = 2 * math.tanh(1)
    sums = [math.log(1 + math.exp(capped)), math.log(2)]
    expected = (3 * (sums[0] - capped) + sums[1]) / 4 + 0.5 * (sums[0] ** 2 + sums[1] ** 2) / 2
    target = torch.tensor([1, -100, 0], device=device)
    assert loss(logits, target, weight=weight, softcap=2.0, z_loss=0.5).item() == pytest.approx(expected)


@either
@pytest.mark.parametrize("softcap", [1e-50, 1e-40, 1e39, math.inf, math.nan])
def test_softcap_outside_float32_is_refused(device, loss, softcap):
    with pytest.raises(ValueError, match="softcap must be"):
        loss(*logits_and_target(device), softcap=softcap)


@either
@pytest.mark.parametrize(("softcap", "expected"), [(2.0**-126, math.log(2)), (3e38, math.log(1 + math.e**5))])
def test_softcap_at_either_end_of_float32_flattens_or_keeps_the_logits(device, loss, softcap, expected):
    logits, target = torch.tensor([[0.0, 5]], device=device), torch.tensor([0], device=device)
    assert loss(logits, target, softcap=softcap).item() == pytest.approx(expected)


@either
@pytest.mark.parametrize("rows", [3, 520])
def test_all_labels_ignored_give_a_nan_loss_and_a_zero_gradient(device, loss, rows):
    logits, target = logits_and_target(device, rows, 8)
    result = loss(logits, target.fill_(-100))
    result.backward()
    assert (math.isnan(result.item()), logits.grad.count_nonzero()) == (True, 0)


@either
@pytest.mark.parametrize("chip", ["h100", "mlu590", "ascend910b"])
@pytest.mark.parametrize("stray", [4, -1, 2**32 + 1])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_label_out_of_range_raises_pytorchs_error_and_is_never_read(loss, chip, stray, reduction):
    # An out-of-bounds read would be the simulator's KernelError instead.
    with (
        kernport.simulate(chip),
        kernport.strict(),
        pytest.raises(IndexError, match=f"Target {stray} is out of bounds"),
    ):
        loss(torch.zeros(2, 4), torch.tensor([0, stray]), weight=torch.ones(4), reduction=reduction)


@either
def test_micro_batches_add_up_to_one_batch(device, loss):
    logits, target = logits_and_target(device)
    target[:2] = -100
    accumulated = sum(
        loss(logits[rows], target[rows], reduction="sum") / 4 for rows in (slice(3), slice(3, 6))
    )
    whole = F.cross_entropy(logits, target)
    assert_close(
        (accumulated, torch.autograd.grad(accumulated, logits)), (whole, torch.autograd.grad(whole, logits))
    )


def test_underflow_keeps_the_loss_finite(device):
    logits = torch.tensor([[0, -200, -1e4]] * 3, device=device)
    assert cross_entropy(logits, torch.arange(3, device=device), reduction="none").tolist() == [0, 200, 1e4]


def test_very_wide_row(device):
    logits = torch.zeros(1, 65537, device=device, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([65536], device=device))
    loss.backward()
    assert [loss.item(), *logits.grad[0, -2:].tolist()] == pytest.approx(
        [math.log(65537), 1.525856e-5, -0.9999847]
    )


def test_ignored_row_gets_a_zero_gradient_whatever_it_holds(device):
    logits = torch.tensor([[0, 0], [math.nan, math.inf]], device=device, requires_grad=True)
    cross_entropy(logits, torch.tensor([0, -100], device=device)).backward()
    assert logits.grad.tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("pixels", [8, 9, 264])
def test_ignored_pixel_does_not_reach_its_neighbours(device, pixels):
    logits, target = torch.zeros(2, 2, pixels, device=device), torch.zeros(2, pixels, device=device).long()
    logits[:, :, 1:], target[:, 1:] = math.nan, -100
    loss = cross_entropy(logits.requires_grad_(), target, label_smoothing=0.5)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert logits.grad[:, :, 0].flatten().tolist() == pytest.approx([-0.125, 0.125] * 2)
    assert logits.grad[:, :, 1:].count_nonzero() == 0


def test_logits_can_be_used_again(device):
    leaf, target = logits_and_target(device)
    gradients = []
    for loss in cross_entropy, F.cross_entropy:
        logits = leaf * 1
        gradients.append(torch.autograd.grad(logits.square().sum() + loss(logits, target), leaf))
        assert_close(logits, leaf, rtol=0, atol=0)
    assert_close(*gradients)


@pytest.mark.parametrize(
    "view", [lambda t: t.flatten(0, 1), lambda t: t[:, 1:].transpose(1, 2)], ids=["flat", "shifted"]
)
def test_overwrite_input_puts_the_gradient_where_the_logits_were(device, view):
    leaf = torch.randn(2, 3, 1027, device=device, requires_grad=True)
    logits = view(leaf * 1)
    target = torch.randint(1027, logits[:, 0].shape, device=device)
    loss = cross_entropy(logits, target, overwrite_input=True)
    assert_close(logits, view(leaf), rtol=0, atol=0)  # intact until the backward
    (gradient,) = torch.autograd.grad(loss, logits)
    expected = view(leaf).detach().requires_grad_()
    assert_close(gradient, torch.autograd.grad(F.cross_entropy(expected, target), expected)[0])
    assert gradient.data_ptr() == logits.data_ptr()


def test_overwrite_input_waits_for_the_last_backward(device):
    logits, target = logits_and_target(device)
    loss = cross_entropy(logits, target, overwrite_input=True)
    first, second = (torch.autograd.grad(loss, logits, retain_graph=keeps)[0] for keeps in (True, False))
    assert_close(first, second, rtol=0, atol=0)
    assert first.data_ptr() != second.data_ptr() == logits.data_ptr()


def test_overwrite_input_spares_rows_that_share_memory(device):
    row, target = torch.randn(40, device=device, requires_grad=True), torch.arange(3, device=device)
    ours = torch.autograd.grad(cross_entropy(row.expand(3, 40), target, overwrite_input=True), row)
    assert_close(ours, torch.autograd.grad(F.cross_entropy(row.expand(3, 40), target), row))


def test_op_that_still_needs_overwritten_logits_raises(device):
    leaf, target = logits_and_target(device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(leaf.tanh(), target, overwrite_input=True).backward()


def test_transposed_logits_get_a_gradient_that_their_producer_need_not_copy(device):
    logits, target = (
        torch.randn(2, 3, 40, device=device, requires_grad=True),
        torch.ones(2, 3, device=device).long(),
    )
    assert torch.autograd.grad(cross_entropy(logits.transpose(1, 2), target), logits)[0].is_contiguous()


@either
def test_probability_targets_get_the_reference_and_say_so(device, loss):
    logits, target = torch.randn(2, 4, 9, device=device)
    with pytest.raises(kernport.NoKernelError, match="no class indices"):
        loss(logits, target.softmax(-1))
    with kernport.strict(False):
        assert_close(loss(logits, target.softmax(-1)), F.cross_entropy(logits, target.softmax(-1)))


@pytest.mark.filterwarnings("ignore:size_average")
def test_takes_pytorchs_rarer_arguments(device):
    logits, target = logits_and_target(device)
    for args in (logits, target.byte()), (logits[0], target[:1]), (logits, target, None, False, 3, True):
        assert_close(cross_entropy(*args), F.cross_entropy(*args))


@pytest.mark.parametrize("classes", [2, 21, 100, 197, 600, 1001, 20000])
def test_each_shape_of_tile_matches_pytorch(plans, device, classes):
    call = *logits_and_target(device, 70 if classes < 2000 else 1, classes), {"label_smoothing": 0.1}
    with scoped(limits={"cores": 1}):
        assert compare_with_pytorch("cross_entropy", call) == []
    threads_per_row = 32 * plans[0].config.num_warps / plans[0].config.meta["BLOCK_ROWS"]
    assert threads_per_row <= 8 if classes < 2000 else threads_per_row == 1024


@pytest.mark.parametrize(
    ("shape", "forward_rows", "run", "vector"),
    [((16, 21, 256, 256), 128, 8, 8), ((16, 21, 257, 257), 128, 8, 1), ((4, 32000, 1024), 16, 1, 8)],
)
def test_classes_before_pixels_get_their_own_tiles_and_vectors(shape, forward_rows, run, vector):
    call = meta(shape).requires_grad_(), meta((shape[0], *shape[2:]), torch.long)
    with kernport.simulate("h100"):
        found = explain_on(torch.device("cpu"), "cross_entropy", *call, load=load_nothing)
    forward, backward = (
        list_bindings(p.launch, p.config)[0].scalars for p in (found.forward, found.backward)
    )
    assert (forward["BLOCK_ROWS"], forward["RUN"], forward["ROW_VECTOR"]) == (forward_rows, run, vector)
    assert (backward["BLOCK_ROWS"], backward["ROW_VECTOR"]) == (256, vector)


def test_smoothed_mean_over_targets_that_weigh_nothing_is_nan(device):
    logits, target = torch.randn(2, 4, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    assert cross_entropy(logits, target, torch.arange(4.0, device=device), label_smoothing=0.1).isnan()


@pytest.mark.parametrize("weighted", [False, True])
def test_no_classes_give_an_empty_gradient(device, weighted):
    logits, target = (
        torch.empty(2, 0, device=device, requires_grad=True),
        torch.full([2], -100, device=device),
    )
    loss = cross_entropy(logits, target, torch.empty(0, device=device) if weighted else None, reduction="sum")
    loss.backward()
    assert (loss.item(), logits.grad.shape) == (0, (2, 0))
