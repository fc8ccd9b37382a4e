"""`patch` and `unpatch` on tiny models: results, the report, and what stays as it was."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

import kernport
from fakes import run_python
from kernport.testing import observe
from tiny_models import (
    FAMILIES,
    LLAMA_OPS,
    assert_alike,
    assert_ran,
    batch,
    gradients,
    loss_and_gradients,
    ops_run,
    tiny,
    transformers,
    with_patched_copy,
)

_QK_NORMS = {op: n for op, n in LLAMA_OPS.items() if op != "rope"} | {"rms_norm_rope": 2}
OPS = dict.fromkeys(FAMILIES, LLAMA_OPS) | {
    "qwen3": _QK_NORMS,
    "gemma2": LLAMA_OPS | {"rms_norm": 4},
    "gemma3_text": _QK_NORMS | {"rms_norm": 4},
    "phi3": {
        "rms_norm": 2,
        "add_rms_norm": 1,
        "rotary_embedding": 1,
        "mlp_activation": 1,
        "linear_cross_entropy": 1,
    },
    "gpt2": {"layer_norm": 3, "mlp_activation": 1, "linear_cross_entropy": 1},
}
# With a window. Plain causal attention stays with SDPA.
OPS |= {family: OPS[family] | {"varlen_attention": 1} for family in ("mistral", "gemma2")}
every_family = pytest.mark.parametrize("family", FAMILIES)


def reasons(report):
    return {entry.module: entry.reason for entry in report.left}


@every_family
def test_loss_and_all_gradients_match_and_the_kernels_run(plans, device, family):
    patched, original = with_patched_copy(family, device)
    expected = loss_and_gradients(original, batch(device))
    assert plans == []
    assert_alike(loss_and_gradients(patched, batch(device)), expected)
    assert_ran(plans, patched, OPS[family], forks=int(family != "gpt2"))


@every_family
def test_evaluation_gives_the_logits_and_the_loss(plans, device, family):
    patched, original = (model.eval()(**batch(device)) for model in with_patched_copy(family, device))
    assert list(patched) == list(original)
    assert_alike(*({name: output[name] for name in ("loss", "logits")} for output in (patched, original)))
    assert ops_run(plans)["cross_entropy"] == 1


@every_family
def test_generate_gives_the_same_tokens(plans, device, family):
    ids = batch(device)["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    patched, original = (
        model.eval().generate(ids, attention_mask=mask, max_new_tokens=3, min_new_tokens=3, do_sample=False)
        for model in with_patched_copy(family, device)
    )
    assert patched.tolist() == original.tolist()
    only_in_training = "linears", "linear_cross_entropy", "varlen_attention"
    assert ops_run(plans) == {op: 3 * n for op, n in OPS[family].items() if op not in only_in_training}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True), (torch.bfloat16, True)], ids=str
)
def test_half_precision_keeps_the_dtypes_and_is_about_as_accurate(device, family, dtype, autocast):
    patched, original = (model.to(dtype) for model in with_patched_copy(family, device))
    inputs = batch(device, tokens=20)
    exact = loss_and_gradients(copy.deepcopy(original).float(), inputs)

    def run(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            output = model(**inputs, output_hidden_states=True)
        output.loss.backward()
        errors = torch.cat([(grad - exact[name]).flatten() for name, grad in gradients(model).items()])
        return output.loss, [state.dtype for state in output.hidden_states], errors.norm()

    (loss, dtypes, error), (_, expected_dtypes, their_error) = run(patched), run(original)
    assert_close(loss, exact["loss"], rtol=5e-3, atol=0)
    assert dtypes == expected_dtypes
    assert error <= 1.5 * their_error


@pytest.mark.parametrize(("family", "expected"), [("llama", torch.float32), ("gemma2", torch.bfloat16)])
def test_norm_with_a_wider_weight_gives_its_familys_dtype(device, family, expected):
    x = torch.randn(3, 32, device=device).bfloat16()
    ours, theirs = (model.model.norm(x) for model in with_patched_copy(family, device))
    assert ours.dtype == theirs.dtype == expected
    assert_close(ours, theirs, rtol=2**-7, atol=0)


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_mlp_takes_its_activation_from_the_module(plans, device, activation):
    x = 3 * torch.randn(5, 32, device=device)
    models = with_patched_copy("llama", device, hidden_act=activation)
    assert_alike(*({"y": model.model.layers[0].mlp(x=x)} for model in models), tolerance=2e-6)
    assert len(plans) == 1


@pytest.mark.parametrize(
    "activation", ["gelu_new", "gelu", "gelu_fast", "quick_gelu", "relu2", "relu", "gelu_10"]
)
def test_gpt2s_activation_becomes_one_launch(plans, device, activation):
    x = 3 * torch.randn(5, 32, device=device)
    patched, original = with_patched_copy("gpt2", device, activation_function=activation)
    ours, theirs = (model.transformer.h[0].mlp for model in (patched, original))
    assert_alike({"y": ours(x)}, {"y": theirs(x)}, tolerance=2e-6)
    is_fused = activation != "relu"
    assert ops_run(plans) == ({"mlp_activation": 1} if is_fused else {})
    assert ("transformer.h.0.mlp" in reasons(kernport.patch(patched))) != is_fused


def test_micro_batches_add_up_to_the_loss_of_one_batch(device):
    patched, original = with_patched_copy("llama", device)
    inputs = batch(device, tokens=4)
    assert (inputs["labels"][:, 1:] != -100).sum(1).tolist() == [1, 3]
    total = 0
    for row, count in enumerate((4, torch.tensor(4))):
        loss = patched(**{name: x[row, None] for name, x in inputs.items()}, num_items_in_batch=count).loss
        loss.backward()
        total += loss.detach()
    assert_alike({"loss": total} | gradients(patched), loss_and_gradients(original, inputs))


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
def test_loss_takes_the_keywords_that_transformers_takes(device, training):
    patched, original = (model.train(training) for model in with_patched_copy("llama", device))
    ids = batch(device)["input_ids"]
    for keywords in (
        {"labels": ids, "shift_labels": ids.flip(1)},
        {"labels": ids, "ignore_index": int(ids[0, 2])},
        {"labels": ids[:, -3:], "logits_to_keep": 3},
        {"labels": ids[:, :2], "logits_to_keep": torch.tensor([1, 4], device=device)},
    ):
        assert_close(patched(ids, **keywords).loss, original(ids, **keywords).loss)
    assert_close(patched(ids, None, None, None, None, ids).loss, original(ids, labels=ids).loss)


def test_loss_keeps_other_positions_in_each_row(device):
    if not hasattr(transformers.models.llama.modeling_llama, "slice_logits_to_keep"):
        pytest.skip("this release of transformers keeps the same positions in all rows")
    patched, original = with_patched_copy("llama", device)
    ids = batch(device)["input_ids"]
    positions, mask = torch.tensor([[1, 4], [0, 2]], device=device), ids > 40
    for kept, labels in (positions, ids[:, :2]), (mask, ids[mask]):
        keywords = {"labels": labels, "logits_to_keep": kept}
        assert_close(patched(ids, **keywords).loss, original(ids, **keywords).loss)


def test_training_returns_logits_only_on_request_and_tuples_keep_their_places(device):
    patched, original = with_patched_copy("llama", device)
    inputs = batch(device) | {"output_hidden_states": True}
    expected, fused = original(**inputs), patched(**inputs)
    assert fused.logits is None
    assert_close(fused.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    assert_close(patched(**inputs, return_logits=True).logits, expected.logits, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert patched(**inputs).logits.shape == expected.logits.shape
    loss, logits, cache, states = patched(**inputs, return_dict=False)
    assert (loss, logits, type(cache), len(states)) == (fused.loss, None, type(expected.past_key_values), 2)
    assert patched.eval()(**inputs, return_logits=False).logits is None


@every_family
def test_patch_keeps_parameters_keys_and_signature_and_unpatch_leaves_nothing(plans, family):
    model = tiny(family)

    def facts():
        parameters = [(name, id(weight)) for name, weight in model.named_parameters(remove_duplicate=False)]
        attributes = [sorted(vars(module)) for module in model.modules()]
        return parameters, list(model.state_dict()), attributes, inspect.signature(model.forward), repr(model)

    before, classes = facts(), list(map(type, model.modules()))
    report = kernport.patch(model)
    assert facts() == before
    on_demand = {"varlen_attention"} | (set() if family == "gpt2" else {"linears"})
    on_demand |= {"rope"} if "rms_norm_rope" in OPS[family] else set()
    assert {entry.op for entry in report.replaced} == {*OPS[family], *on_demand}
    assert kernport.patch(model) == report
    kernport.unpatch(model)
    assert (facts(), list(map(type, model.modules()))) == (before, classes)
    assert model(**batch()).logits is not None
    assert plans == []


@pytest.mark.parametrize(
    ("part", "ops"),
    [
        ("norms", {"rms_norm", "add_rms_norm"}),
        ("mlp", {"gated_mlp"}),
        ("rope", {"rope"}),
        ("loss", {"linear_cross_entropy", "index_put"}),
        ("layers", {"add_rms_norm", "linears"}),
    ],
)
def test_each_part_can_be_switched_off_also_later(plans, device, part, ops):
    patched, original = with_patched_copy("llama", device)
    report = kernport.patch(patched, **{part: False})
    assert {(entry.part, entry.reason) for entry in report.left} == {(part, "switched off")}
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    assert set(ops_run(plans)) == {*LLAMA_OPS, "index_put"} - ops


def test_report_reads_as_a_table():
    assert str(kernport.patch(tiny("llama", hidden_act="relu", num_hidden_layers=2))).splitlines() == [
        "LlamaForCausalLM: Llama family",
        "  replaced loss        1 x LlamaForCausalLM -> linear_cross_entropy",
        "  replaced layers      2 x LlamaDecoderLayer -> add_rms_norm",
        "  replaced rope        2 x LlamaAttention -> rope",
        "  replaced layers      2 x LlamaAttention -> linears",
        "  replaced attention   2 x LlamaAttention -> varlen_attention",
        "  replaced layers      2 x LlamaMLP -> linears",
        "  replaced norms       5 x LlamaRMSNorm -> rms_norm",
        "  left     mlp         2 x LlamaMLP: no kernel has an activation with relu",
    ]


def test_report_lists_the_large_parts_that_no_rule_has():
    report = kernport.patch(tiny("jetmoe", kv_channels=8))
    assert report.family == "JetMoe"
    assert [(entry.part, entry.class_name) for entry in report.left] == [
        ("experts", "JetMoeParallelExperts")
    ] * 4
    assert "attention" in [entry.part for entry in kernport.patch(tiny("mpt", d_model=32)).left]


def test_patch_that_replaces_nothing_says_so():
    with pytest.warns(UserWarning, match="Linear\n  nothing was replaced"):
        report = kernport.patch(torch.nn.Linear(2, 2))
    assert (report.family, report.replaced) == (None, ())


def test_plain_torch_module_is_patched_and_a_subclass_keeps_its_own_formula(plans, device):
    class Doubled(torch.nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = torch.nn.RMSNorm(8), torch.nn.LayerNorm(8, bias=False), Doubled(8), kernport.nn.RMSNorm(8)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(3, 8, device=device)
    expected = model(x)
    assert reasons(kernport.patch(model)) == {"3": "it uses the kernels already"}
    plans.clear()
    assert_close(model(x), expected)
    assert ops_run(plans) == {"rms_norm": 2, "layer_norm": 2}


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_torchs_norm_keeps_small_calls_without_gradients_unless_a_scope_asks_for_kernels(norm):
    kernport.patch(module := norm(512))
    small, large = torch.randn(1, 512), torch.randn(512, 512)
    for x, mode, scope, reaches_op in (
        (small, torch.no_grad, kernport.strict(False), False),
        (small, torch.no_grad, kernport.simulate("h100"), True),
        (small, torch.no_grad, kernport.use_backend("reference"), True),
        (small, torch.enable_grad, kernport.strict(False), True),
        (large, torch.no_grad, kernport.strict(False), True),
    ):
        with mode(), scope, observe() as plans:
            assert_close(module(x), norm(512)(x))
        assert len(plans) == reaches_op
    with torch.no_grad(), kernport.strict(), pytest.raises(kernport.NoKernelError):
        module(small)


def test_other_heads_get_the_layers_and_keep_their_loss(plans, device):
    kind = transformers.AutoModelForSequenceClassification
    inputs = batch(device) | {"labels": torch.tensor([0, 1], device=device)}
    assert_alike(*(loss_and_gradients(model, inputs) for model in with_patched_copy("llama", device, kind)))
    assert set(ops_run(plans)) == set(LLAMA_OPS) - {"linear_cross_entropy"}


def test_what_other_code_has_replaced_is_left_to_it(device, monkeypatch):
    model = tiny("llama", device)
    model.loss_function = lambda logits, **others: logits.sum()
    model.model.norm.forward = torch.tanh
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    expected = model(**batch(device)).loss
    assert reasons(kernport.patch(model)) == {
        "": "it has a loss function of its own",
        "model.norm": "other code has replaced its forward; patch before that",
        "model.layers.0.mlp": "no rule has a kernel for what it computes",
    }
    assert_close(model(**batch(device)).loss, expected, rtol=1e-4, atol=1e-4)


def test_attention_keeps_its_decorators_or_is_left(plans, device, monkeypatch):
    model, calls = tiny("llama", device), []
    attention = type(model.model.layers[0].self_attn)
    forward, expected = attention.forward, model(**batch(device)).loss

    def in_closure(self, *args, **kwargs):
        calls.append(self)
        return forward(self, *args, **kwargs)

    def as_default(self, *args, inner=forward, **kwargs):
        return inner(self, *args, **kwargs)

    for wrapper, left in (
        (in_closure, []),
        (as_default, ["its forward has a decorator that cannot be copied"]),
    ):
        monkeypatch.setattr(attention, "forward", functools.wraps(forward)(wrapper))
        assert list(reasons(kernport.patch(model)).values()) == left
        assert_close(model(**batch(device)).loss, expected)
        kernport.unpatch(model)
    assert (len(calls), ops_run(plans)["rope"]) == (1, 1)


def test_hooks_and_losses_that_are_added_later_still_run(plans, device):
    models = with_patched_copy("llama", device)
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits / 3)
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda module, args: 2 * args[0])
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in models))
    assert ops_run(plans)["cross_entropy"] == 1
    assert "the logits are computed, because the head has hooks" in str(kernport.patch(models[0]))
    for model in models:
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, y: y + 1)
        model.loss_function = lambda logits, **others: logits.square().mean()
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in models))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_patched_and_uses_its_own_weights(plans, device, clone):
    patched, original = with_patched_copy("llama", device)
    other = clone(patched)
    kernport.unpatch(patched)
    for weight in patched.parameters():
        weight.data.zero_()
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in (other, original)))
    assert ops_run(plans) == LLAMA_OPS | {"index_put": 1}


@pytest.mark.slow
def test_pickled_model_runs_the_kernels_in_a_new_process(tmp_path):
    torch.save((with_patched_copy("llama")[0], batch()), tmp_path / "model.pt")
    source = f"""
        import torch, kernport.testing
        model, inputs = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        with kernport.simulate("h100"), kernport.testing.observe() as plans:
            model(**inputs)
        print(*sorted({{plan.op for plan in plans if plan.kernel}}))
    """
    assert run_python(source).split() == sorted(LLAMA_OPS)


def test_saved_model_loads_as_the_original_class_with_its_tied_weights(plans, tmp_path):
    patched, original = with_patched_copy("llama")
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (type(loaded), loaded.config.architectures) == (type(original), ["LlamaForCausalLM"])
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_close(loaded(**batch()).logits, original(**batch()).logits, rtol=0, atol=0)
    assert plans == []


def test_resized_vocabulary_keeps_the_fused_loss(plans, device):
    patched, original = with_patched_copy("qwen2", device)
    for model in patched, original:
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    assert ops_run(plans) == LLAMA_OPS


def test_model_runs_as_plain_pytorch_where_there_is_no_backend():
    assert_alike(*(loss_and_gradients(model, batch()) for model in with_patched_copy("llama")))


@pytest.mark.parametrize("function", [kernport.patch, kernport.unpatch])
def test_what_is_no_module_is_refused_by_name(function):
    with pytest.raises(TypeError, match=r"expects an instance of torch\.nn\.Module, but got a str"):
        function("gpt2")
    with pytest.raises(TypeError, match="got the class Linear"):
        function(torch.nn.Linear)
