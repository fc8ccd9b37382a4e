"""A patched model's head: with adapters, with ignored tokens, and for a caller who may read the logits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport.integrations.models.parts.reading import MAY_READ, set_reading
from tiny_models import assert_alike, batch, gradients, loss_and_gradients, ops_run, tiny, with_patched_copy

HEAD = {"target_modules": ["lm_head"], "init_lora_weights": False, "r": 2, "lora_alpha": 6}


def with_a_second_adapter(model):
    import peft

    model.add_adapter("other", peft.LoraConfig(**HEAD | {"r": 3}))
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    ("family", "config", "change", "op"),
    [
        ("gemma2", HEAD | {"lora_dropout": 0.5}, None, "linear_cross_entropy"),
        ("phi", HEAD, with_a_second_adapter, "linear_cross_entropy"),
        (
            "qwen2",
            HEAD | {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
            None,
            "linear_cross_entropy",
        ),
        ("qwen2", HEAD | {"use_dora": True}, None, "cross_entropy"),
        ("phi", HEAD | {"lora_bias": True, "init_lora_weights": True}, None, "cross_entropy"),
    ],
    ids=["dropout", "two adapters", "modules_to_save", "DoRA", "bias"],
)
def test_adapted_head_gives_pefts_loss_and_gradients(plans, device, family, config, change, op):
    peft = pytest.importorskip("peft")

    def results(is_patched):
        model = peft.get_peft_model(tiny(family, device), peft.LoraConfig(**config))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        if change:
            change(model)
        if is_patched:
            kernport.patch(model)
        found = loss_and_gradients(model, batch(device))
        with model.disable_adapter():
            found["disabled"] = model(**batch(device)).loss
        model.merge_adapter()
        return found | {"merged": model(**batch(device)).loss}

    assert_alike(results(True), results(False))
    assert ops_run(plans, backward=True)[op] == 1


def test_lora_on_the_head_compiles_whole(plans, device):
    peft = pytest.importorskip("peft")
    kernport.patch(model := peft.get_peft_model(tiny("qwen2", device), peft.LoraConfig(**HEAD)))
    compiled = torch.compile(model.get_base_model(), fullgraph=True, backend="eager")
    assert_alike(*(loss_and_gradients(model, batch(device), call) for call in (compiled, model)))
    assert ops_run(plans, backward=True)["linear_cross_entropy"] == 2


def test_labels_are_counted_before_the_layers_run(plans, device):
    patched, original = with_patched_copy("llama", device)
    inputs = batch(device, tokens=70)
    inputs["labels"][:, :45] = -100
    assert_alike(*(loss_and_gradients(model, inputs) for model in (patched, original)))
    assert [plan.problem.sizes["rows"] for plan in plans if plan.op == "linear_cross_entropy"] == [64, 64]

    def count_all(*_):
        inputs["labels"].clamp_(min=0)

    patched.model.register_forward_hook(count_all)
    assert_close(patched(**inputs).loss, original(**inputs).loss)


@pytest.mark.gpu
def test_dropping_ignored_tokens_does_not_synchronize_the_stream(plans, device):
    patched, _ = with_patched_copy("llama", device)
    inputs = batch(device, tokens=70)
    inputs["labels"][:, :45] = -100
    inputs["attention_mask"] = torch.ones(2, 1, 70, 70, dtype=torch.bool, device=device).tril()
    loss_and_gradients(patched, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_and_gradients(patched, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {plan.problem.sizes["rows"] for plan in plans if plan.op == "linear_cross_entropy"} == {64}


@pytest.fixture
def models(device):
    """One as `kernport run` patches it, and the original. They scale and cap their logits."""
    patched, original = with_patched_copy("gemma2", device)
    set_reading([patched], MAY_READ)
    return patched, original


def in_place(logits):
    logits[..., 0] = -5
    return logits.mul_(2)


class Doubled(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: 2 * x), staticmethod(lambda ctx, gradient: 2 * gradient)


READERS = {
    "method": lambda logits: logits[:, :-1].log_softmax(-1),
    "function": lambda logits: F.gelu(torch.cat([logits, logits.detach()])),
    "cast": lambda logits: logits.to(torch.float64).float().mT,
    "in place": lambda logits: in_place(logits.float()),
    "autograd.Function": Doubled.apply,
}


@pytest.mark.parametrize("reader", READERS)
def test_lazy_logits_have_the_values_and_the_gradient(plans, device, models, reader):
    def results(model):
        output = model(**batch(device))
        with torch.no_grad():
            first = output.logits.argmax(-1).float() if reader == "method" else output.loss
        read = READERS[reader](output.logits)
        (output.loss + read.square().mean()).backward()
        return {"first": first, "read": read} | gradients(model)

    assert_alike(*map(results, models))
    assert ops_run(plans, backward=True)["linear_cross_entropy"] == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_are_read_after_the_optimizers_step_are_those_of_the_forward(device, models, autocast):
    def results(model):
        with torch.autocast(device.type, torch.bfloat16, autocast):
            output = model(**batch(device))
        output.loss.backward()
        for parameter in model.parameters():
            parameter.data.zero_()
        return {"logits": output.logits}

    assert_alike(*map(results, models), 0.03 if autocast else 2e-5)


def test_lazy_logits_cost_nothing_until_they_are_read_and_then_leave_torch(device, models):
    ours, theirs = (model(**batch(device)).logits for model in models)
    described = [
        (each.shape, each.dtype, each.device, each.requires_grad, len(each)) for each in (ours, theirs)
    ]
    assert (described[0], ours.read) == (described[1], None)
    detached = ours.detach()
    for copied in (
        pickle.loads(pickle.dumps(detached)),
        copy.deepcopy(detached),
        torch.tensor(detached.tolist()),
    ):
        assert (type(copied), detached.cpu().numpy().shape) == (torch.Tensor, theirs.shape)
        assert_close(copied.cpu(), theirs.detach().cpu())


def test_compiled_model_computes_the_logits_that_may_be_read(device, models):
    patched, original = models
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert_alike(*({"logits": model(**batch(device)).logits} for model in (compiled, original)))
