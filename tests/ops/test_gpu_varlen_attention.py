"""varlen_attention on a GPU: realistic packings against float64, 64-bit offsets, and no wait for the host."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

import kernport
from kernport.ops import varlen_attention

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]

BF16 = torch.bfloat16
LENGTHS = [700, 1, 0, 129, 1024, 2, 63, 64, 333]
reference = kernport.get_op("varlen_attention").spec.reference


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")


def projected(tokens, heads, kv_heads, width, dtype=BF16):
    fused = torch.randn(tokens, heads + 2 * kv_heads, width, device="cuda", dtype=dtype)
    return fused.split([heads, kv_heads, kv_heads], 1)


def results(function, tensors, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def errors(actual, exact):
    return [((a.double() - b).norm() / b.norm()).item() for a, b in zip(actual, exact, strict=True)]


def stock(q, k, v, sinks=None, *, cu_seqlens, is_causal=False, window=2**30, softcap=None, key_mask=True):
    """As transformers computes it: SDPA with a mask, or eager attention for what that lacks."""
    index = torch.arange(len(q), device="cuda")
    documents, behind = torch.bucketize(index, cu_seqlens, right=True), index[:, None] - index
    mask = (documents[:, None] == documents) & (behind.abs() < window) & key_mask
    mask &= (behind >= 0) | (not is_causal)
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
    if sinks is None and softcap is None:
        return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).where(mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(1, -1, len(index), 1)], -1)
    return (scores.softmax(-1)[..., : len(index)] @ v)[0].transpose(0, 1)


@pytest.mark.parametrize(
    ("heads", "dtype", "keywords", "extra"),
    [
        ((16, 8, 128), BF16, {"is_causal": True}, None),
        ((16, 8, 128), BF16, {"is_causal": True}, "empty sequences"),
        ((7, 1, 80), torch.float16, {"window": 200}, "holes"),
        ((8, 4, 256), BF16, {"is_causal": True, "softcap": 2.0}, None),
        ((16, 2, 64), BF16, {"is_causal": True, "window": 128}, "sinks"),
        ((4, 4, 64), torch.float32, {"is_causal": True}, None),
    ],
)
def test_results_and_gradients_are_as_near_to_float64_as_stocks(heads, dtype, keywords, extra):
    torch.manual_seed(0)
    tokens = sum(LENGTHS)
    tensors, upstream = projected(tokens, *heads, dtype), projected(tokens, *heads, dtype)[0]
    keywords = keywords | {"cu_seqlens": bounds(LENGTHS + [0] * tokens * (extra == "empty sequences"))}
    if extra == "holes":
        keywords["key_mask"] = (torch.rand(tokens, device="cuda") < 0.8).index_fill(
            0, bounds(LENGTHS)[:-1].long(), True
        )
    tensors += (torch.randn(heads[0], device="cuda", dtype=dtype),) * (extra == "sinks")

    def call(function):
        return lambda q, k, v, sinks=None: function(q, k, v, sinks=sinks, **keywords)

    exact = results(call(reference), [x.double() for x in tensors], upstream)
    theirs = errors(results(call(stock), tensors, upstream), exact)
    first, second = (results(call(varlen_attention), tensors, upstream) for _ in range(2))
    assert all(ours <= 1.25 * bound < 0.1 for ours, bound in zip(errors(first, exact), theirs, strict=True))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("spare", [0, 20000])
def test_a_sequences_results_do_not_depend_on_the_others(spare):
    """Among thousands of short ones, which are NaN."""
    tensors, upstream = projected(300, 16, 8, 128), projected(300, 16, 8, 128)[0]
    attend = partial(varlen_attention, is_causal=True)
    alone = results(partial(attend, cu_seqlens=bounds([300])), tensors, upstream)
    *tensors, upstream = (F.pad(x, (0, 0, 0, 0, 7001, 50), value=torch.nan) for x in (*tensors, upstream))
    cu_seqlens = bounds([2] * 3500 + [1, 300, 50] + [0] * spare)
    together = results(partial(attend, cu_seqlens=cu_seqlens), tensors, upstream)
    assert all(torch.equal(a[7001:7301], b) for a, b in zip(together, alone, strict=True))


def test_a_captured_step_follows_new_lengths():
    """Capture fails at any wait for the device."""
    tensors, upstream, cu_seqlens = (
        projected(900, 16, 8, 128),
        projected(900, 16, 8, 128)[0],
        bounds([300] * 3),
    )
    step = partial(
        results, partial(varlen_attention, cu_seqlens=cu_seqlens, is_causal=True), tensors, upstream
    )
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    cu_seqlens.copy_(bounds([1, 0, 899]))
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_offsets_pass_32_bits():
    tokens, attend = 2**20 + 512, partial(varlen_attention, is_causal=True)
    query, (key, value) = (
        torch.randn(tokens, 16, 128, device="cuda", dtype=BF16),
        projected(tokens, 2, 2, 128)[1:],
    )
    whole = results(partial(attend, cu_seqlens=bounds([256] * (tokens // 256))), (query, key, value), query)
    tensors = [x[-256:] for x in (query, key, value)]
    last = results(partial(attend, cu_seqlens=bounds([256])), tensors, tensors[0])
    assert all(torch.equal(a[-256:], b) for a, b in zip(whole, last, strict=True))
