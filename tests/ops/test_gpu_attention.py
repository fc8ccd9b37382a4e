"""Attention on a GPU: realistic and ragged sizes against float64, 64-bit offsets, and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F

import kernport
from kernport.ops import scaled_dot_product_attention as attention

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]

BF16 = torch.bfloat16


def projected(batch, heads, length, width, dtype=BF16):
    return torch.randn(batch, length, heads, width, device="cuda", dtype=dtype).transpose(1, 2)


def results(function, tensors, upstream, **keywords):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves, **keywords)
    return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def errors(actual, exact):
    return [((a.double() - b).norm() / b.norm()).item() for a, b in zip(actual, exact, strict=True)]


def window():
    mask = torch.ones(2, 1, 1000, 1203, dtype=torch.bool, device="cuda").tril(203).triu(-300)
    mask[1, ..., :77] = False
    return mask


@pytest.mark.parametrize(
    ("query", "key", "dtype", "keywords"),
    [
        ((2, 16, 2049, 128), (2, 4, 2049, 128), BF16, lambda: {"is_causal": True, "enable_gqa": True}),
        ((2, 8, 1000, 80), (2, 8, 1203, 80), torch.float16, lambda: {"attn_mask": window()}),
    ],
    ids=["causal groups", "padded window"],
)
def test_results_and_gradients_are_as_near_to_float64_as_pytorchs(query, key, dtype, keywords):
    tensors = [projected(*shape, dtype) for shape in (query, key, key)]
    upstream, keywords = projected(*query, dtype), keywords()
    exact = results(F.scaled_dot_product_attention, [x.double() for x in tensors], upstream, **keywords)
    theirs = errors(results(F.scaled_dot_product_attention, tensors, upstream, **keywords), exact)
    first, second = (results(attention, tensors, upstream, **keywords) for _ in range(2))
    assert all(ours <= 1.5 * bound for ours, bound in zip(errors(first, exact), theirs, strict=True))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_huge_scores_pick_the_largest(dtype):
    query, key, value = (projected(1, 2, 200, 32, dtype) for _ in range(3))
    query, key = query * 2**18, key * 2**18
    largest = (query.double() @ key.double().mT).argmax(-1, keepdim=True)
    assert torch.equal(attention(query, key, value), value.take_along_dim(largest, 2))


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_heads_past_2_to_the_31_elements_are_right():
    x = torch.randn(2**18 + 1, 2, 64, 64, device="cuda", dtype=BF16, requires_grad=True)
    fixed = x.detach()
    output = attention(x, fixed, fixed, is_causal=True, scale=0.02)
    (gradient,) = torch.autograd.grad(output, x, fixed)
    last = fixed[-1:].double()
    exact = results(F.scaled_dot_product_attention, [last] * 3, last, is_causal=True, scale=0.02)
    assert max(errors([output[-1:], gradient[-1:]], exact[:2])) < 0.01


def test_a_captured_decoding_step_reads_its_mask_anew():
    query, key, value = projected(2, 32, 1, 128), *(projected(2, 8, 5001, 128) for _ in range(2))
    mask = torch.ones(2, 1, 1, 5001, dtype=torch.bool, device="cuda")
    assert kernport.explain(
        attention.__name__, query, key, value, mask, enable_gqa=True
    ).forward.kernel.endswith("split")
    attention(query, key, value, mask, enable_gqa=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = attention(query, key, value, mask, enable_gqa=True)
    mask[0, ..., 700:] = False
    graph.replay()
    exact = F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, enable_gqa=True
    )
    assert errors([output], [exact])[0] < 0.004


@pytest.mark.parametrize(("k_width", "v_width"), [(24, 5), (37, 21), (128, 7)])
def test_odd_values_narrower_than_the_keys_match_pytorch(k_width, v_width):
    """Their loads are not pipelined, so the K and V tiles reuse one buffer in shared memory."""
    tensors = [torch.randn(4, 200, width, device="cuda", dtype=BF16) for width in (k_width, k_width, v_width)]
    exact = F.scaled_dot_product_attention(*(x.double() for x in tensors), is_causal=True)
    assert errors([attention(*tensors, is_causal=True)], [exact])[0] < 2**-8
