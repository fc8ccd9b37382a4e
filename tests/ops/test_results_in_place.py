"""Every op's results are the caller's own: they alias nothing, and may be changed in place, as PyTorch's."""

import operator
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import kernport
from kernport.records.op import results_of
from kernport.specs.sampling import labels, sample
from kernport.testing import observe
from kernport.testing.comparison import find_leaves, with_leaves
from kernport.testing.conformance import tensor_maker
from layouts import DEVICE, HAS_GPU
from pointwise_ops import DISTINCT_OPS

every_op = pytest.mark.parametrize("op", kernport.list_ops(), ids=lambda op: op.name)
distinct_ops = pytest.mark.parametrize(
    "op", [op for op in kernport.list_ops() if op.name in DISTINCT_OPS], ids=lambda op: op.name
)

# PyTorch's own results are views here.
FURTHER_SAMPLES = {
    "cross_entropy": [
        sample("tokens", lambda make: (make(2, 5, 3), labels(make, 5, 2, 3), {"reduction": "none"}))
    ]
}
# PyTorch's fused kernels save these results too. Only its composite forms happen not to.
SAVED = {("scaled_dot_product_attention", 0), ("varlen_attention", 0), ("add_rms_norm", 1)}
SAVED |= {("sort", 1), ("topk", 1)}  # PyTorch saves the indices; the references return copies of them


def in_a_mode(function):
    def call(**named):
        with FlopCounterMode(display=False):
            return function(**named)

    return call


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


TRACERS = {"eager": lambda function: function, "mode": in_a_mode, "compiled": compiled}


def memory(tensor):
    return tensor.untyped_storage()._cdata


def tensors_in(values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


def arguments(op, sample, device):
    make = tensor_maker(torch.float8_e4m3fn if op.name == "scaled_mm" else torch.float32, device)
    named = op.spec.by_name(sample.arguments(make))
    return with_leaves(named, find_leaves(op.spec, named, sample.frozen))


def tripling(function, position, in_place):
    def call(**named):
        results = list(results_of(function(**named)))
        changed = results[position] if in_place else results[position].clone()
        results[position] = changed.mul_(3) if changed.requires_grad else changed.zero_()
        return results

    return call


def gradients(function, named, leaves):
    torch.manual_seed(0)  # for dropout
    roots = [result for result in function(**named) if result.requires_grad]
    seeds = [tensor_maker(root.dtype, root.device)(*root.shape) for root in roots]
    return torch.autograd.grad(roots, list(leaves.values()), seeds) if roots else ()


def sharing(function, named):
    """For each result, whether an input or another result has its memory."""
    results = results_of(function(**named))
    memories = [memory(tensor) for tensor in tensors_in((named, results))]
    return [memories.count(memory(result)) > 1 for result in results]


def pytorch_allows(op, position, call):
    try:
        gradients(tripling(op.spec.reference, position, True), *call)
    except RuntimeError:
        return False
    return (op.name, position) not in SAVED


def check(op, samples, tracer, device="cpu"):
    function = getattr(kernport.ops, op.name)
    for one in [*FURTHER_SAMPLES.get(op.name, []), *samples]:
        call = partial(arguments, op, one, device)
        ours, theirs = sharing(tracer(function), call()[0]), sharing(op.spec.reference, call()[0])
        assert all(map(operator.le, ours, theirs)), one.name
        for position in range(len(ours)):
            if pytorch_allows(op, position, call()):
                in_place, on_a_copy = (
                    gradients(tracer(tripling(function, position, flag)), *call()) for flag in (True, False)
                )
                assert_close(in_place, on_a_copy, equal_nan=True)


def smallest(op):
    """A kernel's results are allocated alike for any sample, and the simulator is slow."""
    samples = [one for one in op.spec.samples if one.name != "no elements kept"]
    sizes = [[x.numel() for x in tensors_in(arguments(op, one, "cpu")[0])] for one in samples]
    return samples[sizes.index(min(sizes, key=lambda counts: (min(counts or [2]) < 2, sum(counts))))]


@every_op
@pytest.mark.parametrize(
    ("scope", "tracer"),
    [(nullcontext, "eager"), (partial(kernport.use_backend, "reference"), "mode")],
    ids=["no backend, eager", "by name, in a mode"],
)
def test_results_of_the_reference(op, scope, tracer):
    with scope():
        check(op, op.spec.samples, TRACERS[tracer])


@distinct_ops
@pytest.mark.slow
@pytest.mark.parametrize("tracer", TRACERS)
def test_results_of_the_kernels(op, tracer):
    untraceable = "fused_adamw", "index", "index_put", "masked_select", "nonzero"
    is_traceable = tracer == "eager" or op.name not in untraceable
    with kernport.simulate(None if HAS_GPU else "h100"), kernport.strict(is_traceable), observe() as plans:
        check(op, [smallest(op)], TRACERS[tracer], DEVICE)
    assert any(plan.kernel for plan in plans) or not is_traceable
