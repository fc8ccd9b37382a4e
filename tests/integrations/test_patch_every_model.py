"""A tiny model of every type in transformers gives its unpatched loss and gradients."""

import copy
import functools

import pytest
import torch

import kernport
from kernport.testing import observe
from tiny_models import assert_alike, ops_run, tied_ops

every_model = pytest.importorskip("every_model")
model_table = pytest.importorskip("model_table")
regenerate = pytest.importorskip("regenerate")

# The keys of liger-kernel 0.8.7's MODEL_TYPE_TO_APPLY_LIGER_FN. A text model stands after its wrapper.
LIGER_CAUSAL = (
    "deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3_text gemma4_text glm4 gpt_oss "
    "granite hunyuan_v1_dense hunyuan_v1_moe llama llama4_text ministral mistral mixtral nemotron olmo2 "
    "olmo3 phi3 qwen2 qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next smollm3"
)
LIGER_WRAPPERS = (
    "gemma3 gemma4 glm4v glm4v_moe internvl llama4 llava mllama+mllama_text_model muse_glimmer paligemma "
    "qwen2_5_vl+qwen2_5_vl_text qwen2_vl+qwen2_vl_text qwen3_5 qwen3_5_moe qwen3_vl+qwen3_vl_text "
    "qwen3_vl_moe+qwen3_vl_moe_text smolvlm"
)
LIGER_OTHERS = ["pixtral"]  # a vision tower, which has no loss


def text_batch(device="cpu"):
    ids = torch.randint(8, 100, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 20, -100), "use_cache": False}


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": output.loss.detach()} | gradients


def assert_same_step(ours, theirs):
    """Some gradients, such as that of the keys' bias, are zero but for rounding."""
    floor = 1e-2 * max(gradient.abs().max() for name, gradient in theirs.items() if name != "loss")
    assert ours.keys() == theirs.keys()
    errors = {
        name: (ours[name] - x).abs().max() / x.abs().max().clamp(min=floor) for name, x in theirs.items()
    }
    assert {name: error.item() for name, error in errors.items() if not error < 5e-5} == {}


@functools.cache
def swept(name, with_images):
    """The report, and the ops that ran."""
    model = every_model.tiny_model(name, with_images=with_images)
    expected, report = step(model, text_batch()), kernport.patch(model)
    with observe() as plans:
        assert_same_step(step(model, text_batch()), expected)
    return report, {plan.op for plan in plans}


CAUSAL = [name for name in every_model.CAUSAL_TYPES if name not in every_model.UNBUILT]
sweep = pytest.mark.xdist_group("every model")


@sweep
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "with_images"),
    [(name, False) for name in CAUSAL] + [(name, True) for name in every_model.WRAPPERS],
)
def test_model_gives_the_unpatched_loss_and_gradients(name, with_images):
    report, ran = swept(name, with_images)
    assert report.replaced
    assert {entry.op for entry in report.replaced if entry.part == "loss"} <= ran


def parts_that_ran(name, with_images):
    """A batch of text does not reach the vision tower, so its MLP does not count."""
    report, ran = swept(name, with_images)
    ran = ran | ({"rope"} if "rms_norm_rope" in ran else set())
    return {entry.part for entry in report.replaced if ran & {*entry.op.split(" or ")}}


@sweep
@pytest.mark.slow
def test_most_types_get_their_parts():
    assert (
        sum(parts_that_ran(name, False) >= {"norms", "mlp", "rope", "loss", "layers"} for name in CAUSAL)
        >= 70
    )
    liger = [(name, False) for name in LIGER_CAUSAL.split()]
    liger += [(names.split("+")[0], True) for names in LIGER_WRAPPERS.split() for _ in names.split("+")]
    assert len(liger + LIGER_OTHERS) == 53
    assert sum(parts_that_ran(*each) >= {"norms", "mlp", "loss"} for each in liger) >= 45


@sweep
@pytest.mark.slow
def test_most_experts_are_replaced():
    """Each has passed its probe. Their kernels run in test_patch_experts.py."""
    reports = [swept(name, False)[0] for name in CAUSAL]
    replaced, left = (
        sum(any(entry.part == "experts" for entry in getattr(report, kind)) for report in reports)
        for kind in ("replaced", "left")
    )
    assert replaced >= 4 * left > 0


@sweep
@pytest.mark.slow
def test_table_of_models_is_current():
    written = regenerate.written(regenerate.MODEL_TABLE)
    if model_table.VERSION not in " ".join(written.split()):
        pytest.skip("the table is for another release of transformers")
    causal = {name: model_table.parts_of(swept(name, False)[0]) for name in CAUSAL}
    wrappers = {name: model_table.parts_of(swept(name, True)[0]) for name in every_model.WRAPPERS}
    assert written == model_table.page(causal, wrappers), "run `make reference`"


RMS, LAYER, MLP, LOSS = "rms_norm", "layer_norm", "gated_mlp", "linear_cross_entropy"
ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = {**ONE_LAYER, "output_router_logits": True, "router_aux_loss_coef": 0.5}
# For each form: a model that has it, its settings, and the ops that must run as kernels.
FORMS = {
    "scaled logits": ("granite", {**ONE_LAYER, "logits_scaling": 3.0}, {RMS: 3, "rope": 1, MLP: 1}),
    "interleaved, partial; fused gate and up": (
        "glm4",
        ONE_LAYER,
        {RMS: 5, "rotary_embedding": 1, "mlp_activation": 1},
    ),
    "weight before the cast": ("olmo3", ONE_LAYER, {RMS: 5, "rope": 1, MLP: 1}),
    "centered, interleaved": ("cohere", ONE_LAYER, {LAYER: 2, "rotary_embedding": 1, MLP: 1}),
    "no weight, clockwise, capped": ("nanochat", ONE_LAYER, {RMS: 6, "rope": 1, "mlp_activation": 1}),
    "half-width tables; auxiliary loss": (
        "gpt_oss",
        EXPERTS,
        {RMS: 3, "rotary_embedding": 1, "moe_experts": 1, "varlen_attention": 1},
    ),
    "deinterleaved": ("deepseek_v3", ONE_LAYER, {RMS: 5, "rotary_embedding": 1, MLP: 1}),
    "complex": ("deepseek_v2", ONE_LAYER, {RMS: 5, "rotary_embedding": 1, MLP: 1}),
    "offset and gated": (
        "qwen3_next",
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        {RMS: 8, "rotary_embedding": 1, "swiglu": 1, MLP: 2, "moe_experts": 2},
    ),
    "gate before the norm": ("mamba2", ONE_LAYER, {RMS: 3, "swiglu": 1}),
    "one tensor at a time": (
        "gemma4_text",
        {**ONE_LAYER, "hidden_size_per_layer_input": 0},
        {RMS: 8, "rotary_embedding": 2, MLP: 1},
    ),
    "squared ReLU": ("arcee", ONE_LAYER, {RMS: 3, "rope": 1, "mlp_activation": 1}),
    "scaled gate": (
        "falcon_h1",
        {**ONE_LAYER, "mlp_multipliers": [0.7, 1.3], "lm_head_multiplier": 0.3},
        {RMS: 3, "rope": 1, "swiglu": 1},
    ),
    "nested head": ("bert", ONE_LAYER, {LAYER: 4, "mlp_activation": 2}),
}


def build(name, **settings):
    if name not in every_model.transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")
    return every_model.tiny_model(name, **settings)


@pytest.mark.parametrize("form", FORMS)
def test_kernels_run_for_one_model_of_each_form(plans, device, form):
    name, settings, ops = FORMS[form]
    model = build(name, **settings).to(device)
    expected = step(model, text_batch(device))
    kernport.patch(model, layers=False)
    assert_same_step(step(model, text_batch(device)), expected)
    assert ops_run(plans) == ops | {LOSS: 1} | tied_ops(model)
    assert ops_run(plans, backward=True) == ops | {LOSS: 1}


def with_image(inputs, count):
    inputs["input_ids"][:, 1 : 1 + count] = 5
    inputs["labels"][:, 1 : 1 + count] = -100
    return inputs["input_ids"] == 5


def gemma3():
    inputs = text_batch() | {"pixel_values": torch.randn(2, 3, 32, 32)}
    settings = {"image_token_index": 5, "mm_tokens_per_image": 4}
    return settings, inputs | {"token_type_ids": with_image(inputs, 4).long()}


def llava():
    inputs = text_batch() | {"pixel_values": torch.randn(2, 3, 32, 32)}
    with_image(inputs, 4)
    return {"image_token_index": 5, "vision_feature_layer": -1}, inputs


def qwen2_5_vl():
    inputs = text_batch() | {
        "pixel_values": torch.randn(32, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
    }
    return {"image_token_id": 5}, inputs | {"mm_token_type_ids": with_image(inputs, 4).int()}


@pytest.mark.parametrize("wrapper", [gemma3, llava, qwen2_5_vl])
def test_multimodal_wrapper_trains_on_images_with_every_replaced_op(plans, device, wrapper):
    settings, inputs = wrapper()
    inputs = {name: each.to(device) if torch.is_tensor(each) else each for name, each in inputs.items()}
    shallow = {
        "text_config": ONE_LAYER,
        "vision_config": {"depth" if "qwen" in wrapper.__name__ else "num_hidden_layers": 1},
    }
    original = build(wrapper.__name__, with_images=wrapper is not gemma3, **settings, **shallow).to(device)
    report = kernport.patch(patched := copy.deepcopy(original), attention=False)  # these have no padding
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same_step(step(patched, inputs), step(original, inputs))
        # Gemma 3's rotation is in its QK norms' pass.
        assert set(ops_run(plans, backward=True)) | {"rope"} == {entry.op for entry in report.replaced} | {
            "rope"
        }
        assert {entry.part for entry in report.replaced} == {"norms", "mlp", "rope", "loss", "layers"}
        assert patched(**inputs).logits is None
        assert_alike(*({"logits": model.eval()(**inputs).logits} for model in (patched, original)))
