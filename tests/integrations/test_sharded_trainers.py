"""Real trainers under DeepSpeed ZeRO-3, and FSDP2, on two ranks. Each `on_...` runs on both."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import kernport
from ranks import started

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded trainers")]

ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    for package in "deepspeed", "trl":
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    with started(2, tmp_path_factory.mktemp("ranks")) as run:
        yield run


def on_zero_3(plans, folder, kind, family, op, adapter, settings):
    rank = str(dist.get_rank())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
    }
    import deepspeed
    import peft
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    import trainers
    from tiny_models import ops_run, tiny, transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo, and no C++ to compile
    tiny(family).save_pretrained(folder)
    trainers.changed(tiny(family)).save_pretrained(folder / "other")
    dist.barrier()

    def run(is_patched):
        # While these arguments live, a model is sharded as it loads, and `F.linear` becomes DeepSpeed's.
        arguments = transformers.TrainingArguments(folder, deepspeed=ZERO_3, use_cpu=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.output_dir)
        torch.manual_seed(0)
        if adapter:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **adapter))
        other = {"DPO": "ref_model", "Distillation": "teacher_model"}.get(kind)
        given = other and {other: transformers.AutoModelForCausalLM.from_pretrained(folder / "other")}
        trainer = trainers.make_trainer(
            kind, folder, torch.device("cpu"), family, model, given, deepspeed=ZERO_3, max_steps=3, **settings
        )
        if is_patched:
            kernport.patch(trainer)
        numbers = trainers.outcome(trainer)
        unset_hf_deepspeed_config()
        assert all(weight.ds_tensor.numel() < weight.ds_numel for weight in model.parameters())
        return numbers

    expected = run(False)
    trainers.assert_same_numbers(run(True), expected)
    ran = ops_run(plans, backward=True)
    assert (ran[op], ran["moe_experts" if family == "mixtral" else "swiglu"]) == (6, 6), ran


@pytest.mark.parametrize(
    ("kind", "family", "op", "adapter", "settings"),
    [
        ("plain", "llama", "linear_cross_entropy", None, {}),
        ("plain", "qwen3", "linear_cross_entropy", None, {"label_smoothing_factor": 0.1}),
        ("plain", "qwen3", "linear_cross_entropy", {"target_modules": ["q_proj", "lm_head"]}, {}),
        ("plain", "mixtral", "linear_cross_entropy", None, {}),
        ("SFT", "qwen3", "token_logprobs", None, {}),
        ("DPO", "llama", "token_logprobs", None, {}),
        ("Distillation", "qwen3", "linear_jsd", None, {}),
    ],
    ids=["tied", "smoothing", "lora", "experts", "SFT", "DPO", "distillation"],
)
def test_loss_stays_fused_under_zero_3(two_ranks, tmp_path, kind, family, op, adapter, settings):
    two_ranks(on_zero_3, tmp_path, kind, family, op, adapter, settings)


def on_logits_read_under_fsdp(plans, head_is_a_unit):
    from kernport.integrations.models.parts.reading import MAY_READ, set_reading
    from tiny_models import assert_alike, batch, gradients, ops_run, tiny

    def run(is_patched):
        model = tiny("qwen3", use_cache=False)
        for unit in *model.model.layers, *[model.lm_head] * head_is_a_unit, model:
            fully_shard(unit, reshard_after_forward=True)
        if is_patched:
            kernport.patch(model)
            set_reading([model], MAY_READ)
        logits = model(**batch(seed=dist.get_rank())).logits
        logits.square().mean().backward()
        return {"logits": logits} | {name: each.full_tensor() for name, each in gradients(model).items()}

    assert_alike(run(True), run(False))
    assert ops_run(plans)["linear_cross_entropy"] == 1


@pytest.mark.parametrize("head_is_a_unit", [False, True])
def test_loss_of_lazy_logits_alone_has_its_gradients_under_fsdp(two_ranks, head_is_a_unit):
    two_ranks(on_logits_read_under_fsdp, head_is_a_unit)


def on_smoothing(plans, wrapper):
    from transformers.trainer_pt_utils import LabelSmoother

    from kernport.integrations.models.parts.reading import Reading, set_reading
    from kernport.integrations.models.trainers.losses import FusedSmoother
    from tiny_models import assert_alike, batch, gradients, ops_run, tiny

    def run(is_patched):
        model = wrapped = tiny("qwen3", use_cache=False)
        smoother, inputs = LabelSmoother(0.2), batch(seed=dist.get_rank())
        if is_patched:
            kernport.patch(model)
            set_reading([model], Reading(may_read=True, without_labels=True))
            smoother = FusedSmoother(smoother)
        if wrapper == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            for unit in *model.model.layers, model:
                fully_shard(unit, reshard_after_forward=True)
        loss = smoother(wrapped(inputs["input_ids"]), inputs["labels"], shift_labels=True)
        loss.backward()
        found = gradients(model)
        return {"loss": loss} | (
            found if wrapper == "ddp" else {k: v.full_tensor() for k, v in found.items()}
        )

    assert_alike(run(True), run(False))
    assert ops_run(plans, backward=True)["linear_cross_entropy"] == 1


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_label_smoothing_stays_fused_in_a_wrapper(two_ranks, wrapper):
    two_ranks(on_smoothing, wrapper)
