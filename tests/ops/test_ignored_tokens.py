"""The linear losses drop their ignored tokens before the head."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import kernport
from kernport.specs.linear_losses import ignored
from training_calls import results_and_gradients

CALLS = {
    "mean": ("linear_cross_entropy", {"label_smoothing": 0.1}),
    "unreduced": ("linear_cross_entropy", {"reduction": "none"}),
    "jsd": ("linear_jsd", {"entropy": True}),
    "logprobs": ("token_logprobs", {"entropy": True, "top1": True}),
}
every_call = pytest.mark.parametrize("call", CALLS)


@pytest.fixture(autouse=True)
def _counts_small_calls_on_a_gpu_too(monkeypatch):
    monkeypatch.setattr(ignored, "_MIN_WORK_TO_WAIT", 0)


def arguments(call, device, counted):
    """Of 2 x 100 tokens."""
    op, options = CALLS[call]
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 100, 8), (21, 8)))
    target = (
        torch.randint(21, [200], device=device)
        .where(torch.randperm(200, device=device) < counted, -100)
        .view(2, 100)
    )
    if op == "linear_jsd":
        teacher = {"teacher_input": torch.randn_like(x), "teacher_weight": torch.randn_like(weight)}
        return op, {"student_input": x, "student_weight": weight, **teacher, "labels": target, **options}
    return op, {"input": x, "linear_weight": weight, "target": target, **options}


@every_call
@pytest.mark.parametrize(("counted", "rows"), [(0, 64), (65, 128), (193, 200)])
def test_head_gets_only_the_counted_tokens(plans, device, call, counted, rows):
    op, named = arguments(call, device, counted)
    ours, whole = (
        results_and_gradients(getattr(kernport.ops, op), named | bound)
        for bound in ({}, {"max_targets": 200})
    )
    assert [plan.problem.sizes["rows"] for plan in plans] == [rows, rows, 200, 200]
    if counted or call in ("unreduced", "logprobs"):
        assert_close(ours, whole, rtol=1e-5, atol=1e-4)
    else:
        assert ours[0].isnan()


@every_call
@pytest.mark.parametrize(("bound", "rows"), [({}, 200), ({"max_targets": 70}, 128)])
def test_whole_graph_compiles_and_drops_only_by_a_bound(plans, device, call, bound, rows):
    op, named = arguments(call, device, 20)
    torch.compiler.reset()
    compiled = torch.compile(getattr(kernport.ops, op), fullgraph=True, backend="aot_eager")
    ours = results_and_gradients(compiled, named | bound)
    assert [plan.problem.sizes["rows"] for plan in plans] == [rows, rows]
    assert_close(ours, results_and_gradients(getattr(kernport.ops, op), named), rtol=1e-5, atol=1e-4)


def test_trace_does_not_record_the_count():
    x, weight, target = torch.randn(200, 8), torch.randn(21, 8), torch.randint(21, [200])
    loss = kernport.ops.linear_cross_entropy
    traced = make_fx(lambda *tensors: loss(*tensors))(x, weight, target.where(torch.arange(200) < 5, -100))
    assert_close(traced(x, weight, target), loss(x, weight, target))


@pytest.mark.parametrize(
    ("bound", "message"), [(60, "more targets are not ignored than max_targets"), (-1, "0 or more")]
)
def test_wrong_bound_is_an_error(bound, message):
    _, named = arguments("mean", "cpu", 100)
    with pytest.raises(ValueError, match=message):
        kernport.ops.linear_cross_entropy(**named, max_targets=bound)


@pytest.mark.gpu
@every_call
def test_cuda_graph_follows_labels_that_ignore_other_tokens(device, call):
    op, named = arguments(call, device, 20)
    with torch.cuda.stream(torch.cuda.Stream()):
        results_and_gradients(getattr(kernport.ops, op), named | {"max_targets": 200})
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [each.detach() for each in results_and_gradients(getattr(kernport.ops, op), named)]
    named["labels" if call == "jsd" else "target"].clamp_(min=0)
    graph.replay()
    assert_close(captured, results_and_gradients(getattr(kernport.ops, op), named))
