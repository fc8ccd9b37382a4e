"""A patched model does not read the device to learn about its mask, unless the answer could matter."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernport
from attention_models import TOKENS, assert_runs, attention_of, packed, padded, pair, plain
from tiny_models import assert_alike, batch, loss_and_gradients, transformers

MASKING = pytest.importorskip("transformers.masking_utils")
create_causal_mask = MASKING.create_causal_mask


class Reads(TorchDispatchMode):
    """Counts the values that the host reads before the first layer."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.is_nonzero.default,
        )
        return function(*args, **kwargs or {})


def reads_of(model, inputs):
    counts = []
    with Reads() as reads:
        layer = model.model.layers[0]
        hook = layer.register_forward_pre_hook(lambda *_: counts.append(reads.count))
        model(**inputs)
    hook.remove()
    return counts[0]


def one_document(device):
    return packed(device, [TOKENS], [TOKENS])


def no_padding(device):
    return padded(device, "1" * TOKENS, "1" * TOKENS)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2"])
def test_a_models_own_positions_are_not_read(device, family):
    patched, original = pair(family, device)
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    assert [reads_of(model, plain(device)) for model in (patched, *copies)] == [0, 0, 0]
    assert reads_of(original, plain(device)) > 0
    assert MASKING._preprocess_mask_arguments.__module__ == MASKING.__name__


@pytest.mark.parametrize(
    ("family", "masked", "unmasked"),
    [("llama", packed, one_document), ("gemma2", packed, one_document), ("llama", padded, no_padding)],
)
def test_only_the_first_packed_or_padded_batch_is_read(device, family, masked, unmasked):
    patched, original = pair(family, device)
    assert [min(1, reads_of(patched, each(device))) for each in (masked, masked, unmasked)] == [1, 0, 0]
    assert_runs(1, patched, original, unmasked(device))


def test_a_shape_that_sdpa_has_run_stays_with_it(device):
    patched, original = (model.half() for model in pair(device=device))
    assert_runs(0, patched, original, one_document(device))
    assert_runs(1, patched, original, packed(device), tolerance=4e-3)
    assert_runs(0, patched, original, one_document(device))


@pytest.mark.parametrize(("masked", "unmasked"), [(packed, one_document), (padded, no_padding)])
@pytest.mark.parametrize("change", [{"is_causal": False}, {"attention_dropout": 0.5}], ids=str)
def test_attention_that_is_left_to_stock_gets_no_assumed_mask(device, masked, unmasked, change):
    results = []
    for model in pair(device=device):
        model(**masked(device))
        vars(attention_of(model)).update(change)
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, unmasked(device)))
    assert_alike(*results)


def by_hook(model, positions, monkeypatch):
    def add(module, args, kwargs):
        return args, kwargs | {"position_ids": positions}

    model.model.register_forward_pre_hook(add, with_kwargs=True)


def by_forward(model, positions, monkeypatch, owner=None):
    forward = (owner := owner or model.model).forward
    monkeypatch.setattr(
        owner, "forward", lambda *args, **kwargs: forward(*args, **kwargs | {"position_ids": positions})
    )


def by_class(model, positions, monkeypatch):
    by_forward(model, positions, monkeypatch, type(model.model))


def by_mask_function(model, positions, monkeypatch):
    def create(**kwargs):
        return MASKING.create_causal_mask(**kwargs | {"position_ids": positions})

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", create)


@pytest.mark.parametrize("add", [by_hook, by_forward, by_class, by_mask_function])
def test_positions_that_other_code_adds_still_separate_the_documents(device, monkeypatch, add):
    patched, original = pair(device=device)
    assert_runs(0, patched, original, inputs := plain(device))
    for model in patched, original:
        add(model, packed(device)["position_ids"], monkeypatch)
    assert_runs(1, patched, original, inputs)


def test_positions_may_come_by_place(device):
    inputs = packed(device)
    ours, theirs = (
        model.model(inputs["input_ids"], None, inputs["position_ids"])[0] for model in pair(device=device)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


class Restarting(transformers.LlamaModel):
    def forward(self, input_ids, position_ids=None, cache=None):
        x = self.embed_tokens(input_ids)
        if position_ids is None:
            seen = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(x.shape[1], device=x.device) + seen
            position_ids = position_ids.unsqueeze(0)
        position_ids = position_ids % 5
        mask = create_causal_mask(self.config, x, None, cache, position_ids=position_ids)
        return self.layers[0](x, attention_mask=mask, position_embeddings=self.rotary_emb(x, position_ids))


class MaskedByOthers(transformers.LlamaModel):
    def forward(self, input_ids, position_ids=None, cache=None):
        x = self.embed_tokens(input_ids)
        if position_ids is None:
            seen = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(x.shape[1], device=x.device) + seen
            position_ids = position_ids.unsqueeze(0)
        mask = create_causal_mask(self.config, x, None, cache, input_ids % 2)
        return self.layers[0](x, attention_mask=mask, position_embeddings=self.rotary_emb(x, position_ids))


class Unpacking(transformers.LlamaModel):
    def forward(self, input_ids, position_ids=None, cache=None):
        x = self.embed_tokens(input_ids)
        if position_ids is None:
            seen = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(x.shape[1], device=x.device) + seen
            position_ids = position_ids.unsqueeze(0)
        x, position_ids, cache = x, input_ids % 2, None
        mask = create_causal_mask(self.config, x, None, cache, position_ids=position_ids)
        return self.layers[0](x, attention_mask=mask, position_embeddings=self.rotary_emb(x, position_ids))


@pytest.mark.parametrize("cls", [Restarting, MaskedByOthers, Unpacking])
def test_a_forward_whose_mask_gets_other_positions_is_read(device, cls):
    original = pair(device=device)[1].model
    original.__class__ = cls
    report = kernport.patch(patched := copy.deepcopy(original))
    assert "varlen_attention" in str(report)
    ids = batch(device, tokens=TOKENS)["input_ids"]
    torch.testing.assert_close(patched(ids), original(ids), rtol=0, atol=2e-5)


def test_an_error_leaves_transformers_as_it_was(device):
    stock, (patched, _) = MASKING._preprocess_mask_arguments, pair(device=device)
    with pytest.raises(ValueError, match="exactly one"):
        patched.model()
    assert MASKING._preprocess_mask_arguments is stock


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [plain, packed])
def test_a_warm_step_never_waits_for_the_device(device, inputs):
    (patched, _), inputs = pair("qwen3", device, kernport.patch), inputs(device)
    patched(**inputs).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = patched(**inputs).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
