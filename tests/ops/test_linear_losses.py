"""linear_cross_entropy and linear_jsd: their memory, their work and their precision."""

import inspect
from itertools import product
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport.explanation import explain_on
from kernport.kernels.linear_losses import gemms as gemm_module
from kernport.kernels.linear_losses import scaled, schedules
from kernport.launch.binding import load_nothing
from kernport.ops import jsd, linear_cross_entropy, linear_jsd
from kernport.testing import observe
from kernport.testing.dry_run import meta
from training_calls import TEACHER, both, example, leaves_of, with_logits_rounded_otherwise

BF16 = torch.bfloat16
either = pytest.mark.parametrize("op", ["linear_cross_entropy", "linear_jsd"])


class Gemm(NamedTuple):
    rows: int
    columns: int
    multiplications: int


@pytest.fixture
def gemms(monkeypatch):
    """The GEMMs for the logits, and those for a gradient."""
    found = {"logits": [], "gradient": []}

    def spy(module, name, kind, sizes):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: found[kind].append(sizes(*a)) or original(*a, **k))

    spy(
        schedules, "logits_gemm", "logits", lambda x, w, bias, out: Gemm(*out.shape, out.numel() * x.shape[1])
    )
    for module, name in (
        *product((schedules, gemm_module), ("dgrad_gemm", "wgrad_gemm")),
        (scaled, "wgrad_gemm"),
    ):
        spy(module, name, "gradient", lambda out, dlogits, b: Gemm(*out.shape, dlogits.numel() * b.shape[1]))
    return found


def test_uneven_upstream_gradient(device):
    weight = torch.zeros(2, 2, device=device, requires_grad=True)
    x, target = torch.eye(2, device=device), torch.arange(2, device=device)
    linear_cross_entropy(x, weight, target, reduction="none").backward(target.float())
    assert weight.grad.tolist() == [[0, 0.5], [0, -0.5]]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("tokens", [6, 520])
def test_mean_over_targets_that_weigh_nothing_has_no_finite_gradient(device, tokens, smoothing):
    named = example("linear_cross_entropy", device, tokens, BF16) | {"label_smoothing": smoothing}
    named["target"] = torch.zeros_like(named["target"])
    named["weight"] = torch.arange(21.0, device=device)
    gradients = torch.autograd.grad(linear_cross_entropy(**named), leaves_of(named))
    assert [gradient.isfinite().any().item() for gradient in gradients] == [False] * 3


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch does not have it")
def test_takes_the_arguments_of_pytorchs_own(device):
    ours, theirs = (inspect.signature(f).parameters for f in (linear_cross_entropy, F.linear_cross_entropy))
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in list(ours.values())[: len(theirs)]
    ]
    named = example("linear_cross_entropy", device) | {"options": torch.nn.LinearCrossEntropyOptions()}
    del named["max_targets"]
    assert_close(linear_cross_entropy(**named), F.linear_cross_entropy(**named))
    k_dimensional = torch.randn(3, 8), torch.randn(5, 2, 8), torch.randint(5, [3, 2])
    with kernport.strict(False):
        assert_close(linear_cross_entropy(*k_dimensional), F.linear_cross_entropy(*k_dimensional))


@either
@pytest.mark.parametrize("rows", [2, 9, 512])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_few_tokens_get_one_product_for_each_models_logits(plans, device, gemms, op, rows, dtype):
    getattr(kernport.ops, op)(**example(op, device, rows, dtype)).backward()
    assert [(gemm.rows, gemm.columns) for gemm in gemms["logits"]] == [(rows, 21)] * (
        1 + (op == "linear_jsd")
    )
    assert plans[1].kernel == f"{op}_backward_held"


@pytest.mark.parametrize(
    ("tokens", "hidden", "learns", "route"),
    [
        (2048, 4096, True, "held"),
        (4095, 2048, True, "held"),
        (2048, 4096, False, "scaled"),
        (2048, 768, True, "fused_tail"),
        (4096, 4096, True, "fused_tail"),
    ],
)
def test_logits_are_held_where_they_are_small_beside_the_weight(tokens, hidden, learns, route):
    x, weight = meta((tokens, hidden)).requires_grad_(), meta((128256, hidden)).requires_grad_(learns)
    with kernport.simulate("h100"):
        call = x, weight, meta((tokens,), torch.long)
        plan = explain_on(torch.device("cpu"), "linear_cross_entropy", *call, load=load_nothing).backward
    assert plan.kernel == f"linear_cross_entropy_backward_{route}"


def test_kernel_without_the_extras_gets_its_own_tensors_and_no_call_that_needs_them(install, plans, device):
    source = """
        from kernport.kernels.linear_losses.jensen_shannon import Chunked

        class Plain(Chunked):
            extras = ()

        @hookimpl
        def kernport_kernels():
            return kernel_family("linear_jsd", stages="forward", plain=f"{__name__}:Plain")
    """
    install("plain", source, extends="cuda")
    named = example("linear_jsd", device) | {"low_memory": True}
    for options in {}, {"student_softcap": 2.0}, {"teacher_bias": torch.randn(21, device=device)}:
        assert_close(*(function(**named, **options) for function in both("linear_jsd")))
    assert [plan.kernel for plan in plans] == ["linear_jsd_plain", "linear_jsd_chunked", "linear_jsd_chunked"]
    assert [*plans[0].launch.tensors][:6] == ["x", "w", "teacher_x", "teacher_w", "labels", "loss"]


@either
@pytest.mark.parametrize(("rows", "low_memory"), [(2, True), (9, True), *product((516, 600), (False, True))])
def test_holds_only_a_part_of_the_logits_otherwise(device, gemms, op, rows, low_memory):
    named = example(op, device, rows, BF16, TEACHER)
    getattr(kernport.ops, op)(**named, low_memory=low_memory).backward()
    assert 0 < max(gemm.rows * gemm.columns for gemm in gemms["logits"]) <= rows * 16  # of 21 classes


@pytest.mark.parametrize(
    ("frozen", "keywords", "projections", "gradients"),
    [
        ((), {}, 1, 2),
        (("input",), {}, 1, 1),
        (("linear_weight",), {}, 1, 1),
        (("input", "linear_weight"), {}, 1, 0),
        ((), {"low_memory": True}, 2, 2),
        (("linear_weight",), {"reduction": "none"}, 2, 1),
    ],
)
def test_does_no_work_for_what_is_frozen(plans, device, gemms, frozen, keywords, projections, gradients):
    linear_cross_entropy(
        **example("linear_cross_entropy", device, 516, BF16, frozen), **keywords
    ).sum().backward()
    in_kernel = 0.5 * plans[1].kernel.endswith("fused_tail")
    assert [sum(gemm.multiplications for gemm in calls) / (516 * 21 * 136) for calls in gemms.values()] == [
        projections,
        gradients - in_kernel,
    ]


@either
def test_computes_and_allocates_no_gradient_under_no_grad(plans, device, gemms, op):
    with torch.no_grad():
        getattr(kernport.ops, op)(**example(op, device, 516, BF16, TEACHER))
    assert (gemms["gradient"], len(gemms["logits"]) > 0) == ([], True)
    assert max(output.span for output in plans[0].problem.outputs if output) <= 2


@pytest.mark.parametrize(
    ("tokens", "hidden", "keywords"),
    [
        (512, 64, {}),
        (512, 64, {"low_memory": True}),
        (1024, 256, {}),
        (1024, 260, {}),
        (32768, 16, {}),
        (32768, 16, {"low_memory": True}),
    ],
    ids=["held", "recomputed", "fused tail", "tail in slabs", "16 chunks", "low memory"],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_weight_gradient_is_within_one_and_a_half_times_pytorchs_error(
    install, device, tokens, hidden, keywords, dtype
):
    table = "{'linear_cross_entropy_chunked': [Config(meta={'HELD_LOGITS': 1})]}"
    install("frugal", f"@hookimpl\ndef kernport_tuning_table(profile): return {table}", extends="cuda")
    # Uniform probabilities are exact in half precision. That leaves PyTorch, at its best, one last rounding.
    x, target = (
        torch.randn(tokens, hidden, device=device).to(dtype),
        torch.randint(16, [tokens], device=device),
    )

    def gradient(loss, dtype):
        weight = torch.zeros(16, hidden, dtype=dtype, device=device, requires_grad=True)
        return torch.autograd.grad(3 * loss(x.to(dtype), weight), weight)[0].double()

    ours = gradient(lambda x, w: linear_cross_entropy(x, w, target, reduction="sum", **keywords), dtype)
    exact = gradient(lambda x, w: F.cross_entropy(x @ w.T, target, reduction="sum"), torch.float64)
    theirs = exact.to(dtype).double()
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


def test_float16_keeps_small_gradients_under_a_loss_scale(device):
    x = torch.full([520, 8], 1e-3, dtype=torch.float16, device=device)
    weight, bias = torch.zeros(4, 8).to(x).requires_grad_(), torch.tensor([0, -20, -20, -20]).to(x)
    loss = linear_cross_entropy(
        x, weight, x.new_zeros(520, dtype=torch.long), linear_bias=bias, reduction="sum"
    )
    loss.backward(loss.new_tensor(2.0**15))
    assert weight.grad[1, 0].item() == pytest.approx(2**15 * 2.0612e-9 * 520e-3, rel=0.01)


@either
def test_early_gradients_are_scaled_in_place(plans, device, op):
    named = example(op, device, 516, BF16, TEACHER)
    torch.autograd.grad(getattr(kernport.ops, op)(**named), leaves_of(named))
    assert plans[1].problem.reused == {"dx": "early_dx", "dw": "early_dw"}


@pytest.mark.parametrize(
    ("hidden", "offset", "schedule"), [(264, 0, "fused_tail"), (264, 1, "scaled"), (260, 0, "scaled")]
)
def test_tail_is_added_over_ragged_tiles_by_whichever_kernel_takes_it(
    plans, device, hidden, offset, schedule
):
    x = torch.randn(offset + 531 * hidden, dtype=BF16, device=device)[offset:].view(531, hidden)
    weight, target = torch.randn(301, hidden).to(x) / 16, torch.randint(301, [531], device=device)
    linear_cross_entropy(x.detach(), weight.requires_grad_(), target).backward(x.new_tensor(3))
    assert plans[1].kernel == f"linear_cross_entropy_backward_{schedule}"
    exact = weight.detach().double().requires_grad_()
    (3 * F.cross_entropy(x.double() @ exact.T, target)).backward()
    assert (weight.grad - exact.grad).norm(dim=1).max() < 2**-7 * exact.grad.norm(dim=1).max()


@pytest.mark.parametrize(("low_memory", "mebibytes"), [(False, 64 + 1002 + 1002), (True, 0)])
def test_forward_keeps_the_documented_memory_at_llama_size(low_memory, mebibytes):
    x, weight = meta((8192, 4096)).requires_grad_(), meta((128256, 4096)).requires_grad_()
    with kernport.simulate("h100"):
        call = x, weight, meta((8192,), torch.long), {"low_memory": low_memory}
        plan = explain_on(torch.device("cpu"), "linear_cross_entropy", *call, load=load_nothing).forward
    assert (
        sum(output.span * output.dtype.itemsize for output in plan.problem.outputs if output) >> 20
        == mebibytes
    )


@pytest.mark.parametrize("low_memory", [False, True])
def test_odd_vocabulary_keeps_its_large_gemms_aligned(device, monkeypatch, low_memory):
    named, sizes, mm = example("linear_cross_entropy", device, 520), set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: sizes.update(a.shape, b.shape) or mm(a, b, out=out))
    linear_cross_entropy(**named | {"linear_bias": None}, low_memory=low_memory).backward()
    assert {size for size in sizes if size % 8} == {21 % 8}


LOSSES = {
    "cross entropy": lambda x, w, _: linear_cross_entropy(
        x, w, (torch.arange(5) // 2).to(x.device), low_memory=True
    ),
    **{
        f"jsd {beta}": lambda x, w, teacher, beta=beta: linear_jsd(x, w, *teacher, beta, low_memory=True)
        for beta in (0, 0.5, 1)
    },
}


@pytest.mark.parametrize("loss", LOSSES)
def test_float32_gradient_follows_the_logits_that_the_backward_computed(device, monkeypatch, loss):
    """All logits lie between 64 and 128. So one ulp is the same shift for all, which a softmax cancels."""
    x, weight, *teacher = (torch.randn(rows, 24, device=device) / 2 for rows in (5, 21, 5, 21))
    for tensor in x, weight, *teacher:
        tensor[:, 0] = 10
    leaves = [tensor.requires_grad_() for tensor in (x, weight, *teacher)][: 4 if "jsd" in loss else 2]
    plain, nudged = with_logits_rounded_otherwise(monkeypatch, LOSSES[loss](x, weight, teacher), leaves)
    assert_close(nudged, plain, rtol=0, atol=0)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_half_precision_gradient_of_a_dominant_class_has_the_forwards_logits(
    device, monkeypatch, loss, dtype
):
    """Each token is sure of a class that is mostly not its target, and the teacher leans to another."""
    weight = torch.eye(21, 24, device=device, dtype=dtype)
    x, teacher = 20 * weight[:5], (3 * weight[3:8] + 2 * weight[:5], weight)
    x.requires_grad_()
    (plain,), (nudged,) = with_logits_rounded_otherwise(monkeypatch, LOSSES[loss](x, weight, teacher), [x])
    assert_close(nudged.diagonal(), plain.diagonal(), rtol=0, atol=0)


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_equal_models_have_no_gradient_of_the_side_that_kl_averages_over(device, beta):
    x, weight = torch.randn(6, 24, device=device), torch.randn(21, 24, device=device)
    student, teacher = x.clone().requires_grad_(), x.clone().requires_grad_()
    linear_jsd(student, weight, teacher, weight, beta).backward()
    assert (student if beta else teacher).grad.count_nonzero() == 0


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("tokens", "dtype"), [(6, BF16), (520, BF16), (520, torch.float32)], ids=str)
@pytest.mark.parametrize("has_kernels", [True, False])
def test_ignored_token_has_no_gradient_in_a_mean_that_weighs_nothing(
    device, tokens, dtype, smoothing, has_kernels
):
    x, weight = (torch.randn(rows, 16, device=device, dtype=dtype) for rows in (tokens, 8))
    target, weights = torch.arange(tokens, device=device) % 2 * -100, torch.arange(8.0, device=device)
    with kernport.strict(has_kernels), kernport.use_backend("cuda" if has_kernels else "reference"):
        linear_cross_entropy(
            x.requires_grad_(), weight, target, weight=weights, label_smoothing=smoothing, max_targets=tokens
        ).backward()
    assert (x.grad[::2].isfinite().count_nonzero(), x.grad[1::2].count_nonzero()) == (0, 0)


@pytest.mark.parametrize("tokens", [6, 520])
def test_ignored_token_that_is_not_finite_spoils_no_more_than_in_pytorch(device, tokens):
    x, weight = (torch.randn(rows, 16, device=device) for rows in (tokens, 8))
    target = torch.randint(8, [tokens], device=device)
    x[2, 3], target[2], leaves = torch.inf, -100, (x, weight)
    ours, theirs = (
        torch.autograd.grad(loss(*(leaf.requires_grad_() for leaf in leaves)), leaves)
        for loss in (
            lambda x, w: linear_cross_entropy(x, w, target),
            lambda x, w: F.cross_entropy(x @ w.T, target),
        )
    )
    assert_close(ours[0], theirs[0].nan_to_num())
    assert ours[1].isnan().any(0).tolist() == [column == 3 for column in range(16)]
    assert theirs[1][:, 3].isnan().all()


def test_padding_of_the_logits_stays_out_of_the_gradient(device):
    padded = torch.full([258, 64], torch.nan, dtype=BF16, device=device)
    gradient, total = padded[:, :21].fill_(1), padded.new_empty(258, 136)
    schedules.dgrad_gemm(total, gradient, padded.new_ones(21, 136))
    assert total.unique().tolist() == [21]


def test_linear_jsd_is_jsd_of_the_tempered_log_probabilities(device):
    x, weight, teacher_x, teacher_weight = example("linear_jsd", device).values()
    student, teacher = ((h @ w.T / 2).log_softmax(-1) for h, w in ((x, weight), (teacher_x, teacher_weight)))
    labels = torch.tensor([0, 7, 1, 7, 2, 3], device=device)
    ours = linear_jsd(x, weight, teacher_x, teacher_weight, 0.2, labels, 7, temperature=2.0)
    assert_close(ours, jsd(student, teacher, 0.2, labels, 7))


@pytest.mark.parametrize("hidden", [136, 16], ids=["a tail", "many tokens"])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_float32_weight_under_autocast_gets_its_gradient_unrounded(request, hidden, has_kernel):
    device = request.getfixturevalue("device") if has_kernel else torch.device("cpu")
    x = torch.randn(520, hidden, device=device, requires_grad=True)
    weight = (torch.randn(40, hidden, device=device) / hidden**0.5).requires_grad_()
    target = torch.randint(40, (520,), device=device)
    with observe() as plans, torch.autocast(device.type, BF16):
        losses = linear_cross_entropy(x, weight, target), F.cross_entropy(F.linear(x, weight), target)
    exact = F.cross_entropy(F.linear(x.double(), weight.double()), target)
    ours, stock, exact = (torch.autograd.grad(loss, weight)[0] for loss in (*losses, exact))
    assert (ours - exact).norm() < (stock - exact).norm()
    assert not torch.equal(ours, ours.to(BF16).float())
    assert bool(plans[0].kernel) == has_kernel


def test_float32_weight_without_autocast_is_refused(device):
    x, weight = torch.ones(520, 16, dtype=BF16, device=device), torch.ones(8, 16, device=device)
    with pytest.raises(RuntimeError, match="one dtype"):
        linear_cross_entropy(x, weight.requires_grad_(), torch.zeros(520, device=device).long())
