"""Stock models train and generate on a device that has no operator library, as they do on the CPU."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.testing import observe
from stock_models import stock_model, train
from tiny_models import transformers

pytestmark = pytest.mark.slow
on_both_devices = pytest.mark.parametrize("bare", ["mlu590", "h100"], indirect=True)

ADAMW = partial(torch.optim.AdamW, lr=3e-3)
NAMED = {
    "llama": {"scaled_dot_product_attention", "mm", "silu", "cat"},
    "bert": {"scaled_dot_product_attention", "layer_norm", "gelu", "cross_entropy"},
    "vit": {"conv2d", "layer_norm", "addmm"},
    "resnet": {"conv2d", "batch_norm", "max_pool2d", "relu"},
}


@contextmanager
def running_kernels_of(ops):
    with kernport.enable(), observe() as plans:
        yield
    assert ops <= {plan.op for plan in plans if plan.kernel}


@on_both_devices
@pytest.mark.parametrize("model", NAMED)
def test_model_follows_the_cpu_with_single_tensor_adamw(bare, model):
    run = partial(train, model, optimizer=partial(ADAMW, foreach=False))
    expected = run("cpu")
    with running_kernels_of(NAMED[model] | {"lerp", "addcdiv", "vector_norm"}):
        assert_close(run(bare), expected, rtol=1e-4, atol=0)
    assert expected[-1, 0] < 0.98 * expected[0, 0]


@on_both_devices
@pytest.mark.parametrize("model", NAMED)
def test_model_follows_the_cpu_with_foreach_adamw_autocast_and_checkpointing(bare, model):
    run = partial(train, model, optimizer=partial(ADAMW, foreach=True), autocast=True, checkpointing=True)
    expected = run("cpu")
    with running_kernels_of(NAMED[model] | {"lerp", "addcdiv", "vector_norm"}):
        actual = run(bare)
    assert_close(actual[:, 0], expected[:, 0], rtol=2**-7, atol=0)
    assert_close(actual[:, 1], expected[:, 1], rtol=2**-5, atol=0)


def generate(device, **options):
    model, inputs = stock_model("llama", device)
    prompt = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"].flip(1)}
    return model.eval().generate(**prompt, max_new_tokens=3, return_dict_in_generate=True, **options)


@on_both_devices
def test_llama_generates_the_cpus_tokens(bare):
    with running_kernels_of({"argmax", "cumsum", "cat"}):
        assert generate(bare).sequences.tolist() == generate("cpu").sequences.tolist()


@on_both_devices
def test_llama_samples_from_the_cpus_nucleus(bare):
    options = {"do_sample": True, "top_k": 20, "top_p": 0.8, "temperature": 2.0, "output_scores": True}
    with running_kernels_of({"topk", "sort", "multinomial"}):
        sampled = generate(bare, **options)
        tokens, scores = sampled.sequences[:, -3:].cpu(), torch.stack(sampled.scores, 1).cpu()
    assert_close(scores[:, 0], generate("cpu", **options).scores[0], rtol=1e-4, atol=1e-5)
    assert scores.gather(2, tokens[..., None]).isfinite().all()
    assert not torch.equal(tokens, scores.argmax(2))


@pytest.mark.parametrize(
    ("model", "optimizer", "ops"),
    [
        ("qwen3_moe", ADAMW, {"topk", "sort", "grouped_mm"}),
        ("t5", partial(torch.optim.Adafactor, lr=0.05), {"log", "rsqrt"}),
        ("lstm", partial(torch.optim.SGD, lr=1.0, momentum=0.9), {"sigmoid", "tanh"}),
        ("unet", partial(torch.optim.RMSprop, lr=0.01), {"max_pool2d", "conv2d"}),
    ],
    ids=["qwen3_moe-adamw", "t5-adafactor", "lstm-sgd", "unet-rmsprop"],
)
def test_other_model_follows_the_cpu(bare, model, optimizer, ops):
    expected = train(model, "cpu", optimizer, steps=2)
    with running_kernels_of(ops):
        assert_close(train(model, bare, optimizer, steps=2), expected, rtol=1e-4, atol=0)


@on_both_devices
def test_patched_mixture_of_experts_trains_and_generates_as_stock_does_on_the_cpu(bare):
    def run(device, prepare):
        model, inputs = stock_model("qwen3_moe", device)
        prepare(model)
        optimizer, losses = ADAMW(model.parameters()), []
        for _ in range(2):
            losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimizer.step()
        tokens = model.eval().generate(inputs["input_ids"][:1], max_new_tokens=2)
        return torch.stack(losses).detach().cpu(), tokens.cpu()

    expected = run("cpu", id)
    with running_kernels_of({"moe_experts"}):
        assert_close(run(bare, kernport.patch), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layer_has_the_cpus_results_and_gradients(bare, kind, bias):
    def run(device):
        torch.manual_seed(0)
        layer, x = kind(4, 6, bias=bias).to(device), torch.randn(2, 3, 4).to(device).requires_grad_()
        output, _ = layer(x)
        return [
            each.cpu() for each in (output, *torch.autograd.grad(output, [x, *layer.parameters()], output))
        ]

    with running_kernels_of({"sigmoid", "addcmul"}):
        assert_close(run(bare), run("cpu"))


def test_trainer_follows_the_cpu(bare, tmp_path, monkeypatch):
    state = pytest.importorskip("accelerate.state").AcceleratorState

    def losses_on(device):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        model, inputs = stock_model("llama", "cpu")
        rows = torch.utils.data.StackDataset(**inputs)
        options = {"max_steps": 2, "learning_rate": 3e-3, "logging_steps": 1, "report_to": []}
        try:
            trainer = transformers.Trainer(
                model, transformers.TrainingArguments(tmp_path, **options), None, rows
            )
            trainer.train()
        finally:
            state._reset_state(reset_partial_state=True)
        assert model.device.type == torch.device(device).type
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with running_kernels_of({"mm", "scaled_dot_product_attention"}):
        assert losses_on(bare) == pytest.approx(losses_on("cpu"), rel=1e-4)
