"""A tied embedding, whose rows' gradients go into the head's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernport.integrations.models.parts.reading import MAY_READ, set_reading
from tiny_models import assert_alike, batch, gradients, loss_and_gradients, ops_run, with_patched_copy


def repeating(device, seed=0):
    """Few tokens, of which one is the padding."""
    ids = batch(device, tokens=40, seed=seed)["input_ids"] % 3
    return {"input_ids": ids, "labels": ids + 1}


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_gradient_is_stocks_with_no_second_one_of_the_whole_weight(plans, device, family, is_lazy):
    patched, original = with_patched_copy(family, device)
    if is_lazy:
        set_reading([patched], MAY_READ)
    assert_alike(*(loss_and_gradients(model, repeating(device)) for model in (patched, original)))
    (added,) = [plan for plan in plans if plan.op == "index_put"]
    assert added.kernel
    assert added.problem.reused == {"y": "x"}
    assert "forward" not in vars(patched.get_input_embeddings())


def from_two_batches(model, device):
    (model(**repeating(device)).loss + 2 * model(**repeating(device, seed=1)).loss).backward()


def twice_through_one_graph(model, device):
    loss = model(**repeating(device)).loss
    loss.backward(retain_graph=True)
    (3 * loss).backward()


def without_the_head(model, device):
    model(**repeating(device), output_hidden_states=True).hidden_states[-1].square().sum().backward()


def head_and_then_the_layers(model, device):
    cut = []
    model.model.norm.register_forward_hook(lambda module, args, y: cut.append(y) or y.detach())
    model(**repeating(device)).loss.backward()
    cut[0].square().sum().backward()


def with_a_hook_on_the_embedding(model, device):
    model.get_input_embeddings().register_forward_hook(lambda module, args, rows: rows.mul_(3))
    model(**repeating(device)).loss.backward()


def with_a_second_look_up(model, device):
    embedding, inputs = model.get_input_embeddings(), repeating(device)
    model.model.norm.register_forward_hook(lambda module, args, y: y + embedding(inputs["labels"]))
    model(**inputs).loss.backward()


def scaled_by_frequency(model, device):
    model.get_input_embeddings().scale_grad_by_freq = True
    model(**repeating(device)).loss.backward()


def to_second_order(model, device):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = model(**repeating(device)).loss
    (gradient,) = torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
    gradient.square().sum().backward()


def under_a_mode_in_the_backward(model, device):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    loss = model(**repeating(device)).loss
    with Watching():
        loss.backward()


@pytest.mark.parametrize(
    "train",
    [
        from_two_batches, twice_through_one_graph, without_the_head, head_and_then_the_layers,
        with_a_hook_on_the_embedding, with_a_second_look_up, scaled_by_frequency, to_second_order,
        under_a_mode_in_the_backward,
    ],
)  # fmt: skip
def test_other_ways_to_train_get_stocks_gradients(plans, device, train):
    patched, original = with_patched_copy("llama", device)
    for model in patched, original:
        train(model, device)
    assert_alike(gradients(patched), gradients(original), 1e-4)
    assert ops_run(plans)["rms_norm"]


def test_an_error_in_the_forward_leaves_the_embedding_as_it_was(device):
    patched, _ = with_patched_copy("llama", device)
    with pytest.raises(RuntimeError, match="indices"):
        patched(input_ids=torch.ones(2, 7, device=device), labels=batch(device)["labels"])
    assert "forward" not in vars(patched.get_input_embeddings())
    assert not torch.overrides._get_current_function_mode_stack()
