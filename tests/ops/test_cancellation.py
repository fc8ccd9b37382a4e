"""The bounds for terms that cancel excuse rounding, and nothing else."""

import re
from functools import partial

import pytest
import torch

import cancellation
import kernport
from fakes import KNOWS_A_CHIP, only
from kernport import Tolerance
from kernport.specs.catalog import find_operator
from kernport.testing import compare_with_pytorch, conformance
from kernport.testing.accuracy import find_inaccuracy

CLASS_OPTIONS = {"weight": None, "reduction": "mean", "ignore_index": -100, "softcap": None}


def cancelling_call(op, make):
    """Large scores, a lone class, classes that are all alike, and a student that has converged."""
    if op == "scaled_dot_product_attention":
        return 5 * make(4, 3, 8), 5 * make(4, 200, 8), 5 * make(4, 200, 8)
    target = torch.zeros(6, dtype=torch.long, device=make().device)
    if op == "cross_entropy":
        return make(6, 1), target, CLASS_OPTIONS | {"label_smoothing": 0.1, "z_loss": 0.01}
    x, weight = make(6, 16), make(21, 16) / 4
    if op == "linear_cross_entropy":
        return x, weight[:1].expand(21, 16), target, CLASS_OPTIONS | {"label_smoothing": 0.1, "z_loss": 0.01}
    options = {"beta": 0.5, "labels": None, "ignore_index": -100, "temperature": 1.0}
    return x, weight, x + make(6, 16) / 30, weight.clone(), options


BOUNDS = {
    "scaled_dot_product_attention": cancellation.attention,
    "cross_entropy": cancellation.cross_entropy,
    "linear_cross_entropy": cancellation.linear_cross_entropy,
    "linear_jsd": cancellation.linear_jsd,
}


def with_16_bits(x):
    """Eight fewer than float32 has, and five more than TF32. The gradient passes as it is."""
    return x + ((x.detach().view(torch.int32) & -256).view(torch.float32) - x.detach())


def rounds_its_input(function, /, **named):
    name, first = next(iter(named.items()))
    return function(**named | {name: with_16_bits(first)})


def scales_its_gradients(function, /, **named):
    result = function(**named)
    return result + 2e-4 * (result - result.detach())


@pytest.mark.parametrize("op", BOUNDS)
@pytest.mark.parametrize("fault", [None, rounds_its_input, scales_its_gradients])
def test_subtly_wrong_result_is_caught_where_terms_cancel(device, monkeypatch, op, fault):
    operator, call = find_operator(op), cancelling_call(op, conformance.tensor_maker(torch.float32, device))
    if fault:
        monkeypatch.setattr(operator, "function", partial(fault, operator.function))
    problems = compare_with_pytorch(op, call, bounds=BOUNDS[op])
    assert bool(problems) == bool(fault), problems
    assert all("error of" in problem for problem in problems)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_bound_of_a_lone_causal_query_excuses_only_float32_rounding(monkeypatch, dtype):
    """Unrefined, the kernel subtracts two differently ordered sums, as a GPU's may in any case."""
    op, make = "scaled_dot_product_attention", conformance.tensor_maker(dtype, "cpu")
    options = {"is_causal": True, "scale": None, "enable_gqa": True}
    call, operator = (make(16, 1, 24), make(8, 301, 24), make(8, 301, 24), options), find_operator(op)
    monkeypatch.setattr("kernport.kernels.attention.schedules._FEW_KEYS", 0)
    monkeypatch.setattr("kernport.kernels.attention.schedules._FEW_QUERIES", 0)

    def leaks(function, /, **named):
        return function(**named) + 1e-4 * (named["query"] - named["query"].detach())

    with kernport.simulate("h100"), kernport.strict():
        assert compare_with_pytorch(op, call) != []
        assert compare_with_pytorch(op, call, bounds=cancellation.lone_causal_query) == []
        monkeypatch.setattr(operator, "function", partial(leaks, operator.function))
        [problem] = compare_with_pytorch(op, call, bounds=cancellation.lone_causal_query)
    assert problem.startswith("the gradient of query has a largest error")


@pytest.mark.parametrize(
    ("fault", "dtype", "complaint"),
    [
        ("SkipsAColumn", "float32", "is nan at"),
        ("SumsInHalf", "bfloat16", "output 0 has a .* error of"),
        ("SumsInHalf", "float16", "output 0 has a .* error of"),
        ("RoundsTheSum", "float32", "output 0 has a .* error of"),
        ("IgnoresTheStride", "float32", "output 0 has a largest error"),
        ("WrongGradient", "bfloat16", "the gradient of input has a largest error"),
    ],
)
def test_backend_with_wrong_values_is_caught_under_a_bound(
    install, run, monkeypatch, fault, dtype, complaint
):
    """The kit's other faults are found before any value is judged."""
    bounded = []

    def bounds(upstream, /, input, dim, dtype=None):
        if not (input.dim() and input.numel()):
            return {}
        bounded.append(input.shape)
        return cancellation.softmax(upstream, input, dim)

    monkeypatch.setattr(conformance, "compare_with_pytorch", partial(compare_with_pytorch, bounds=bounds))
    install("acme", KNOWS_A_CHIP + only(fault), priority=1)
    code, out, _ = run(f"check --backend acme --op softmax --dtype {dtype}")
    assert (code, bool(re.search(complaint, out)), len(bounded) > 10) == (1, True, True)


@pytest.mark.parametrize(
    ("exact", "error", "bound", "passes"),
    [
        (0.0, 1e-7, 2e-7, True),
        (0.0, 3e-7, 2e-7, False),
        (0.0, 1e-7, torch.inf, False),
        (1.0, 2**-22, 2**-21, False),  # its terms are no larger than eight times itself
        (1.0, 2**-22, 2**-20, True),
    ],
)
def test_bound_counts_only_where_terms_cancel(exact, error, bound, passes):
    exact, bound = torch.tensor([[exact], [bound]], dtype=torch.float64)
    tensors = (exact + error).float(), exact.float(), exact
    problem = find_inaccuracy(*tensors, Tolerance(float_roundings=1), torch.float32, bound)
    assert (problem is None) == passes
