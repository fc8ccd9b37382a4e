"""`patch(trainer)` under the real TRL, against stock's numbers."""

import math

import pytest
import torch

import kernport
from kernport.integrations.models.calls import is_launch_bound
from tiny_models import assert_alike, ops_run, tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainers")]  # one process imports TRL
OTHER_OPS = {"rms_norm", "add_rms_norm", "linears", "rms_norm_rope", "varlen_attention", "gated_mlp"}
"""All but the head's."""


@pytest.fixture
def trainers():
    import trainers  # slow to import

    return trainers


@pytest.fixture
def make(trainers, tmp_path, device):
    return lambda kind, **settings: trainers.make_trainer(kind, tmp_path, device, **settings)


def losses(report):
    return {
        entry.module: entry.op or entry.reason
        for entry in (*report.replaced, *report.left)
        if entry.part == "loss"
    }


@pytest.mark.parametrize(
    ("kind", "settings", "heads"),
    [
        ("SFT", {"assistant_only_loss": True, "gradient_checkpointing": True}, ["model"]),
        ("SFT", {"packing": True, "max_length": 32, "loss_type": "dft", "family": "gemma2"}, ["model"]),
        ("DPO", {"family": "gemma2"}, ["model", "ref_model"]),
        ("KTO", {"family": "cohere"}, ["model", "ref_model"]),
        ("GRPO", {"top_entropy_quantile": 0.5}, ["model"]),
        ("Distillation", {"family": "gemma2", "beta": 0.3, "temperature": 1.5}, ["model"]),
        ("Distillation", {"family": "phi", "beta": 1.0}, ["model"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_trainer_runs_our_head_and_logs_stocks_numbers(plans, trainers, make, kind, settings, heads):
    expected = trainers.outcome(stock := make(kind, **settings))
    assert plans == []
    report = kernport.patch(trainer := make(kind, **settings))
    trainers.assert_same_numbers(trainers.outcome(trainer), expected)
    assert_alike(trainer.model.state_dict(), stock.model.state_dict(), 1e-4)
    op = "linear_jsd" if kind == "Distillation" else "token_logprobs"
    assert (losses(report), ops_run(plans, backward=True)[op] >= 2) == (dict.fromkeys(heads, op), True)
    others = {"DPO": "ref_model", "KTO": "ref_model", "Distillation": "teacher_models[None]"}.get(
        kind, "model"
    )
    assert {entry.module.partition(".")[0] for entry in report.replaced if entry.part == "norms"} == {
        "model",
        others,
    }


@pytest.mark.parametrize(
    "settings",
    [{}, {"precompute_ref_log_probs": True}, {"family": "gpt2"}, {"bf16": True}],
    ids=["reference", "precomputed", "layer norms", "autocast"],
)
def test_first_dpo_loss_is_log_2_in_bfloat16(make, device, settings):
    model = tiny(settings.get("family", "qwen3"), device).to(
        torch.float32 if "bf16" in settings else torch.bfloat16
    )
    one_batch = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}  # padded as precomputed
    kernport.patch(trainer := make("DPO", model=model, max_steps=1, beta=1.0, **one_batch, **settings))
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-6)


def test_lora_policy_is_its_own_reference(plans, trainers, make):
    peft = pytest.importorskip("peft")

    def lora():
        return make("DPO", given={"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")})

    expected = trainers.outcome(lora())
    kernport.patch(trainer := lora())
    trainers.assert_same_numbers(trainers.outcome(trainer), expected)
    assert ops_run(plans, backward=True)["token_logprobs"] == 4


def test_label_smoothing_stays_fused_under_sft(plans, trainers, make):
    expected = trainers.outcome(make("SFT", label_smoothing_factor=0.2))
    kernport.patch(trainer := make("SFT", label_smoothing_factor=0.2))
    trainers.assert_same_numbers(trainers.outcome(trainer), expected)
    assert ops_run(plans)["linear_cross_entropy"] == 5


@pytest.mark.parametrize(
    ("settings", "release", "reason"),
    [
        ({"use_weighting": True}, None, "the trainer asks for log_sum_sq_probs"),
        ({}, "1.99.0", "TRL 1.99.0 is not among the known releases, 1.17 to 1.21"),
    ],
    ids=["option", "release"],
)
def test_what_is_not_recognised_keeps_trls_head_and_says_so(
    plans, trainers, make, monkeypatch, settings, release, reason
):
    trainer = make("DPO", max_steps=1, **settings)
    monkeypatch.setattr(trainers.trl, "__version__", release or trainers.trl.__version__)
    assert set(losses(kernport.patch(trainer)).values()) == {f"TRL's own code runs, because {reason}"}
    trainer.train()
    assert set(ops_run(plans)) == OTHER_OPS


@pytest.mark.parametrize("kind", ["DPO", "Distillation"])
def test_unpatch_and_the_loss_switch_give_the_head_back(plans, make, kind):
    trainer = make(kind, max_steps=1, gradient_accumulation_steps=1)
    attributes = set(vars(trainer))
    kernport.patch(trainer)
    kernport.patch(trainer, loss=False)
    trainer.evaluate()
    assert set(ops_run(plans)) == OTHER_OPS - {"linears"}
    kernport.patch(trainer)
    kernport.unpatch(trainer)
    plans.clear()
    assert not any(callable(vars(trainer)[name]) for name in vars(trainer).keys() - attributes)
    trainer.train()
    assert plans == []


def test_head_that_other_code_has_replaced_stays(trainers, make, monkeypatch):
    class Own(trainers.trl.kernels.ChunkedLogProbFunction):
        forward = staticmethod(lambda *args: None)

    monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", Own)
    assert (
        "other code has replaced its _ChunkedLogProbFunction" in losses(kernport.patch(make("SFT")))["model"]
    )


def test_precomputed_reference_of_an_unknown_release_leaves_the_policy_as_it_is(
    plans, trainers, make, monkeypatch
):
    trainer = make("DPO", max_steps=1, precompute_ref_log_probs=True)
    monkeypatch.setattr(trainers.trl, "__version__", "1.99.0")
    with pytest.warns(UserWarning, match="precomputed log-probabilities would round otherwise"):
        kernport.patch(trainer)
    trainer.train()
    assert plans == []


def test_call_with_a_support_gets_trls_head(plans, make, device):
    kernport.patch(trainer := make("SFT"))
    ids = torch.arange(3, 9, device=device)[None]
    found = trainer.model(ids, labels=ids, support_ids=torch.stack([ids, ids + 1], -1), fused_lm_head=True)
    logits = trainer.model(ids).logits[:, :-1]
    lead = logits.gather(-1, ids[:, 1:, None]) - logits.gather(-1, ids[:, 1:, None] + 1)
    torch.testing.assert_close(found.log_probs, torch.nn.functional.logsigmoid(lead[..., 0]))
    assert "token_logprobs" not in ops_run(plans)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_logits_are_held_unless_the_layers_are_recomputed(plans, make, checkpointing):
    kernport.patch(trainer := make("SFT", max_steps=1, gradient_checkpointing=checkpointing))
    trainer.train()
    assert {plan.problem.tensors["logits"] is None for plan in plans if plan.op == "token_logprobs"} == {
        checkpointing
    }


def test_reference_is_not_left_to_pytorchs_rounding_for_being_small(make):
    kernport.patch(trainer := make("DPO", max_steps=1))
    found = []
    trainer.ref_model.model.register_forward_hook(lambda *_: found.append(is_launch_bound(torch.zeros(1))))
    with kernport.simulate(None), kernport.strict(False):  # either would ask for kernels by itself
        trainer.train()
        with torch.no_grad():
            assert (found, is_launch_bound(torch.zeros(1))) == ([False, False], True)
