"""Real trainers of TRL and transformers on a tiny model, each built alike every time."""

import random

import pytest
import torch

from tiny_models import VOCABULARY, tiny, transformers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
datasets.disable_progress_bars()

_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}w3 "
    "{% generation %}{{ message.content }} w2 {% endgeneration %}"
    "{% else %}w4 {{ message.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
_NOT_REPEATABLE = "runtime", "per_second", "time", "flos", "memory"


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2", chat_template=_TEMPLATE
    )


def _rows(kind, count=8):
    draw = random.Random(0)

    def turn(role):
        return [
            {
                "role": role,
                "content": " ".join(f"w{draw.randrange(5, VOCABULARY)}" for _ in range(draw.randint(2, 6))),
            }
        ]

    def ids():
        return [draw.randrange(3, VOCABULARY) for _ in range(7)]

    make = {
        "SFT": lambda _: {"messages": turn("user") + turn("assistant")},
        "DPO": lambda _: {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")},
        "KTO": lambda at: {"prompt": turn("user"), "completion": turn("assistant"), "label": at % 3 > 0},
        "plain": lambda at: {"input_ids": (row := ids()), "labels": [-100] * (at % 4) + row[at % 4 :]},
    }.get(kind, lambda _: {"prompt": turn("user")})
    return datasets.Dataset.from_list([make(at) for at in range(count)])


def _reward(completion_ids, **others):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def changed(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def make_trainer(kind, folder, device, family="qwen3", model=None, given=None, **settings):
    """Two steps of two micro-batches. `given` go to the trainer, and `settings` to its config."""
    model = model or tiny(family, device)
    defaults = {
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2,
        "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no",
        "report_to": [], "disable_tqdm": True, "use_cpu": device.type == "cpu", "bf16": False,
        "gradient_checkpointing": False, "dataloader_pin_memory": False,
    }  # fmt: skip
    given = {"train_dataset": _rows(kind), "eval_dataset": _rows(kind, 4)} | (given or {})
    if kind == "plain":
        return transformers.Trainer(
            model, transformers.TrainingArguments(folder, **defaults | settings), **given
        )
    if kind in ("DPO", "KTO") and not given.keys() & {"peft_config", "ref_model"}:
        given["ref_model"] = tiny(family, device).to(model.dtype)
    if kind == "GRPO":
        defaults |= {"num_generations": 2, "max_completion_length": 3, "temperature": 0.8}
        given["reward_funcs"] = _reward
    if kind == "Distillation":
        defaults |= {"max_completion_length": 3}
        given["teacher_model"] = given.get("teacher_model") or changed(tiny(family, device))
    config = getattr(trl, f"{kind}Config")(folder, **defaults | settings)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(model, args=config, processing_class=tokenizer(), **given)


def outcome(trainer):
    """Every number that it logs in training and in an evaluation."""
    trainer.train()
    trainer.evaluate()
    return {
        f"{step}: {name}": value
        for step, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in _NOT_REPEATABLE)
    }


def assert_same_numbers(ours, theirs, tolerance=1e-4):
    assert len(theirs) > 8
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)
