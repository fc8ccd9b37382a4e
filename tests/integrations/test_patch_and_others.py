"""Whatever other code changes in a model, before or after `patch`, takes effect."""

import copy
import functools
import pickle
from contextlib import ExitStack, contextmanager, nullcontext
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import kernport
from tiny_models import (
    LLAMA_OPS,
    assert_alike,
    batch,
    gradients,
    loss_and_gradients,
    ops_run,
    tied_ops,
    tiny,
    transformers,
    with_patched_copy,
)

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
gemma = pytest.importorskip("transformers.models.gemma2.modeling_gemma2")
cohere = pytest.importorskip("transformers.models.cohere.modeling_cohere")
losses = pytest.importorskip("transformers.loss.loss_utils")
EVERY_OP = set(LLAMA_OPS)


def halved(function):
    @functools.wraps(function, updated=())
    def wrapper(*args, **kwargs):
        return pytree.tree_map_only(torch.Tensor, lambda x: x / 2, function(*args, **kwargs))

    return wrapper


def halve(owner, name):
    """A change for the whole process."""
    return lambda model: mock.patch.object(owner, name, halved(getattr(owner, name)))


def without_its_name(cls):
    forward = halved(cls.forward)
    return lambda model: mock.patch.object(cls, "forward", lambda *args, **named: forward(*args, **named))


def squashed(cls):
    """The final norm would undo a halving."""
    forward = cls.forward
    return lambda model: mock.patch.object(
        cls, "forward", lambda *args, **named: forward(*args, **named).tanh()
    )


def halve_own(path, name):
    """A change to one of the model's modules."""

    def change(model):
        module = model.get_submodule(path)
        return mock.patch.object(module, name, halved(getattr(module, name)))

    return change


def hook(path, kind, function):
    return lambda model: getattr(model.get_submodule(path), f"register_{kind}")(function)


def global_hook(class_name):
    def halve_result(module, args, result):
        return halved(lambda: result)() if type(module).__name__ == class_name else None

    return lambda model: register_module_forward_hook(halve_result)


def smoothed(logits, labels, *args, **kwargs):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.5)


@contextmanager
def other_code(model):
    def negated(x):
        return -x

    with mock.patch.object(llama, "rotate_half", llama.rotate_half) as function:
        code, function.__code__ = function.__code__, negated.__code__
        try:
            yield
        finally:
            function.__code__ = code


@contextmanager
def accelerates_hook(model):
    hooks = pytest.importorskip("accelerate.hooks")

    class Halving(hooks.ModelHook):
        def post_forward(self, module, output):
            return output / 2

    hooks.add_hook_to_module(model.lm_head, Halving())
    yield
    hooks.remove_hook_from_module(model.lm_head)


ACTIVATION = "model.layers.0.mlp.act_fn"
LOSS, ROPE, MLP = {"linear_cross_entropy"}, {"rope"}, {"gated_mlp"}
NORMS, PRODUCTS = {"rms_norm", "add_rms_norm"}, {"linears", "gated_mlp"}
HOOKED_ROPE = ROPE if isinstance(llama.apply_rotary_pos_emb, torch.nn.Module) else set()
# Each has a family, a change, and the ops that must give way to it.
CHANGES = {
    "norm's class": ("llama", halve(llama.LlamaRMSNorm, "forward"), NORMS),
    "another family's rotation": (
        "llama",
        lambda model: mock.patch.object(llama, "rotate_half", cohere.rotate_half),
        ROPE,
    ),
    "norm's formula": ("gemma2", halve(gemma.Gemma2RMSNorm, "_norm"), NORMS),
    "one norm's formula": ("gemma2", halve_own("model.norm", "_norm"), set()),
    "rsqrt": ("llama", halve(torch, "rsqrt"), NORMS),
    "torch's norm": ("gpt2", halve(torch.nn.LayerNorm, "forward"), {"layer_norm"}),
    "functional norm": ("gpt2", halve(F, "layer_norm"), {"layer_norm"}),
    "MLP's class": ("llama", halve(llama.LlamaMLP, "forward"), MLP),
    "torch's decorator": (
        "llama",
        lambda model: mock.patch.object(
            llama.LlamaMLP, "forward", torch.autocast("cpu", torch.bfloat16)(llama.LlamaMLP.forward)
        ),
        MLP,
    ),
    "activation's class": ("llama", halve(transformers.activations.SiLUActivation, "forward"), MLP),
    "activation's forward": ("llama", halve_own(ACTIVATION, "forward"), MLP),
    "activation's function": (
        "gemma2",
        lambda model: mock.patch.object(model.get_submodule(ACTIVATION), "act", F.relu),
        MLP,
    ),
    "another GELU": (
        "gemma2",
        lambda model: mock.patch.object(model.get_submodule(ACTIVATION), "act", F.gelu),
        set(),
    ),
    "functional activation": ("llama", lambda model: mock.patch.object(F, "silu", torch.relu), MLP),
    "activation's backward hook": (
        "llama",
        hook(ACTIVATION, "full_backward_hook", lambda module, grads, _: (grads[0].clamp(min=0),)),
        MLP,
    ),
    "activation's backward pre-hook": (
        "llama",
        hook(ACTIVATION, "full_backward_pre_hook", lambda module, grads: (2 * grads[0],)),
        MLP,
    ),
    "global hook": ("llama", global_hook("SiLUActivation"), PRODUCTS | LOSS | HOOKED_ROPE | {"add_rms_norm"}),
    "GPT-2's activation": ("gpt2", halve_own("transformer.h.0.mlp.act", "forward"), {"mlp_activation"}),
    "Linear's class": ("llama", halve(torch.nn.Linear, "forward"), PRODUCTS | LOSS),
    "functional linear": ("llama", halve(F, "linear"), PRODUCTS | LOSS),
    "rotation": ("llama", halve(llama, "apply_rotary_pos_emb"), ROPE),
    "half rotation": ("llama", halve(llama, "rotate_half"), ROPE),
    "half rotation's code": ("llama", other_code, ROPE),
    "attention's function": ("llama", halve(llama, "eager_attention_forward"), set()),
    "attention's helper": ("llama", halve(llama, "repeat_kv"), set()),
    "attention's class": ("llama", without_its_name(llama.LlamaAttention), ROPE | {"linears"}),
    "layer's class": ("llama", squashed(llama.LlamaDecoderLayer), {"add_rms_norm"}),
    "model's class": ("llama", halve(llama.LlamaForCausalLM, "forward"), LOSS),
    "model's loss": (
        "llama",
        lambda model: mock.patch.object(llama.LlamaForCausalLM, "loss_function", staticmethod(smoothed)),
        LOSS,
    ),
    "mapped loss": ("llama", lambda model: mock.patch.dict(losses.LOSS_MAPPING, ForCausalLM=smoothed), LOSS),
    "default loss": ("gpt2", lambda model: mock.patch.dict(losses.LOSS_MAPPING, ForCausalLM=smoothed), LOSS),
    "loss's helper": ("llama", halve(losses, "fixed_cross_entropy"), LOSS),
    "functional loss": ("llama", halve(F, "cross_entropy"), LOSS),
    "accelerate's hook": ("llama", accelerates_hook, LOSS),
}  # fmt: skip
# Where the changed code is a form that another op has.
INSTEAD = {"another family's rotation": {"rotary_embedding"}}
INSTEAD |= dict.fromkeys(("Linear's class", "functional linear"), frozenset({"swiglu"}))


@pytest.mark.parametrize("patch_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize("name", CHANGES)
def test_change_takes_effect_and_only_its_part_gives_way(plans, device, name, patch_first):
    family, change, displaced = CHANGES[name]
    model, inputs = tiny(family, device, attn_implementation="eager"), batch(device)
    with change(model):
        expected = loss_and_gradients(model, inputs)
    if name != "torch's decorator" or device.type == "cpu":
        with pytest.raises(AssertionError):
            assert_alike(loss_and_gradients(model, inputs), expected)
    every_op = {entry.op for entry in kernport.patch(model).replaced}
    if not patch_first:
        kernport.unpatch(model)
    with change(model):
        if not patch_first:
            reported = {entry.op for entry in kernport.patch(model).replaced}
        assert_alike(
            loss_and_gradients(model, inputs), expected, 0.02 if name == "torch's decorator" else 2e-5
        )
    tied = set() if displaced & LOSS else set(tied_ops(model))
    assert set(ops_run(plans)) - {"cross_entropy"} == every_op - displaced | INSTEAD.get(name, set()) | tied
    assert patch_first or reported | tied == set(ops_run(plans))


def test_kernels_come_back_when_a_later_change_is_undone(plans, device):
    patched, original = with_patched_copy("llama", device)
    with ExitStack() as changes:
        for name in "norm's class", "MLP's class", "rotation", "mapped loss":
            changes.enter_context(CHANGES[name][1](patched))
        patched(**batch(device))
    assert set(ops_run(plans)) == {"linears"}
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    assert set(ops_run(plans)) == EVERY_OP | {"index_put"}


def test_subclass_keeps_its_own_loss(plans, device):
    class Smoothed(llama.LlamaForCausalLM):
        def loss_function(self, **named):
            return smoothed(**named)

    model = Smoothed(tiny().config).to(device)
    expected = loss_and_gradients(model, batch(device))
    assert [entry.reason for entry in kernport.patch(model).left] == ["it has a loss function of its own"]
    assert_alike(loss_and_gradients(model, batch(device)), expected)
    assert set(ops_run(plans)) == EVERY_OP - LOSS


def test_forward_that_is_set_on_a_patched_modules_type_outlasts_another_patch(device):
    patched, original = with_patched_copy("llama", device)
    with halve(llama.LlamaMLP, "forward")(original):
        expected = loss_and_gradients(original, batch(device))
    with halve(type(patched.model.layers[0].mlp), "forward")(patched):
        assert [entry.reason for entry in kernport.patch(patched).left] == [
            "other code has replaced its class's forward"
        ]
        assert_alike(loss_and_gradients(patched, batch(device)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["norm's class", "half rotation", "mapped loss", "functional activation"])
def test_compiled_model_follows_a_later_change(device, name):
    torch.compiler.reset()
    patched, original = with_patched_copy("llama", device, use_cache=False)
    compiled = torch.compile(patched, backend="aot_eager")
    compiled(**batch(device))
    with CHANGES[name][1](patched):
        expected = loss_and_gradients(original, batch(device))
        assert_alike(loss_and_gradients(patched, batch(device), compiled), expected)


def watch(path):
    return hook(path, "forward_hook", lambda module, args, result: None)


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize(
    "watcher",
    [lambda model: FlopCounterMode(display=False), watch("model.layers.0.mlp.down_proj"), watch(ACTIVATION)],
    ids=["mode", "down projection", "activation"],
)
def test_checkpointed_model_may_be_watched_in_one_pass(device, watcher, watched):
    patched, original = with_patched_copy("llama", device, use_cache=False)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    with watcher(patched) if watched == "forward" else nullcontext():
        loss = patched(**batch(device)).loss
    with watcher(patched) if watched == "backward" else nullcontext():
        loss.backward()
    assert_alike({"loss": loss.detach()} | gradients(patched), loss_and_gradients(original, batch(device)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda output: output,
        lambda output: pytree.tree_map(lambda leaf: leaf, output),
        lambda output: pytest.importorskip("accelerate.utils").convert_to_fp32(output),
        lambda output: pickle.loads(pickle.dumps(output)),
        copy.copy,
    ],
    ids=["as it is", "pytree", "accelerate", "pickle", "copy"],
)
def test_absent_logits_keep_their_place_in_the_output(family, rebuild):
    patched, original = with_patched_copy(family)
    with torch.no_grad():
        expected = original(**batch(), output_hidden_states=True)
        output = rebuild(patched(**batch(), output_hidden_states=True, return_logits=False))
    assert isinstance(output, type(expected))
    assert list(output) == list(expected)
    assert (output[1], output.to_tuple()[1], output["logits"], output.logits) == (None,) * 4
    assert type(output[2]) is type(expected[2])
    assert_close((output[0], output[3]), (expected[0], expected[3]), rtol=1e-4, atol=1e-4)


@pytest.fixture
def hub_calls(device):
    """Maps stand-ins for the hub's norm, activation and rotation, and collects those that run."""
    kernels = pytest.importorskip("kernels")
    if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        pytest.skip("this release of transformers brings no hub kernels by default")
    calls = []

    class Norm(torch.nn.Module):
        def forward(self, x):
            calls.append("norm")
            return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)

    class Activation(torch.nn.Module):
        def forward(self, x):
            calls.append("activation")
            return x * x.sigmoid()

    class Rotation(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            calls.append("rotation")
            return [x * cos[:, None] + llama.rotate_half(x) * sin[:, None] for x in (q, k)]

    layers = {"RMSNorm": Norm, "SiLU": Activation, "rotary_pos_emb": Rotation}
    mapping = {name: {device.type: mock.Mock(load=lambda x=x: x)} for name, x in layers.items()}
    # The default mapping would download kernels.
    keeps_ours = mock.patch("transformers.integrations.hub_kernels.register_kernel_mapping_transformers")
    with keeps_ours, kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        yield calls


@pytest.mark.parametrize("hub_first", [True, False], ids=["loaded with them", "added later"])
def test_our_kernels_displace_the_hubs_through_every_switch_of_mode(plans, device, hub_calls, hub_first):
    model = tiny("llama", device)
    expected = loss_and_gradients(model, batch(device))
    model.set_use_kernels(hub_first)
    report = kernport.patch(model)
    model.set_use_kernels(True)
    assert (report.left, kernport.patch(model)) == ((), report)
    assert_alike(loss_and_gradients(model.eval().train(), batch(device)), expected)
    assert (set(ops_run(plans)), hub_calls) == (EVERY_OP | {"index_put"}, [])


def test_hub_keeps_the_parts_that_are_switched_off_and_gets_all_back(device, hub_calls):
    model = tiny("llama", device)
    model.set_use_kernels(True)
    kernport.patch(model)
    kernport.patch(model, norms=False)
    model(**batch(device))
    assert hub_calls == ["norm"] * 3
    kernport.unpatch(model)
    model(**batch(device))
    assert sorted(hub_calls[3:]) == ["activation", *["norm"] * 3, "rotation"]


def test_forward_that_is_set_over_a_hub_kernel_is_not_taken_for_one(device, hub_calls):
    model = tiny("llama", device)
    model.set_use_kernels(True)
    for module in model.model.norm, model.get_submodule(ACTIVATION):
        module.forward = MethodType(lambda self, x: type(self).forward(self, x).tanh(), module)
    expected = loss_and_gradients(model, batch(device))
    assert {entry.module for entry in kernport.patch(model).left} == {"model.norm", "model.layers.0.mlp"}
    assert_alike(loss_and_gradients(model, batch(device)), expected)
