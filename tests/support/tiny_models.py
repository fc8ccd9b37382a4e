"""A tiny random model of each family, and what the tests compare about it."""

import copy
from collections import Counter

import pytest
import torch

import kernport

transformers = pytest.importorskip("transformers")

VOCABULARY = 99
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": {**_SIZES, "tie_word_embeddings": True, "mlp_bias": True},
    "mistral": {**_SIZES, "sliding_window": 4},
    "qwen2": _SIZES,
    "qwen3": _SIZES,
    "gemma2": {**_SIZES, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "gemma3_text": {**_SIZES, "final_logit_softcapping": 2.0},
    "phi3": {**_SIZES, "partial_rotary_factor": 0.5},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 4}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
}
FAMILIES = list(CONFIGS)


def tiny(family="llama", device="cpu", kind=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(family, **CONFIGS.get(family, _SIZES) | _TOKENS | changes)
    torch.manual_seed(0)
    model = kind.from_config(config)
    # The initial values, ones and zeros and tiny weights, would hide a wrong formula.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


def with_patched_copy(*args, **kwargs):
    """A patched model, and one like it that is not."""
    original = tiny(*args, **kwargs)
    patched = copy.deepcopy(original)
    kernport.patch(patched)
    return patched, original


def batch(device="cpu", rows=2, tokens=7, seed=0):
    ids = torch.randint(3, VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def loss_and_gradients(model, inputs, call=None):
    model.zero_grad()
    loss = (model if call is None else call)(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_alike(ours, theirs, tolerance=2e-5):
    """By each tensor's largest value, since an element near zero is a difference of larger ones."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        scale = expected.abs().max().item()
        torch.testing.assert_close(
            ours[name],
            expected,
            rtol=0,
            atol=tolerance * scale,
            msg=lambda text, name=name: f"{name}: {text}",
        )


LLAMA_OPS = {
    "rms_norm": 2,
    "add_rms_norm": 1,
    "linears": 1,
    "rope": 1,
    "gated_mlp": 1,
    "linear_cross_entropy": 1,
}
"""Of one layer's model in training."""


def tied_ops(model):
    """What a tied embedding's backward runs after a fused loss. It counts as a forward."""
    return (
        {"index_put": 1}
        if model.get_input_embeddings().weight is model.get_output_embeddings().weight
        else {}
    )


def assert_ran(plans, model, expected, forks=1):
    """So many norms share their input with the residual stream. Their backward is `add_rms_norm`'s."""
    assert ops_run(plans) == expected | tied_ops(model)
    assert ops_run(plans, backward=True) == Counter(expected) + Counter(add_rms_norm=forks) - Counter(
        rms_norm=forks
    )


def ops_run(plans, backward=False):
    assert all(plan.kernel for plan in plans)
    return Counter(plan.op for plan in plans if plan.backward == backward)
