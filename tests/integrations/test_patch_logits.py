"""Whatever a model's code does with its deferred logits, it gets the unpatched result."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kernport
from own_modules import VOCABULARY, LanguageModel, module_of, patched_copy
from tiny_models import assert_alike, batch, gradients, loss_and_gradients, ops_run, tiny, transformers


def flat_loss(logits, targets, **settings):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), targets.reshape(-1), **settings)


def masked(logits, targets):
    kept = targets[..., 1:] > 10
    return nn.CrossEntropyLoss()(logits.float()[..., :-1, :][kept].contiguous(), targets[..., 1:][kept])


def by_its_sizes(logits, targets):
    rows, tokens, _ = logits.shape
    return F.cross_entropy(logits.view(rows * tokens, -1), targets.flatten().to(logits.device))


FUSED = {
    "scaled": lambda logits, targets: flat_loss(0.3 * logits / 2, targets),
    "capped": lambda logits, targets: flat_loss(torch.tanh(logits / 3) * 3, targets),
    "scaled and capped": lambda logits, targets: flat_loss(5 * (logits * 0.7).tanh(), targets),
    "smoothed, by token": lambda logits, targets: (
        flat_loss(logits, targets, label_smoothing=0.2, reduction="none").square().mean()
    ),
    "masked": masked,
    "by its sizes": by_its_sizes,
    "last token": lambda logits, targets: F.cross_entropy(logits[:, -1], targets[:, -1]),
    "flattened": lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
}


def changed_in_place(logits, targets):
    doubled, view = logits * 2, logits[:, 1:]
    logits[..., 0] = -5.0
    logits /= 3
    return flat_loss(doubled, targets) + flat_loss(view, targets[:, 1:])


def with_a_metric(logits, targets):
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == targets).float().mean()
    return flat_loss(logits, targets) + accuracy


COMPUTED = {
    "z-loss": lambda logits, targets: (
        flat_loss(logits, targets) + torch.logsumexp(logits, -1).square().mean()
    ),
    "some classes": lambda logits, targets: F.cross_entropy(
        logits[..., :20].flatten(0, 1), targets.flatten() % 20
    ),
    "split classes": lambda logits, targets: F.cross_entropy(
        logits.reshape(-1, 25), targets.repeat(2, 1).flatten() % 25
    ),
    "classes first": lambda logits, targets: F.cross_entropy(logits.mT, targets),
    "negated": lambda logits, targets: flat_loss(logits * -1, targets),
    "capped twice": lambda logits, targets: flat_loss(logits.tanh().tanh(), targets),
    "learned scale": lambda logits, targets: flat_loss(targets.float().mean() * logits, targets),
    "probabilities": lambda logits, targets: F.cross_entropy(
        logits.flatten(0, 1), logits.flatten(0, 1).softmax(-1)
    ),
    "changed in place": changed_in_place,
    "with a metric": with_a_metric,
}


def step(model, device):
    tokens = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0)).to(device)
    torch.manual_seed(0)
    logits, loss = model(tokens, tokens.flip(1))
    loss.backward()
    return logits, {"loss": loss.detach()} | gradients(model)


def changed_later(loss_of, device):
    """The probe has seen only the plain loss."""
    original = LanguageModel(None).to(device)
    patched, report = patched_copy(original)
    assert [entry.op for entry in report.replaced] == ["linear_cross_entropy"]
    patched.loss_of = original.loss_of = loss_of
    return patched, original


@pytest.mark.parametrize("name", ["plain", *FUSED])
def test_loss_that_commutes_with_the_head_is_fused(plans, device, name):
    (logits, ours), (_, theirs) = (step(model, device) for model in changed_later(FUSED.get(name), device))
    assert_alike(ours, theirs)
    assert (logits, ops_run(plans)) == (None, {"linear_cross_entropy": 1})


@pytest.mark.parametrize("name", COMPUTED)
def test_any_other_use_gets_the_real_logits(device, name):
    (logits, ours), (expected, theirs) = (
        step(model, device) for model in changed_later(COMPUTED[name], device)
    )
    assert_alike(ours | {"logits": logits}, theirs | {"logits": expected})
    (entry,) = (
        entry for entry in patched_copy(LanguageModel(COMPUTED[name]))[1].left if entry.part == "loss"
    )
    assert entry.reason.endswith("needs the logits")


def test_head_keeps_the_autocast_of_its_call(device):
    def outside(logits, targets):
        with torch.autocast(device.type, enabled=False):
            return logits.sum() * 0 + flat_loss(logits.float(), targets)

    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = (step(model, device)[0] for model in changed_later(outside, device))
    assert_close(ours, theirs)


def test_custom_function_cannot_lose_the_gradient_unseen(device):
    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())

    patched, _ = changed_later(
        lambda logits, targets: flat_loss(logits, targets) + Summed.apply(logits), device
    )
    with pytest.raises(RuntimeError, match=r"use patch\(model, loss=False\)"):
        step(patched, device)


def test_step_frees_the_heads_input_without_the_garbage_collector(device):
    (patched, _), seen = patched_copy(tiny("gemma2", device)), []
    patched.model.norm.register_forward_hook(lambda module, args, y: seen.append(weakref.ref(y)))
    loss_and_gradients(patched, batch(device))  # planning makes cycles of its own
    gc.disable()
    try:
        loss_and_gradients(patched, batch(device))
        assert seen[1]() is None
    finally:
        gc.enable()


def test_probe_changes_nothing_that_the_forward_keeps():
    def forward(self, tokens, labels):
        loss = F.cross_entropy(self.head(self.embedding(tokens)).flatten(0, 1), labels.flatten())
        self.steps += 1
        self.history.append(loss.item())
        return loss

    layers = {"embedding": nn.Embedding(9, 4), "head": nn.Linear(4, 9)}
    model = module_of(forward, **layers, steps=torch.tensor(0), history=[])
    assert (len(kernport.patch(model).replaced), model.steps, model.history) == (1, 0, [])


def test_classifier_keeps_its_logits():
    def forward(self, x, labels):
        logits = self.head(x)
        return logits, F.cross_entropy(logits, labels)

    assert patched_copy(module_of(forward, head=nn.Linear(8, 3)))[1].replaced == ()


def test_subclass_runs_its_own_forward_and_keeps_what_it_stores(plans, device):
    class Counting(transformers.LlamaForCausalLM):
        calls = 0

        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids).logits
            self.calls += 1
            return {
                "loss": 2 * self.loss_function(logits / 3, labels, self.config.vocab_size),
                "logits": logits,
            }

    original = Counting(tiny().config).to(device)
    patched, _ = patched_copy(original)
    ours, theirs = (model(**batch(device)) for model in (patched, original))
    assert_close(ours["loss"], theirs["loss"])
    assert (ours["logits"], patched.calls, ops_run(plans)["linear_cross_entropy"]) == (None, 1, 1)


@pytest.mark.slow
def test_deferred_logits_outlast_a_graph_break(plans, device):
    torch.compiler.reset()
    original = tiny("gemma2", device, use_cache=False)
    patched, _ = patched_copy(original)
    patched.model.norm.register_forward_hook(torch.compiler.disable(lambda *args: None))
    compiled = torch.compile(patched, backend="aot_eager")
    assert_alike(
        loss_and_gradients(patched, batch(device), compiled), loss_and_gradients(original, batch(device))
    )
    assert ops_run(plans)["linear_cross_entropy"] == 1
