"""A patched model under torch.compile and in a CUDA graph."""

import pytest
import torch

from tiny_models import (
    FAMILIES,
    assert_alike,
    batch,
    gradients,
    loss_and_gradients,
    ops_run,
    with_patched_copy,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "backend"), [*((family, "aot_eager") for family in FAMILIES), ("llama", "inductor")]
)
def test_model_compiles_as_one_graph_that_runs_the_kernels(plans, device, family, backend):
    patched, original = with_patched_copy(family, device, use_cache=False)
    loss_and_gradients(patched, batch(device))
    eager = ops_run(plans), ops_run(plans, backward=True)
    for counts in eager:  # a model that is compiled whole keeps transformers' masks
        del counts["varlen_attention"]
    del eager[0]["index_put"]  # and a tied embedding's own gradient
    plans.clear()
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    assert_alike(
        loss_and_gradients(patched, batch(device), compiled), loss_and_gradients(original, batch(device))
    )
    assert (ops_run(plans), ops_run(plans, backward=True)) == eager


def test_compiled_model_keeps_the_place_of_the_absent_logits(device):
    patched, original = with_patched_copy("llama", device, use_cache=True)
    output = torch.compile(patched, fullgraph=True, backend="aot_eager")(**batch(device))
    assert (list(output), output[1], len(output)) == (list(original(**batch(device))), None, 3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2"])
def test_dynamic_shapes_compile_once(device, family):
    patched, original = with_patched_copy(family, device, use_cache=False)
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(**batch(device, 3, 7))
    inputs = batch(device, 5, 11)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(loss_and_gradients(patched, inputs, compiled), loss_and_gradients(original, inputs))


def test_compiled_inference_leaves_an_ungated_activation_to_the_compiler(plans, device):
    ours, theirs = (model.transformer.h[0].mlp for model in with_patched_copy("gpt2", device))
    x = torch.randn(5, 32, device=device)
    with torch.no_grad():
        assert_alike({"y": torch.compile(ours, fullgraph=True, backend="aot_eager")(x)}, {"y": theirs(x)})
    assert plans == []


def test_compiled_layers_tell_a_patched_model_from_an_unpatched_one(plans, device):
    patched, original = with_patched_copy("llama", device, use_cache=False)
    for model in patched, original:
        model.model.layers[0].self_attn.compile(fullgraph=True, backend="aot_eager")
    counts = []
    for model in original, patched, original:
        model(**batch(device))
        counts.append(ops_run(plans)["rope"])
    assert counts == [0, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_forward_and_backward_replay_from_a_cuda_graph_with_new_labels(device, family, tokens):
    patched, original = with_patched_copy(family, device, use_cache=False)
    inputs, stream = batch(device, tokens=tokens), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        patched(**inputs).loss.backward()
    patched.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        loss = patched(**inputs).loss
        loss.backward()
    for name, values in batch(device, tokens=tokens, seed=1).items():
        inputs[name].copy_(values)
    inputs["labels"][1, 2:] = -100
    graph.replay()
    assert_alike({"loss": loss.detach()} | gradients(patched), loss_and_gradients(original, inputs))
