"""`patch(trainer)` for transformers' Trainer: the loss stays fused, and a reader gets the logits."""

import pytest
import torch

import kernport
from tiny_models import VOCABULARY, assert_alike, ops_run, tiny, transformers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainers")]  # one process imports TRL


@pytest.fixture
def compare(plans, tmp_path, device):
    """Trains a stock trainer and a patched one. It gives the patched one's count of calls to the head."""
    import trainers  # slow to import

    def compare(
        change=lambda trainer: None, tolerance=1e-4, make_model=lambda: tiny("qwen3", device), **settings
    ):
        stock, ours = (
            trainers.make_trainer("plain", tmp_path, device, model=make_model(), **settings) for _ in "12"
        )
        change(stock), change(ours)
        expected = trainers.outcome(stock)
        kernport.patch(ours)
        with torch.profiler.profile(
            record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]
        ) as seen:
            trainers.assert_same_numbers(trainers.outcome(ours), expected, tolerance)
        products = [
            event
            for event in seen.events()
            if event.name == "aten::linear" and event.input_shapes[1][0] == VOCABULARY
        ]
        assert_alike(ours.model.state_dict(), stock.model.state_dict(), tolerance)
        return ops_run(plans)["linear_cross_entropy"], len(products)

    return compare


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-4),
        ({"label_smoothing_factor": 0.2}, 1e-4),
        ({"label_smoothing_factor": 0.2, "bf16": True}, 0.03),
    ],
    ids=["plain", "smoothing", "smoothing in bf16"],
)
def test_training_and_a_loss_only_evaluation_compute_no_logits(compare, settings, tolerance):
    assert compare(tolerance=tolerance, **settings) == (5, 0)


def test_metrics_get_their_logits(compare):
    metrics = {"compute_metrics": lambda found: {"largest": found.predictions.max().item()}}
    assert compare(given=metrics, label_smoothing_factor=0.1) == (4, 1)


def test_own_loss_of_the_logits_has_its_gradient(compare):
    class ZLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + 0.01 * outputs.logits.logsumexp(-1).square().mean()
            return (loss, outputs) if return_outputs else loss

    fused, products = compare(lambda trainer: setattr(trainer, "__class__", ZLoss))
    assert (fused, products >= 5) == (5, True)


def test_pefts_cpt_gets_the_logits_for_its_loss(compare, device):
    peft = pytest.importorskip("peft")
    config = {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]}

    def make_model():
        return peft.get_peft_model(tiny("qwen3", device), peft.CPTConfig(task_type="CAUSAL_LM", **config))

    assert compare(make_model=make_model)[0] == 5


def test_model_that_model_init_makes_is_patched(compare, device):
    def with_model_init(trainer):
        trainer.model_init = lambda: tiny("qwen3", device)

    assert compare(with_model_init) == (5, 0)
