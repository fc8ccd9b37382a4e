"""Tiny models whose attention is routed, and packed, padded and plain batches for them."""

import copy
from functools import partial

import torch

import kernport
from kernport.testing import observe
from tiny_models import assert_alike, batch, loss_and_gradients, ops_run, tiny, transformers

TOKENS = 13
_MIXED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
MODELS = {
    "llama": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3": {**_MIXED, "use_sliding_window": True},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4, "sliding_window": 3},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "modernbert": {
        "head_dim": 16,
        "local_attention": 4,
        "layer_types": ["sliding_attention"],
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
}
only_attention = partial(
    kernport.patch, norms=False, mlp=False, rope=False, loss=False, experts=False, lora=False, layers=False
)


def pair(family="llama", device="cpu", patch=only_attention, **changes):
    kind = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    original = tiny(family, device, kind, **heads | {"use_cache": False} | MODELS.get(family, {}) | changes)
    patch(patched := copy.deepcopy(original))
    return patched, original


def packed(device, *rows):
    rows = rows or ([5, 1, 7], [2, 11])
    positions = torch.stack([torch.cat([*map(torch.arange, lengths)]) for lengths in rows])
    return batch(device, *positions.shape) | {"position_ids": positions.to(device)}


def padded(device, *rows):
    """The padding has labels too, so the loss compares the values at padded positions."""
    mask = torch.tensor([[*map(int, row)] for row in rows or ("1111111100000", "1101111001111")])
    return batch(device, *mask.shape) | {"attention_mask": mask.to(device)}


def left_padded(device):
    return padded(device, "0001111111111", "1111111111111")


def plain(device):
    return batch(device, tokens=TOKENS)


def assert_runs(count, patched, original, inputs, tolerance=2e-5):
    """So many calls reach the kernels, and the loss and gradients are stock's."""
    with observe() as plans:
        ours = loss_and_gradients(patched, inputs)
    theirs = loss_and_gradients(original, inputs)
    # A bias of the keys has no gradient but rounding.
    assert_alike(
        *({k: v for k, v in each.items() if "key.bias" not in k} for each in (ours, theirs)), tolerance
    )
    assert ops_run(plans, backward=True)["varlen_attention"] == count


def attention_of(model):
    return model.model.layers[0].self_attn
