"""Mixtures of experts on a GPU: real sizes, graphs, compiles and asserts."""

import pytest
import torch
import triton

import kernport
from fakes import run_python
from kernport import ops
from kernport.specs.experts.samples import GPT_OSS, layer
from kernport.testing import compare_with_pytorch
from kernport.testing.conformance import tensor_maker

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FROZEN = "input", "gate_up_weight", "down_weight", "expert_weight"


def at_random(pairs, experts):
    return torch.randint_like(pairs, experts + 1)


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def with_gradients(function, tensors):
    leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
    y = function(*tensors)
    return y, *torch.autograd.grad(y, leaves, tensors[0].detach())


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((3001, 1032, 392, 24, 4), BF16, {}),
        ((3001, 1024, 384, 3, 2), F16, {"activation": "gelu_tanh"}),
        ((2000, 720, 360, 16, 4), BF16, {"biases": True, "transposed": True, **GPT_OSS}),
        ((2000, 512, 256, 5, 2), BF16, {"transposed": True}),
        ((1500, 301, 123, 7, 3), BF16, {}),
        ((1500, 256, 128, 7, 3), F32, {"biases": True}),
        ((9000, 64, 32, 1000, 10), BF16, {}),
    ],
    ids=str,
)
def test_many_tiles_are_as_accurate_as_pytorchs_and_repeat_bit_for_bit(plans, device, sizes, dtype, options):
    call = layer(*sizes, route=at_random, **options)(tensor_maker(dtype, device))
    assert compare_with_pytorch("moe_experts", call) == []
    assert all(plan.kernel for plan in plans)


@pytest.mark.parametrize("tokens", [1, 2, 9, 64, 200])
def test_decoding_is_as_accurate_as_pytorchs(plans, device, tokens):
    call = layer(tokens, 1024, 384, 64, 6, route=at_random)(tensor_maker(BF16, device))
    assert compare_with_pytorch("moe_experts", call, frozen=FROZEN) == []
    assert all(plan.kernel for plan in plans)


@pytest.mark.parametrize("form", ["rows", "columns", "depth"])
def test_large_grouped_mm_is_as_accurate_as_pytorchs(plans, device, form):
    make, offs = (
        tensor_maker(BF16, device),
        torch.tensor([701, 701, 703, 2990], dtype=torch.int32, device=device),
    )
    rows, stack = make(3000, 520), make(4, 776, 520)
    operands = {"rows": (rows, stack.mT), "columns": (stack, rows.mT), "depth": (rows.mT, make(3000, 776))}
    assert compare_with_pytorch("grouped_mm", (*operands[form], offs)) == []
    assert all(plan.kernel for plan in plans)


@pytest.mark.parametrize("tokens", [1, 700])
def test_a_graph_replays_a_new_routing(device, tokens):
    *tensors, _ = layer(tokens, 256, 128, 8, 2, route=at_random)(tensor_maker(BF16, device))
    step = (
        (lambda: with_gradients(ops.moe_experts, tensors))
        if tokens > 1
        else lambda: [ops.moe_experts(*tensors)]
    )
    with torch.autograd.set_multithreading_enabled(False), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for index in tensors[3] * 0 + 5, at_random(tensors[3], 8):
        tensors[3].copy_(index)
        graph.replay()
        tensors[:] = [each.detach() for each in tensors]
        assert all(map(torch.equal, captured, step()))


def test_inductor_compiles_it_whole(plans, device):
    *tensors, _ = layer(700, 256, 128, 8, 2, route=at_random)(tensor_maker(BF16, device))
    compiled = torch.compile(ops.moe_experts, fullgraph=True)
    assert all(map(torch.equal, with_gradients(compiled, tensors), with_gradients(ops.moe_experts, tensors)))
    assert len([plan for plan in plans if plan.kernel]) == 4


def test_a_new_token_count_or_routing_costs_no_compile_and_no_wait(device, monkeypatch):
    make, compiled = tensor_maker(BF16, device), []
    first, *others = [
        layer(tokens, 256, 128, 8, 2, route=at_random)(make)[:-1] for tokens in (512, 1, 17, 40000)
    ]
    with_gradients(ops.moe_experts, first)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tensors in others:
            with_gradients(ops.moe_experts, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.parametrize("tokens", [1, 700])
def test_a_stray_index_asserts_on_the_device(tokens):
    output = run_python(f"""
        import os, torch, kernport
        make = lambda *shape: torch.ones(shape, device="cuda")
        routing = make({tokens}, 2).long() * 2**40, make({tokens}, 2)
        try:
            kernport.ops.moe_experts(make({tokens}, 8), make(4, 16, 8), make(4, 8, 8), *routing).cpu()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """)
    assert "device-side assert" in output


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
@pytest.mark.parametrize("hidden", [4096, 4100], ids=["persistent", "tiled"])
@pytest.mark.parametrize(
    ("tokens", "width", "experts"), [(2**19 + 3, 64, 3), (64, 4096, 130)], ids=["rows", "weights"]
)
def test_the_end_of_more_than_two_billion_elements_is_right(device, hidden, tokens, width, experts):
    """The last five tokens have the last expert to themselves."""

    def make(*shape):
        return torch.empty(shape, dtype=BF16, device=device).normal_(std=shape[-1] ** -0.5)

    index = (torch.arange(tokens, device=device)[:, None] >= tokens - 5) * (experts - 1)
    x, weights = make(tokens, hidden) * 64, (make(experts, 2 * width, hidden), make(experts, hidden, width))
    tensors = [x, *weights, index, make(tokens, 1)]
    found = with_gradients(ops.moe_experts, tensors)
    ends = [each.detach()[-(1 if each.dim() == 3 else 5) :] for each in tensors]
    ends[3] = ends[3] * 0
    expected = with_gradients(kernport.get_op("moe_experts").spec.reference, ends)
    assert (
        max(
            relative_error(ours[-len(theirs) :], theirs) for ours, theirs in zip(found, expected, strict=True)
        )
        < 0.02
    )
    with torch.no_grad():
        assert (
            relative_error(ops.moe_experts(x[-1:], *weights, index[-1:], ends[4][-1:]), expected[0][-1:])
            < 0.02
        )
