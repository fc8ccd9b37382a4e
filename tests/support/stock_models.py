"""Tiny stock models of many kinds, each with a batch, and a training loop for any device."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tiny_models import VOCABULARY, batch, tiny, transformers

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _built(kind, family, **sizes):
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()


def _padded_batch():
    return batch() | {"attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long()}


def _classifier(family, size=16, **sizes):
    model = _built("ImageClassification", family, num_labels=5, image_size=size, **sizes)
    return model, {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.tensor([1, 4, 0, 2])}


def _decoder(family, **changes):
    return tiny(family, **changes), _padded_batch()


def _bert():
    return _built("MaskedLM", "bert", vocab_size=VOCABULARY, **_ENCODER, **_NO_DROPOUT), _padded_batch()


def _t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return _built(
        "Seq2SeqLM", "t5", vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes
    ), _padded_batch()


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.lstm = nn.LSTM(16, 16, batch_first=True)

    def forward(self, input_ids, labels):
        return {
            "loss": functional.cross_entropy(self.head(self.lstm(self.embedding(input_ids))[0]).mT, labels)
        }


class _UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 8, 2, 2))
        self.up = nn.Sequential(nn.Conv2d(16, 1, 1), nn.Upsample(scale_factor=2, mode="bilinear"))

    def forward(self, images, masks):
        skip = self.down(images)
        logits = self.up(torch.cat([skip, self.middle(skip)], 1))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, masks)}


MODELS = {
    "llama": partial(_decoder, "llama"),
    "bert": _bert,
    "vit": partial(_classifier, "vit", patch_size=8, **_ENCODER),
    "resnet": partial(_classifier, "resnet", embedding_size=8, hidden_sizes=[16], depths=[1]),
    "qwen3_moe": partial(
        _decoder, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "t5": _t5,
    "lstm": lambda: (_Tagger(), batch(tokens=4)),
    "unet": lambda: (_UNet(), {"images": torch.randn(2, 3, 8, 8), "masks": torch.rand(2, 1, 16, 16).round()}),
}


def stock_model(name, device):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.to(device), {key: tensor.to(device) for key, tensor in inputs.items()}


def train(name, device, optimizer, *, steps=3, autocast=False, checkpointing=False):
    """The loss of each step on one batch, and the gradients' norm before clipping."""
    model, inputs = stock_model(name, device)
    optimizer, forward, history = optimizer(model.parameters()), model, []
    if checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    elif checkpointing:
        forward = partial(checkpoint, model, use_reentrant=False)
    for step in range(steps):
        if step:
            optimizer.step()
            optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
            loss = forward(**inputs)["loss"]
        loss.backward()
        history.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()])
    return torch.tensor(history)
