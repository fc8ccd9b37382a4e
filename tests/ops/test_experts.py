"""grouped_mm and moe_experts, beyond their samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.specs.experts.samples import GPT_OSS, layer
from kernport.testing import compare_with_pytorch
from kernport.testing.calls import example_call
from kernport.testing.compilation import plan_builds
from kernport.testing.conformance import tensor_maker
from kernport.testing.targets import Target
from layouts import HAS_GPU

BF16, F32 = torch.bfloat16, torch.float32
without_gpu = pytest.mark.skipif(HAS_GPU, reason="a device-side assert would end the process")
each_kernel = pytest.mark.parametrize("dtype", [F32, BF16], ids=["tiled", "persistent"])


def called(device, dtype, *sizes, **options):
    """The tensors, of which those that can require a gradient, and the keywords."""
    *tensors, keywords = layer(*sizes, **options)(tensor_maker(dtype, device))
    return [each.requires_grad_(each.is_floating_point()) for each in tensors], keywords


def gradients(y, tensors):
    return torch.autograd.grad(y.float().square().sum(), [each for each in tensors if each.requires_grad])


def test_the_reference_is_each_tokens_weighted_sum_of_mlps():
    (x, gate_up, down, index, weight), keywords = called(
        "cpu", F32, 5, 8, 4, 3, 2, biases=True, gain=9, **GPT_OSS
    )

    def mlp(token, expert):
        h = F.linear(token, gate_up[expert], keywords["gate_up_bias"][expert])
        gate, up = h[::2].clamp(max=7), h[1::2].clamp(-7, 7)
        return F.linear(
            gate * (1.702 * gate).sigmoid() * (up + 1), down[expert], keywords["down_bias"][expert]
        )

    expected = [sum(weight[t, k] * mlp(x[t], index[t, k]) for k in range(2)) for t in range(5)]
    assert_close(ops.moe_experts(x, gate_up, down, index, weight, **keywords), torch.stack(expected))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (126, 5), (300, 3)])
def test_the_sort_spans_chunks_and_any_count_of_experts(plans, device, experts, top_k):
    call = layer(130, 8, 8, experts, top_k, route=lambda pairs, n: (pairs % 4 * 101 + pairs % 3) % (n + 1))
    frozen = "gate_up_weight", "down_weight"
    assert compare_with_pytorch("moe_experts", call(tensor_maker(F32, device)), frozen=frozen) == []
    assert all(plan.kernel for plan in plans)


def test_large_outputs_are_as_accurate_as_pytorchs_in_bfloat16(plans, device):
    """The call of training_calls.py at full scale, where its absolute tolerances are no yardstick."""
    call = layer(6, 24, 16, 3, 2, biases=True)(tensor_maker(BF16, device))
    assert compare_with_pytorch("moe_experts", call) == []
    assert all(plan.kernel for plan in plans)


def test_a_long_groups_float32_sum_loses_no_small_terms(plans, device):
    """Each step's sum is half an ulp of the first row."""
    rows = torch.full((4096, 1), 2.0**-28, device=device)
    rows[0] = 1
    y = ops.grouped_mm(rows.mT, torch.ones_like(rows), torch.tensor([4096], dtype=torch.int32, device=device))
    assert y.item() - 1 >= 2.0**-17
    assert plans[0].kernel


@each_kernel
def test_nothing_of_an_unused_expert_or_a_skipped_pair_is_read(plans, device, dtype):
    tensors, _ = called(device, dtype, 20, 16, 16, 3, 2, route=lambda pairs, _: (pairs % 3 * 2).clamp(max=3))
    x, gate_up, down, index, weight = tensors
    clean = ops.moe_experts(*tensors)
    expected = gradients(clean, tensors)
    gate_up.data[1], down.data[1], weight.data[index == 3] = torch.nan, torch.nan, torch.nan
    y = ops.moe_experts(x, gate_up, down, index, weight)
    _, dgate_up, ddown, dweight = found = gradients(y, tensors)
    assert all(map(torch.equal, (y, *found), (clean, *expected)))
    assert not any(each.any() for each in (dgate_up[1], ddown[1], dweight[index == 3]))


@each_kernel
def test_a_tokens_nan_reaches_no_other_token_or_expert(plans, device, dtype):
    tensors, _ = called(device, dtype, 12, 16, 16, 3, 1, route=lambda pairs, _: pairs % 3)
    tensors[0].data[0, 3] = torch.nan
    y = ops.moe_experts(*tensors)
    dx, dgate_up, ddown, dweight = gradients(y, tensors)
    for each in y, dx, dgate_up, ddown, dweight:
        assert each[0].isnan().any()
        assert each[1:].isfinite().all()


@each_kernel
def test_every_pair_may_be_skipped(plans, device, dtype):
    tensors, keywords = called(
        device, dtype, 9, 16, 16, 2, 2, route=lambda pairs, n: pairs * 0 + n, biases=True
    )
    y = ops.moe_experts(*tensors, **keywords)
    assert not any(each.any() for each in (y, *gradients(y + 1, tensors)))


@without_gpu
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("stray", [-1, 5, 2**32 + 1])
def test_a_stray_index_raises(device, tokens, stray):
    tensors, _ = called(device, F32, tokens, 8, 8, 4, 2)
    tensors[3][-1, 0] = stray
    for function in ops.moe_experts, kernport.get_op("moe_experts").spec.reference:
        with torch.no_grad(), pytest.raises(IndexError, match=f"Expert {stray} is out of bounds"):
            function(*tensors)
    with torch.no_grad():
        kernel = kernport.explain("moe_experts", *tensors).kernel
    assert kernel == ("moe_experts_gemv" if tokens == 1 else "moe_experts_tiled")


def test_it_saves_only_its_inputs_and_the_first_projection(plans, device):
    tensors, saved = called(device, F32, 10, 16, 8, 3, 2)[0], []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ops.moe_experts(*tensors)
    assert [each.shape for each in saved if all(each is not given for given in tensors)] == [(20, 16)]


def test_frozen_experts_cost_two_of_the_four_gemms(plans, device):
    def launches(is_frozen):
        tensors, _ = called(device, F32, 10, 16, 8, 3, 2)
        for weight in tensors[1:3]:
            weight.requires_grad_(not is_frozen)
        gradients(ops.moe_experts(*tensors), tensors)
        return len(plans[-1].grids)

    assert launches(False) - launches(True) == 2


def test_no_count_of_tokens_in_training_needs_another_binary():
    spec, target = kernport.get_op("moe_experts").spec, Target(backend="cuda", simulated="h100")
    variant = {"width": 768, "experts": 128, "top_k": 8}
    calls = [
        example_call(spec, kernport.Benchmark(shape=(n, 2048), variant=variant)) for n in (8192, 1, 17, 40000)
    ]
    assert len(plan_builds(target, calls)) == len(plan_builds(target, calls[:1])) > 0


def _operands(form, device):
    make, offs = tensor_maker(F32, device), torch.tensor([8, 8, 24], dtype=torch.int32, device=device)
    return {
        "rows": (make(24, 16), make(3, 8, 16).mT, offs),
        "columns": (make(3, 8, 16), make(24, 16).mT, offs),
        "depth": (make(24, 8).mT, make(24, 16), offs),
        "batched": (make(3, 8, 16), make(3, 16, 8), None),
    }[form]


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm for float32")
@pytest.mark.parametrize("form", ["rows", "columns", "depth", "batched"])
def test_grouped_mm_has_pytorchs_forms_and_gradients(plans, device, form):
    *matrices, offs = _operands(form, device)
    for each in matrices:
        each.requires_grad_()
    with torch.autocast(device.type, BF16):  # which PyTorch's ignores
        ours, theirs = (function(*matrices, offs) for function in (ops.grouped_mm, torch._grouped_mm))
    assert_close(
        (ours, *gradients(ours, matrices)), (theirs, *gradients(theirs, matrices)), rtol=1e-4, atol=1e-4
    )
    assert len([plan for plan in plans if plan.kernel]) == 3


@without_gpu
@pytest.mark.parametrize("form", ["rows", "columns", "depth"])
@pytest.mark.parametrize("ends", [[9, 8, 24], [-1, 8, 24], [8, 8, 25]], ids=str)
def test_bad_offsets_raise(device, form, ends):
    a, b, offs = _operands(form, device)
    with pytest.raises(IndexError, match="offs to rise from 0 to at most 24"):
        ops.grouped_mm(a, b, offs.new_tensor(ends))


def test_without_a_backend_it_still_compiles_whole():
    tensors, _ = called("cpu", F32, 10, 16, 8, 3, 2)
    compiled = torch.compile(ops.moe_experts, backend="aot_eager", fullgraph=True)
    ours, theirs = compiled(*tensors), ops.moe_experts(*tensors)
    assert_close((ours, *gradients(ours, tensors)), (theirs, *gradients(theirs, tensors)))


@pytest.mark.parametrize(("device_name", "transposed"), [("h100", False), ("h100", True), ("mi300x", False)])
def test_float32_weights_under_autocast_get_their_gradients_unrounded(plans, device, device_name, transposed):
    tensors, _ = called(device, F32, 40, 32, 16, 3, 2, transposed=transposed)
    lowered = [each.detach().to(BF16).requires_grad_() for each in tensors[:3]] + tensors[3:]
    with kernport.simulate(device_name):
        with torch.autocast(device.type, BF16):
            y = ops.moe_experts(*tensors)
        ours, rounded = gradients(y, tensors), gradients(ops.moe_experts(*lowered), lowered)
    for wide, narrow, weight in zip(ours[1:3], rounded[1:3], tensors[1:3], strict=True):
        assert wide.stride() == weight.stride()
        assert not torch.equal(wide, narrow.float())
        assert_close(wide.to(BF16), narrow, rtol=2**-7, atol=0)
    assert [bool(plan.kernel) for plan in plans] == [True] * 4


@pytest.mark.parametrize("how", ["twice", "compiled"])
def test_float32_weights_under_autocast_differentiate_twice_and_compile(device, how):
    def results(function):
        tensors, _ = called(device, F32, 10, 16, 8, 3, 2)
        with torch.autocast(device.type, BF16):
            y = function(*tensors)
        if how == "twice":
            (y,) = torch.autograd.grad(y.float().square().sum(), tensors[0], create_graph=True)
        return gradients(y, tensors)

    compiled = torch.compile(ops.moe_experts, backend="aot_eager", fullgraph=True)
    ours, theirs = (
        results(compiled if how == "compiled" else ops.moe_experts),
        results(ops.moe_experts.__wrapped__),
    )
    assert max((a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)) < 0.03
