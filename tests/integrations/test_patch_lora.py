"""PEFT's LoRA gives stock's results in each of its states, fused or left with a reason."""

import copy
import pickle

import pytest
import torch

import kernport
from tiny_models import assert_alike, batch, gradients, ops_run, tiny

peft = pytest.importorskip("peft")
FUSED = {"linears": 2, "gated_mlp": 1}


def config(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)


def adapted(device, dtype=torch.float32, **settings):
    return peft.get_peft_model(tiny("qwen2", device).to(dtype), config(**settings)).train()


def with_second(model):
    model.add_adapter("second", config(r=8, lora_alpha=3, target_modules=["k_proj", "o_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "second"])


def disabled_after_merging(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


def hooked(model):
    model.get_base_model().model.layers[0].self_attn.o_proj.lora_B["default"].register_forward_hook(
        lambda module, args, y: y.tanh()
    )


def step(model, device, **keywords):
    model.zero_grad()
    model.get_input_embeddings().weight.requires_grad_()
    torch.manual_seed(0)
    loss = model(**batch(device), **keywords).loss
    loss.backward()
    return {"loss": loss.detach()} | {
        name: each for name, each in gradients(model).items() if each is not None
    }


def products(plans):
    return {op: count for op, count in ops_run(plans).items() if op in FUSED}


# Each has LoRA's settings, a change after `patch`, and the ops that must run.
STATES = {
    "plain": ({}, None, FUSED),
    "on q and v": ({"target_modules": ["q_proj", "v_proj"]}, None, {"linears": 1, "gated_mlp": 1}),
    "own ranks and scales": ({"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"up_proj": 5}}, None, FUSED),
    "trained biases": ({"bias": "all"}, None, FUSED),
    "dropout": ({"lora_dropout": 0.5}, None, {"linears": 4}),
    "dropout in evaluation": ({"lora_dropout": 0.5}, lambda model: model.eval(), FUSED),
    "two adapters": ({}, with_second, FUSED),
    "two with dropout": ({"lora_dropout": 0.5}, with_second, {"linears": 4}),
    "disabled": ({}, lambda model: model.base_model.disable_adapter_layers(), {"linears": 1, "gated_mlp": 1}),
    "merged": ({}, lambda model: model.merge_adapter(), {"linears": 1, "gated_mlp": 1}),
    "disabled after merging": ({}, disabled_after_merging, {}),
    "a hook on an adapter": ({}, hooked, {"linears": 1, "gated_mlp": 1}),
}


@pytest.mark.parametrize("state", STATES)
def test_each_state_gives_stocks_loss_and_gradients(plans, device, state):
    settings, change, ops = STATES[state]
    original = adapted(device, **settings)
    kernport.patch(patched := copy.deepcopy(original))
    for model in (patched, original) if change else ():
        torch.manual_seed(1)
        change(model)
    assert_alike(step(patched, device), step(original, device))
    assert products(plans) == ops


class Quantized(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, (8 * self.weight).round() / 8, self.bias)


def quantized(device):
    model = adapted(device)
    for module in model.modules():
        if hasattr(module, "base_layer"):
            module.base_layer.__class__ = Quantized
    return model


@pytest.mark.parametrize(
    ("make", "switches", "reason"),
    [
        (lambda device: adapted(device, use_dora=True), {}, "a variant, such as DoRA"),
        (lambda device: adapted(device, lora_bias=True), {}, "has a bias"),
        (quantized, {}, "not a plain linear layer"),
        (adapted, {"lora": False}, "switched off"),
    ],
    ids=["DoRA", "bias", "quantized", "switched off"],
)
def test_what_is_no_plain_sum_is_left_with_its_reason(plans, device, make, switches, reason):
    original = make(device)
    report = kernport.patch(patched := copy.deepcopy(original), **switches)
    assert [reason in entry.reason for entry in report.left if entry.part == "lora"] == [True] * 7
    assert_alike(step(patched, device), step(original, device))
    assert products(plans) == {}


@pytest.mark.parametrize("lora", [True, False])
def test_adapters_that_come_after_patch_follow_its_switch(plans, device, lora):
    kernport.patch(base := tiny("qwen2", device), lora=lora)
    assert_alike(step(peft.get_peft_model(base, config()), device), step(adapted(device), device))
    assert products(plans) == (FUSED if lora else {})


def test_each_row_may_have_its_own_adapter(device):
    original = adapted(device).eval()
    kernport.patch(patched := copy.deepcopy(original))
    names = {"adapter_names": ["default", "__base__"]}
    assert_alike(*({"logits": model(**batch(device), **names).logits} for model in (patched, original)))


def test_float32_adapters_on_a_bfloat16_base_are_as_accurate_as_stocks(plans, device):
    original = adapted(device, torch.bfloat16)
    exact = step(copy.deepcopy(original).float(), device)
    kernport.patch(patched := copy.deepcopy(original))
    ours, theirs = (
        torch.cat(
            [(each - exact[name]).flatten() for name, each in step(model, device).items() if "lora" in name]
        )
        for model in (patched, original)
    )
    assert (products(plans), ours.norm() <= 1.2 * theirs.norm()) == (FUSED, True)


def test_float32_adapters_on_a_float16_base_keep_their_range():
    reasons = {
        entry.reason for entry in kernport.patch(adapted("cpu", torch.float16)).left if entry.part == "lora"
    }
    assert reasons == {"its adapter's gradients could underflow in the base's float16"}


def test_patched_adapters_pickle_merge_and_unpatch(plans, device):
    original = adapted(device)
    classes = list(map(type, original.modules()))
    kernport.patch(patched := copy.deepcopy(original))
    assert_alike(step(pickle.loads(pickle.dumps(patched)), device), step(original, device))
    assert products(plans) == FUSED
    merged = copy.deepcopy(patched).merge_and_unload().eval()
    assert_alike(*({"logits": model(**batch(device)).logits} for model in (merged, original.eval())))
    kernport.unpatch(patched)
    assert list(map(type, patched.modules())) == classes
