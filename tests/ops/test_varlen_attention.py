"""varlen_attention: its meaning, isolated sequences, bad lengths, and one binary for every packing."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import kernport
from kernport.ops import varlen_attention
from kernport.specs.attention.varlen_samples import packed
from kernport.testing.calls import Call
from kernport.testing.comparison import compare_with_pytorch
from kernport.testing.compilation import plan_builds
from kernport.testing.conformance import tensor_maker
from kernport.testing.dry_run import meta
from kernport.testing.targets import Target
from layouts import HAS_GPU

pytestmark = pytest.mark.quick
reference = kernport.get_op("varlen_attention").spec.reference


def results(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, tensors[0])


def test_the_reference_is_sdpa_under_the_mask_that_it_describes():
    *tensors, cu_seqlens = packed(tensor_maker(torch.float64, "cpu"), 3, 0, 1, 6, heads=4, kv_heads=2)
    rows = "1000000000 1100000000 0110000000 0001000000 0000100000 0000100000 0000001000 0000001100"
    mask = torch.tensor([[*map(int, row)] for row in f"{rows} 0000000110 0000000011".split()]).bool()
    ours = partial(reference, cu_seqlens=cu_seqlens, is_causal=True, window=2, key_mask=torch.arange(10) != 5)

    def theirs(*tensors):
        return F.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in tensors), mask, enable_gqa=True
        ).transpose(0, 1)

    torch.testing.assert_close(results(ours, *tensors), results(theirs, *tensors))


def test_a_last_query_is_aligned_with_the_last_key_and_scores_are_capped_beside_their_sink(device):
    query, key = torch.full((2, 1, 1), 9.0, device=device), torch.full((3, 1, 1), 9.0, device=device)
    value, sinks = torch.tensor([1.0, 2.0, 6.0], device=device).view(3, 1, 1), torch.ones(1, device=device)
    bounds = [torch.tensor([0, n], device=device) for n in (2, 3)]
    output = varlen_attention(query, key, value, *bounds, is_causal=True, softcap=1.0, sinks=sinks)
    assert output.flatten().tolist() == pytest.approx([3 / 3, 9 / 4])


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_sequences_results_do_not_depend_on_its_neighbours(device, is_causal):
    *tensors, cu_seqlens = packed(tensor_maker(torch.bfloat16, device), 21)
    attend = partial(varlen_attention, is_causal=is_causal)
    alone = results(partial(attend, cu_seqlens=cu_seqlens), *tensors)
    surrounded = [F.pad(x, (0, 0, 0, 0, 3, 6), value=torch.nan) for x in tensors]
    together = results(partial(attend, cu_seqlens=cu_seqlens.new_tensor([0, 3, 24, 30])), *surrounded)
    assert all(torch.equal(a[3:24], b) for a, b in zip(together, alone, strict=True))


def test_sequences_are_listed_in_chunks_and_most_may_be_empty(device, monkeypatch):
    monkeypatch.setattr("kernport.kernels.attention.varlen._CHUNK", 4)
    lengths = [3, *[0] * 6, 1, 5, *[0] * 40]
    arguments = packed(tensor_maker(torch.float16, device), *lengths)
    with kernport.simulate(None if HAS_GPU else "h100", cores=2):
        assert compare_with_pytorch("varlen_attention", (*arguments, {"is_causal": True})) == []


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert ends the process's context")
@pytest.mark.parametrize("bounds", [[1, 4, 8], [0, 5, 4, 8], [0, 4, 9], [0, -1, 8], [0, 2**32 + 4, 8]])
@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
def test_lengths_that_fall_or_pass_the_tokens_raise(device, name, bounds):
    *tensors, _ = packed(tensor_maker(torch.float32, device), 8)
    valid = torch.tensor([0] * (len(bounds) - 1) + [8])
    with pytest.raises(IndexError, match=f"expects {name} to rise from 0 to at most 8"):
        varlen_attention(*tensors, **{"cu_seqlens": valid, name: torch.tensor(bounds)})


@pytest.mark.slow
@pytest.mark.parametrize("kv_heads", [8, 1])
def test_no_length_or_count_of_sequences_needs_another_binary(kv_heads):
    def call(tokens, sequences, window):
        query, key = (meta((tokens, heads, 128), torch.bfloat16).requires_grad_() for heads in (16, kv_heads))
        keywords = {"is_causal": True, "window": window, "key_mask": meta((tokens,), torch.bool)}
        return Call(
            name="a call",
            op="varlen_attention",
            args=(query, key, key, meta((sequences + 1,), torch.int32), keywords),
        )

    target = Target(backend="cuda", simulated="h100")
    calls = [call(*sizes) for sizes in [(8192, 14, 128), (1, 1, 2), (17, 16, 17), (40001, 40001, 4096)]]
    assert len(plan_builds(target, calls)) == len(plan_builds(target, calls[:1])) >= 4
