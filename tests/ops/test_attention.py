"""What scaled_dot_product_attention promises beyond its samples."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import cancellation
import kernport
from kernport.backends.scope import current_token
from kernport.explanation import explain_on
from kernport.launch.binding import list_bindings, load_nothing, prepare
from kernport.ops import scaled_dot_product_attention as attention
from kernport.testing import compare_with_pytorch, observe

OP = "scaled_dot_product_attention"


def inputs(device, query, key, dtype=torch.float32):
    return [(torch.randn(shape, device=device) / 2).to(dtype) for shape in (query, key, key)]


def planned(chip, length, **keywords):
    x = torch.empty(2, 8, length, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with kernport.simulate(chip), kernport.strict():
        found = explain_on(torch.device("cpu"), OP, x, x, x, keywords, load=load_nothing)
    return found.forward, found.backward


def test_four_query_heads_share_two_key_heads(device):
    value = torch.tensor([1.0, 5.0], device=device).view(1, 2, 1, 1).expand(1, 2, 3, 8)
    query, key, _ = inputs(device, (1, 4, 2, 8), (1, 2, 3, 8))
    assert_close(attention(query, key, value, enable_gqa=True)[0, :, 0, 0].tolist(), [1.0, 1.0, 5.0, 5.0])


@pytest.mark.parametrize(("queries", "keys"), [(2, 4), (4, 2)])
def test_causal_mask_starts_at_the_top_left(device, queries, keys):
    value = torch.arange(keys, dtype=torch.float32, device=device)[:, None]
    output = attention(value.new_zeros(queries, 1), torch.zeros_like(value), value, is_causal=True)
    assert_close(output.flatten().tolist(), [min(row, keys - 1) / 2 for row in range(queries)])


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_query_that_sees_no_key_gives_zeros_and_no_nan_gradient(device, hidden):
    tensors = [x.requires_grad_() for x in inputs(device, (1, 1, 3, 8), (1, 1, 5, 8))]
    mask = torch.full((3, 5), True if hidden is False else 0.0, device=device)
    mask[1] = hidden
    output = attention(*tensors, mask)
    gradients = torch.autograd.grad(output.sum(), tensors)
    assert output[0, 0, 1].tolist() == gradients[0][0, 0, 1].tolist() == [0] * 8
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_row_of_the_lowest_finite_bias_keeps_its_gradient(device):
    query, key, value = inputs(device, (1, 1, 1, 8), (1, 1, 4, 8))
    mask = torch.full((1, 4), torch.finfo().min, device=device)
    (gradient,) = torch.autograd.grad(attention(query, key, value.requires_grad_(), mask).sum(), value)
    assert_close(gradient, torch.full_like(value, 0.25))


@pytest.mark.parametrize("shape", [(7, 9), (2, 1, 1, 9), (1, 3, 7, 1), (2, 3, 7, 9)], ids=str)
def test_broadcast_bias_and_its_gradient_match_pytorch(device, shape):
    tensors = *inputs(device, (2, 3, 7, 16), (2, 3, 9, 16)), torch.randn(shape, device=device)
    # A bias that is the same for every key has a gradient of 0, and so only rounding errors.
    with sdpa_kernel(SDPBackend.MATH):  # on a GPU, the fused one refuses that bias
        assert compare_with_pytorch(OP, tensors, frozen=["attn_mask"] * (shape[-1] == 1)) == []


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_bounds_of_a_mask_with_a_hole_match_pytorch(plans, device, dtype):
    seen = torch.ones(256, 330, dtype=torch.bool, device=device).tril(140).triu(-70)
    seen[200:, 200] = False
    mask = seen if dtype == torch.bool else torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -math.inf)
    tensors = *inputs(device, (1, 1, 256, 16), (1, 1, 330, 16), torch.float16), mask
    assert compare_with_pytorch(OP, tensors, frozen=["attn_mask"]) == []
    for plan in plans:
        assert list_bindings(plan.launch, plan.config)[0].function.fn.__name__ == "find_mask_bounds"


@pytest.mark.parametrize(("dtype", "keys"), [(torch.bfloat16, 6), (torch.float32, 200)], ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_gradients_stay_accurate_where_one_key_dominates(device, dtype, keys, seed):
    """A score in the hundreds cancels against its row's max, and leaves its rounding in the probability."""
    torch.manual_seed(seed)
    query, key, value = (10 * x for x in inputs(device, (4, 3, 8), (4, keys, 8), dtype))
    bounds = cancellation.attention if dtype == torch.float32 else None
    assert compare_with_pytorch(OP, (query, key, value), bounds=bounds) == []


@pytest.mark.parametrize(("dtype", "keys"), [(torch.bfloat16, 6), (torch.float32, 200)], ids=str)
def test_exact_large_scores_need_no_bound(device, dtype, keys):
    query, key, value = (10 * x for x in inputs(device, (4, 3, 8), (4, keys, 8), dtype))
    assert compare_with_pytorch(OP, (query.round(), key.round(), value, {"scale": 2.0})) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_keys_that_no_causal_query_sees_cost_the_gradients_no_accuracy(device, dtype):
    """What the values have in common cancels in the gradients, unless it is rounded first."""
    query, key, value = inputs(device, (8, 2, 24), (8, 300, 24), dtype)
    assert compare_with_pytorch(OP, (query, key, value + 20, {"is_causal": True})) == []


def test_float32_scores_in_the_hundreds_are_as_accurate_as_pytorchs(device):
    """Among many queries some have two keys that nearly tie, so PyTorch's largest error is not luck."""
    tensors = [10 * x for x in inputs(device, (2, 256, 8), (2, 200, 8))]
    assert compare_with_pytorch(OP, tensors) == []


def test_float32_loses_nothing_to_large_scores_but_their_own_rounding(device):
    query, key, value = (10 * x for x in inputs(device, (4, 32, 8), (4, 200, 8)))
    tensors = query.round(), key.round(), value  # so the scores are exact
    exact = F.scaled_dot_product_attention(*(x.double() for x in tensors), scale=0.5)
    roundings = 8 * 2**-24 * exact.abs().max().item()
    assert_close(attention(*tensors, scale=0.5).double(), exact, rtol=0, atol=roundings)


@pytest.mark.parametrize(
    ("dtype", "keys"), [(torch.bfloat16, 5), (torch.float16, 130), (torch.float32, 130)], ids=str
)
@pytest.mark.parametrize("queries", [3, 133])
@pytest.mark.parametrize("causal", [False, True])
def test_infinite_key_that_gets_no_weight_leaves_the_gradients_of_keys_and_values_finite(
    device, dtype, keys, queries, causal
):
    query, key, value = inputs(device, (1, queries, 8), (1, keys, 8), dtype)
    query[..., 0], key[0, 2, 0] = 1, -math.inf
    leaves = key.requires_grad_(), value.requires_grad_()
    for gradient in torch.autograd.grad(attention(query, *leaves, is_causal=causal).sum(), leaves):
        assert gradient[0, 2].tolist() == [0] * 8
        assert gradient.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_infinite_value_gives_the_other_keys_infinite_gradients(device, dtype):
    query, key, value = inputs(device, (1, 1, 8), (1, 5, 8), dtype)
    value[0, 0, 0] = math.inf
    [gradient] = torch.autograd.grad(attention(query, key.requires_grad_(), value).sum(), key)
    assert_close(gradient[0, 1:], -math.inf * query[0].expand(4, 8))


def test_gradient_of_a_broadcast_query_is_rounded_once(device):
    query, key, value = inputs(device, (2, 3, 16), (24, 2, 5, 16), torch.float16)
    gradients = [
        torch.autograd.grad(
            function(*(x.to(dtype) for x in (query.requires_grad_(), key, value))).sum(), query
        )
        for function, dtype in ((attention, torch.float16), (F.scaled_dot_product_attention, torch.float64))
    ]
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 9), (2, 1, 7, 9)], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradient_of_a_broadcast_half_precision_mask_is_rounded_once(device, shape, is_compiled):
    tensors = inputs(device, (2, 6, 7, 16), (2, 6, 9, 16), torch.bfloat16)
    mask = torch.randn(shape, device=device).bfloat16()
    ours = torch.compile(attention, backend="aot_eager", fullgraph=True) if is_compiled else attention
    gradients = []
    for function, dtype in (ours, torch.bfloat16), (F.scaled_dot_product_attention, torch.float64):
        leaf = mask.detach().to(dtype).requires_grad_()
        gradients += torch.autograd.grad(function(*(x.to(dtype) for x in tensors), leaf).sum(), leaf)
    assert_close(gradients[0].double(), gradients[1], rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 8])
def test_few_queries_keep_their_accuracy_where_one_of_many_keys_dominates(device, queries):
    key = torch.randn(1, 300, 64).to(device, torch.float16)
    mask = (torch.rand(1, queries, 300) > 0.25) | torch.eye(queries, 300, dtype=torch.bool)
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels lose that accuracy too
        assert compare_with_pytorch(OP, (key[:, :queries].clone(), key, key.clone(), mask.to(device))) == []


def test_gradients_of_few_keys_are_split_over_many_queries(device):
    assert (
        compare_with_pytorch(OP, (*inputs(device, (1, 4, 160, 16), (1, 1, 5, 16)), {"enable_gqa": True}))
        == []
    )


@pytest.mark.parametrize("chip", ["h100", "mi300x", "mlu590", "ascend910b"])
def test_memory_is_linear_in_the_length(chip):
    def allocated(length):
        layouts = []
        for plan in planned(chip, length, is_causal=True):
            layouts += filter(None, plan.problem.outputs)
            prepare(plan.launch, plan.config, load_nothing, layouts.append)
        return sum(layout.span * layout.dtype.itemsize for layout in layouts)

    inputs_bytes = 3 * 2 * 8 * 128 * 2
    assert allocated(2**16) == 8 * allocated(2**13) < 1.5 * inputs_bytes * 2**16


@pytest.mark.parametrize("chip", [None, "h100"])
def test_call_that_gets_no_kernel_keeps_pytorchs_backward_and_so_its_memory(chip):
    tensors = [x.requires_grad_() for x in inputs("cpu", (1, 2, 64, 8), (1, 2, 64, 8))]

    def step(function, *tensors):
        return torch.autograd.grad(function(*tensors).sum(), tensors)

    with kernport.simulate(chip), torch.profiler.profile() as profile:
        actual = step(attention, *tensors)
    assert "aten::matmul" not in {event.name for event in profile.events()}
    assert all(map(torch.equal, actual, step(F.scaled_dot_product_attention, *tensors)))


def test_traced_call_that_the_library_gets_holds_no_scores():
    tensors = [x.requires_grad_() for x in inputs("cpu", (1, 2, 64, 8), (1, 2, 64, 8))]
    with kernport.simulate("h100"):
        graph = make_fx(lambda *tensors: attention(*tensors), tracing_mode="fake")(*tensors)
    assert "flash_attention" in graph.code
    assert "bmm" not in graph.code


@pytest.mark.parametrize(
    ("width", "keywords", "reason"), [(8, {"dropout_p": 0.5}, "dropout"), (264, {}, "wider than 256")]
)
def test_dropout_and_wide_heads_go_to_pytorch(width, keywords, reason):
    tensors, results = inputs("cpu", (1, 2, 3, width), (1, 2, 5, width)), []
    with kernport.simulate("mi300x"):
        assert reason in kernport.explain(OP, *tensors, **keywords).forward.reason
        for function in attention, F.scaled_dot_product_attention:
            torch.manual_seed(1)
            results.append(function(*tensors, **keywords))
    assert torch.equal(*results)


def test_radeon_leaves_training_with_wide_heads_to_pytorch_in_both_directions():
    forward, backward = planned("rx7900xtx", 512)
    assert (forward.kernel, backward) == (None, None)
    assert "do not fit a Radeon's VGPRs" in forward.refusals[0].reason
    with torch.no_grad():
        assert planned("rx7900xtx", 4096)[0].kernel == f"{OP}_tiled_wmma"


@pytest.mark.parametrize(("dtype", "is_contiguous"), [(torch.float16, False), (torch.float32, True)], ids=str)
def test_result_of_a_gqa_projection_has_pytorchs_layout_on_a_gpu(device, dtype, is_contiguous):
    tensors = [x.transpose(1, 2) for x in inputs(device, (1, 5, 4, 16), (1, 5, 2, 16), dtype)]
    output = attention(*tensors, enable_gqa=True)
    assert (output if is_contiguous else output.transpose(1, 2)).is_contiguous()


def test_missing_values_raise_before_any_launch(plans, device):
    query, key, value = inputs(device, (1, 2, 3, 8), (1, 2, 5, 8))
    with pytest.raises(RuntimeError, match="expects a value for each key, but got 4 for 5"):
        attention(query, key, value[:, :, :4])
    assert plans == []


def test_second_derivative(device):
    tensors = [x.requires_grad_() for x in inputs(device, (2, 3, 8), (2, 4, 8))]

    def penalty_gradients(function):
        first = torch.autograd.grad(function(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    assert_close(penalty_gradients(attention), penalty_gradients(F.scaled_dot_product_attention))


def test_registered_ops_pass_opcheck(device):
    spec = kernport.get_op(OP).spec
    leaves = [x.transpose(1, 2).requires_grad_() for x in inputs(device, (1, 5, 4, 16), (1, 5, 2, 16))]
    tensors, options = spec.arguments(*leaves, is_causal=True, enable_gqa=True)
    results = torch.library.opcheck(getattr(torch.ops.kernport, OP), (*tensors, *options, current_token()))
    assert list(results.values()) == ["SUCCESS"] * 4


def test_autocast_lowers_the_inputs(device):
    tensors = inputs(device, (1, 2, 3, 16), (1, 2, 5, 16))
    with torch.autocast(device.type, torch.bfloat16), observe() as plans:
        assert_close(attention(*tensors), F.scaled_dot_product_attention(*tensors), rtol=0.02, atol=0.01)
    assert plans[0].launch.tensor("q").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("queries", "keys", "kernel"), [(1, 4096, "split"), (128, 2048, "split"), (512, 512, "described")]
)
def test_split_kv_is_used_only_for_few_queries_and_many_keys(queries, keys, kernel):
    query, key = (torch.empty(1, 8, length, 64, dtype=torch.bfloat16) for length in (queries, keys))
    with kernport.simulate("h100"), kernport.strict():
        explanation = kernport.explain("scaled_dot_product_attention", query, key, key)
    assert explanation.kernel == f"scaled_dot_product_attention_{kernel}"
