"""A patched model in the hands of Trainer, PEFT and accelerate, with real weights, and on a GPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.testing import observe
from tiny_models import (
    LLAMA_OPS,
    assert_alike,
    batch,
    loss_and_gradients,
    ops_run,
    tiny,
    transformers,
    with_patched_copy,
)


def train(model, device, folder, **arguments):
    """The losses of two steps of two micro-batches each, and an evaluation's predictions."""
    pytest.importorskip("accelerate")
    rows = batch(rows=8)
    rows["labels"][3:5, 2:] = -100
    data = [{"input_ids": ids, "labels": labels} for ids, labels in zip(*rows.values(), strict=True)]
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        **arguments,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:2]]
    return torch.tensor(losses), torch.from_numpy(trainer.predict(data[:2]).predictions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({}, 1e-4),
        ({"gradient_checkpointing": True}, 1e-4),
        ({"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}, 1e-4),
        ({"bf16": True}, 0.03),
    ],
    ids=["plain", "checkpointing", "reentrant", "bf16"],
)
def test_trainer_takes_the_same_steps_and_evaluates_with_logits(
    plans, device, tmp_path, arguments, tolerance
):
    models = with_patched_copy("llama", device)
    ours, theirs = (
        dict(zip(("losses", "logits"), train(model, device, tmp_path, **arguments), strict=True))
        | model.state_dict()
        for model in models
    )
    assert_alike(ours, theirs, tolerance)
    assert ops_run(plans, backward=True)["linear_cross_entropy"] == 4

    kernport.unpatch(models[0])
    plans.clear()
    assert models[0].train()(**batch(device)).logits is not None
    assert plans == []


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "up_proj", "lm_head"]], ids=["layers", "head"])
def test_lora_adapters_get_their_gradients(plans, device, patch_first, targets):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    patched, original = with_patched_copy("qwen2", device)
    if not patch_first:
        kernport.unpatch(patched)
    patched, original = adapted(patched), adapted(original)
    if not patch_first:
        kernport.patch(patched)
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    assert set(ops_run(plans, backward=True)) == set(LLAMA_OPS)
    ours, theirs = (model.merge_and_unload().eval()(**batch(device)).logits for model in (patched, original))
    assert_alike({"logits": ours}, {"logits": theirs})


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
def test_offloaded_model_runs_the_kernels_until_it_is_unpatched(plans, device, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = tiny("qwen2"), batch(device)
    expected = model(**batch()).loss
    if patch_first:
        kernport.patch(model)
    accelerate.cpu_offload(model, device)
    if not patch_first:
        kernport.patch(model)
    assert_close(model(**inputs).loss.cpu(), expected)
    assert ops_run(plans) == {"rms_norm": 3, "rope": 1, "swiglu": 1, "linear_cross_entropy": 1}
    kernport.unpatch(model)
    assert_close(model(**inputs).loss.cpu(), expected)
    assert len(plans) == 6


@pytest.mark.slow
@pytest.mark.real_weights
def test_smollm2_gives_the_same_greedy_tokens_in_simulation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )

    def answer():
        return model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    expected = answer()
    kernport.patch(model)
    with kernport.simulate("h100", cores=2), kernport.strict(), observe() as plans:
        assert answer().tolist() == expected.tolist()
    assert "Paris" in tokenizer.decode(expected)
    assert ops_run(plans) == {
        op: n * len(expected)
        for op, n in {"rms_norm": 31, "add_rms_norm": 30, "rope": 30, "gated_mlp": 30}.items()
    }


@pytest.mark.gpu
def test_thirty_steps_in_bfloat16_follow_the_unpatched_loss_curve(plans, device):
    config = transformers.LlamaConfig(
        vocab_size=4096, hidden_size=512, intermediate_size=1408, num_hidden_layers=4, num_attention_heads=8,
        num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    original = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    kernport.patch(patched := copy.deepcopy(original))
    # Counting upwards from a random start, which a model learns in a few steps.
    batches = (torch.randint(512, (30, 8, 1), device=device) + torch.arange(256, device=device)) % 512

    def curve(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), []
        for ids in batches:
            losses.append(loss_and_gradients(model, {"input_ids": ids, "labels": ids})["loss"])
            optimizer.step()
        return torch.stack(losses)

    ours, theirs = curve(patched), curve(original)
    print(
        f"loss {theirs[0]:.3f} to {theirs[-1]:.3f}, largest gap {((ours - theirs).abs() / theirs).max():.2%}"
    )
    assert theirs[-1] < theirs[0] / 2
    assert_close(ours, theirs, rtol=0.01, atol=0)
    assert ops_run(plans, backward=True)["linear_cross_entropy"] == 30
