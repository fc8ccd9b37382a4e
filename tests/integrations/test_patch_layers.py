"""The fusions across a layer's modules: residual adds, shared inputs, QK norms and mixed precision."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import kernport
from kernport.testing import observe
from tiny_models import assert_alike, batch, gradients, loss_and_gradients, ops_run, tiny, with_patched_copy

WIDTH = 16


def aten_calls(function, shapes=None):
    """By name, those whose first argument has one of the shapes. A dispatch mode would undo the fusions."""
    with profile(record_shapes=True) as run:
        function()
    events = [each for each in run.events() if each.input_shapes]
    return Counter(each.name for each in events if shapes is None or each.input_shapes[0] in shapes)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = Norm(), Norm(), nn.Dropout(0.5)
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH) for _ in range(4))


class PreNorm(Block):
    def forward(self, x):
        residual = x
        x = self.first(x)
        x = residual + self.a(x)
        residual = x
        normed = self.second(x)
        return x + self.b(normed) + residual


class AddsInPlace(Block):
    def forward(self, x):
        x = x.clone()
        residual = x
        x = self.first(2 * x)
        residual += self.a(x)
        return residual


class AddsANumber(Block):
    def forward(self, x):
        x = x + 1
        residual = x
        x = self.first(x)
        return x + residual


class Broadcasts(Block):
    def forward(self, x):
        x = x + self.second.weight
        residual = x
        x = self.first(x)
        return x + residual


class FourProjections(Block):
    def forward(self, x):
        y = self.a(x) * self.b(x).cos()
        return y + self.c(x).view(x.shape) * self.d(x)


class ChangesItsInput(Block):
    def forward(self, x):
        self.a.requires_grad_(False)  # or it would save its input
        x = x.clone()
        y = self.a(x)
        z = F.relu(x, inplace=True)
        return y + self.b(x) * z


class RebindsItsInput(Block):
    def forward(self, x):
        x = self.a(x)
        return self.b(x)


class Branches(Block):
    def forward(self, x):
        return self.a(x) + (self.b(x) if x.sum() > 1e9 else 0)


class DrawsBetween(Block):
    def forward(self, x):
        y = self.drop(self.a(x))
        return y * self.drop(self.b(x))


class CallsItsBase(PreNorm):
    __scale = 3

    def forward(self, x, shift=2, *, times=5):
        y = self.c(x) * self.d(x)
        return super().forward(y) * self.__scale * times + shift


# The ops beside the norms' own.
BLOCKS = {
    PreNorm: {"add_rms_norm": 1},
    AddsInPlace: {},
    AddsANumber: {},
    Broadcasts: {},
    FourProjections: {"linears": 1},
    ChangesItsInput: {},
    RebindsItsInput: {},
    Branches: {},
    DrawsBetween: {"linears": 1},
    CallsItsBase: {"linears": 1},
}


def outcome(module, x):
    torch.manual_seed(0)
    y = module(x := x.clone().requires_grad_())
    y.square().sum().backward()
    return {"y": y, "dx": x.grad} | {
        name: each for name, each in gradients(module).items() if each is not None
    }


@pytest.mark.parametrize("cls", BLOCKS, ids=lambda cls: cls.__name__)
def test_own_block_keeps_its_results_and_only_safe_calls_are_fused(plans, device, cls):
    original, x = cls().to(device), torch.randn(2, 3, WIDTH, device=device)
    kernport.patch(patched := copy.deepcopy(original))
    assert_alike(outcome(patched, x), outcome(original, x))
    assert {op: count for op, count in ops_run(plans).items() if op != "rms_norm"} == BLOCKS[cls]


def test_forward_whose_file_has_changed_is_not_rewritten(tmp_path):
    source = "def forward(self, x):\n    return self.a(x) * self.b(x)\n"
    reports, file = [], tmp_path / "model.py"
    file.write_text(source)
    for running in source, source.replace("*", "-"):
        exec(compile(running, file, "exec"), names := {})
        model = nn.Sequential(type("Own", (Block,), {"forward": names["forward"]})())
        reports.append([entry.op for entry in kernport.patch(model).replaced if entry.part == "layers"])
    assert reports == [["linears"], []]


def test_error_in_a_rewritten_forward_points_at_its_own_line():
    kernport.patch(model := FourProjections())
    with pytest.raises(RuntimeError, match="expects a weight") as error:
        model(torch.randn(2, WIDTH + 1, requires_grad=True))
    assert "y = self.a(x) * self.b(x).cos()" in [str(entry.statement).strip() for entry in error.traceback]


def test_llama_layer_adds_only_its_last_residual_in_a_pass_of_its_own(device):
    counts = [
        aten_calls(lambda model=model: model(**batch(device)).loss.backward(), [[2, 7, 32]])
        for model in with_patched_copy("qwen2", device)
    ]
    assert [count["aten::add"] + count["aten::add_"] for count in counts] == [1, 10]


PARTS = [
    "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_proj", "self_attn.o_proj",
    "mlp.gate_proj", "mlp.down_proj",
]  # fmt: skip


@pytest.mark.parametrize("kind", ["hook", "forward"])
@pytest.mark.parametrize("part", PARTS)
def test_hook_or_own_forward_on_any_fused_module_takes_effect(device, part, kind):
    models = with_patched_copy("qwen3", device)
    for module in (model.model.layers[0].get_submodule(part) for model in models):
        if kind == "hook":
            module.register_forward_hook(lambda module, args, result: result.tanh())
        else:
            module.forward = lambda x, forward=module.forward: forward(x).tanh()
    assert_alike(*(loss_and_gradients(model, batch(device)) for model in models))


def test_flop_counter_sees_every_product(device):
    counts = []
    for model in with_patched_copy("qwen3", device):
        with FlopCounterMode(display=False) as counter:
            model.model(batch(device)["input_ids"]).last_hidden_state.sum().backward()
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert counts[0] == counts[1]


def test_plugins_own_swiglu_keeps_running_in_a_patched_mlp(install):
    install(
        "own-swiglu",
        """
        @hookimpl
        def kernport_kernels(profile):
            return kernel_family("swiglu", own="kernport.kernels.gated.blocks:Gated")
        """,
        extends="cuda",
    )
    patched, original = with_patched_copy("qwen2")
    with kernport.simulate("h100"), kernport.testing.observe() as plans:
        assert_alike(*(loss_and_gradients(model, batch()) for model in (patched, original)))
    assert [plan.kernel for plan in plans if plan.op in ("swiglu", "gated_mlp")] == [
        "swiglu_own",
        "swiglu_backward_own",
    ]


def under_autocast(model, device, **keywords):
    with torch.autocast(device.type, torch.bfloat16):
        return model(**batch(device), **keywords)


def test_mixed_precision_casts_no_activation_and_no_weight_gradient_in_a_layer(plans, device):
    patched, _ = with_patched_copy("qwen3", device)
    under_autocast(patched, device).loss.backward()
    norms = [plan.launch.tensors for plan in plans if plan.op.endswith("rms_norm") and not plan.backward]
    assert [(each["y"].dtype, (each["sum"] or each["x"]).dtype) for each in norms] == [
        *[(torch.bfloat16, torch.float32)] * 2,
        (torch.float32, torch.float32),
    ]
    products = [
        plan.launch.tensors for plan in plans if plan.op in ("linears", "gated_mlp") and plan.backward
    ]
    written = [info.dtype for each in products for name, info in each.items() if info and "dweight" in name]
    assert written == [torch.float32] * 7


def test_residual_stream_is_the_exact_float32_sum(device):
    patched, _ = with_patched_copy("qwen3", device)
    layer, seen = patched.model.layers[0], {}
    layer.self_attn.o_proj.register_forward_hook(lambda module, args, y: seen.update(attention=y))
    layer.mlp.register_forward_hook(lambda module, args, y: seen.update(mlp=y))
    layer.register_forward_hook(lambda module, args, y: seen.update(x=args[0], y=y))
    under_autocast(patched, device)
    assert_close(seen["y"], seen["x"] + seen["attention"] + seen["mlp"], rtol=0, atol=0)


@pytest.mark.parametrize("path", ["self_attn", "self_attn.v_proj", "mlp", "mlp.up_proj"])
def test_hook_under_autocast_sees_the_norms_float32_result(device, path):
    seen = []
    for model in with_patched_copy("qwen3", device):
        model.model.layers[0].get_submodule(path).register_forward_pre_hook(
            lambda module, args, kwargs: seen.append([*args, *kwargs.values()][0].dtype), with_kwargs=True
        )
        under_autocast(model, device)
    assert seen == [torch.float32] * 2


@pytest.mark.parametrize(
    ("family", "stops_early", "skips"),
    [("qwen2", True, True), ("qwen2", False, False), ("gemma2", True, False)],
)
def test_recomputation_skips_the_down_projection_only_if_nothing_reads_it(
    plans, device, family, stops_early, skips
):
    patched, original = with_patched_copy(family, device, use_cache=False)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    with set_checkpoint_early_stop(stops_early):
        assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    forwards = [plan for plan in plans if plan.op == "gated_mlp" and not plan.backward]
    assert [plan.launch.scalars["skips_down"] for plan in forwards] == [False, skips]


def test_recomputation_of_one_mlp_that_runs_twice_keeps_its_first_result(device):
    mlp, x = kernport.nn.GatedMLP(WIDTH, 24, device=device), torch.randn(3, WIDTH, device=device)
    (found,) = torch.autograd.grad(
        checkpoint(lambda: mlp(mlp(x)), use_reentrant=False).sum(), mlp.up_proj.weight
    )

    def plain(x):
        return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))

    assert_close(found, torch.autograd.grad(plain(plain(x)).sum(), mlp.up_proj.weight)[0])


def test_second_derivative_of_a_layer_is_stocks(device):
    def curvature(model):
        weights = list(model.model.layers.parameters())
        slopes = torch.autograd.grad(model(**batch(device)).loss, weights, create_graph=True)
        return dict(enumerate(torch.autograd.grad(sum(each.square().sum() for each in slopes), weights)))

    assert_alike(*map(curvature, with_patched_copy("qwen3", device, attn_implementation="eager")), 2e-4)


def test_qk_norms_run_alone_before_another_rotation(plans, device):
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    patched, original = with_patched_copy("qwen3", device)
    with mock.patch.object(qwen3, "rotate_half", lambda x: x.flip(-1)):
        assert_alike(*(loss_and_gradients(model, batch(device)) for model in (patched, original)))
    assert (ops_run(plans)["rms_norm"], ops_run(plans)["rms_norm_rope"]) == (4, 0)


def test_layers_switch_leaves_each_module_its_own_op(plans, device):
    report = kernport.patch(model := tiny("qwen3", device), layers=False)
    model(**batch(device))
    assert {(entry.part, entry.reason) for entry in report.left} == {("layers", "switched off")}
    assert ops_run(plans) == {"rms_norm": 5, "rope": 1, "gated_mlp": 1, "linear_cross_entropy": 1}


def test_a_decoding_step_spends_no_time_on_fusing_across_modules(monkeypatch):
    patched, original = with_patched_copy("qwen3", "cpu")
    ids = batch("cpu", 1, 1)["input_ids"]
    for name in "projections", "residuals", "qk_norms":
        monkeypatch.setattr(f"kernport.integrations.models.parts.{name}.can_fuse", None)
    with torch.no_grad(), observe() as plans:
        assert_close(patched(ids).logits, original(ids).logits)
    assert {plan.op for plan in plans} == {"rms_norm", "rope", "swiglu"}
