"""Runs PyTorch's own OpInfo samples. As a script, it counts those that ran on a kernel."""

import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import kernport
import resizing_infos
from kernport.records import Needless, Tolerance
from kernport.testing import observe
from kernport.testing.accuracy import find_inaccuracy

KERNEL, NEEDLESS, ERROR = "kernel", "nothing to compute", "the same error"
DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
    torch.float8_e4m3fn,
)
ONLY_FOR = {torch.complex64: "conj_physical", torch.float8_e4m3fn: "scaled_mm"}

_SAME_NAME = (
    "all amax any argmax argmin conj_physical count_nonzero gather index_add index_put index_select kron "
    "log_softmax masked_fill masked_select mean nonzero prod scatter select_scatter softmax sum triu "
    "sort topk "
    "var_mean vstack addmm bmm mm mv"
)
_FUNCTIONAL = (
    "batch_norm conv2d cross_entropy instance_norm kl_div layer_norm linear_cross_entropy rms_norm "
    "adaptive_avg_pool2d avg_pool2d max_pool2d "
    "scaled_dot_product_attention"
)
NAMES = {
    **{op: op for op in _SAME_NAME.split()},
    **{op: f"nn.functional.{op}" for op in _FUNCTIONAL.split()},
    "embedding": "nn.functional.embedding",
    "histc": "histc",
    "scatter_add": "scatter_add",
    **{op: op for op in ("cat", "cumprod", "cumsum", "flip")},
    "pad": "nn.functional.pad",
    "max": "max",
    "min": "min",
    "vector_norm": "linalg.vector_norm",
    "index": "__getitem__",
    "scaled_mm": "torch._scaled_mm",
    **dict.fromkeys(resizing_infos.OPS, "nn.functional.interpolate"),
}
"""PyTorch has no samples for the other ops."""
_OTHER_OPS = ("binary", "triton_optimized")


@cache
def infos_of(op):
    from torch.testing._internal.common_methods_invocations import op_db

    if op in resizing_infos.OPS:
        return resizing_infos.adapted(op, op_db)
    return [info for info in op_db if info.name == NAMES[op] and info.variant_test_name not in _OTHER_OPS]


def _our_arguments(op, sample):
    """None for a subscript that is more than indices and whole dims."""
    if op == "embedding":  # PyTorch's samples have the weight first
        return (*sample.args, sample.input), sample.kwargs
    if op != "index":
        return (sample.input, *sample.args), sample.kwargs
    subscript = sample.args[0]
    if not isinstance(subscript, tuple | list) or not any(
        isinstance(s, list | torch.Tensor) for s in subscript
    ):
        return None
    if not all(isinstance(item, list | torch.Tensor) or item == slice(None) for item in subscript):
        return None
    return (sample.input, [None if isinstance(s, slice) else torch.as_tensor(s) for s in subscript]), {}


def results_of(function, args, kwargs):
    """The outputs, then any gradients."""
    outputs = tree_leaves(function(*args, **kwargs))
    leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    if not roots:
        return outputs
    upstream = [(torch.arange(y.numel()).view(y.shape) % 5 - 1.5).to(y) for y in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [*(output.detach() for output in outputs), *gradients]


def in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def assert_matches(actual, expected, find_exact, dtype, label):
    """A result is PyTorch's within its default tolerance, or else as near to float64 as the kit asks."""
    assert len(actual) == len(expected)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True)
        except AssertionError:
            coarsest = dtype if dtype.is_floating_point else got.dtype
            problem = find_inaccuracy(got, wanted, find_exact()[position], Tolerance(), coarsest)
            assert problem is None, f"result {position} of {label} {problem}"


def _check(op, info, sample, dtype):
    from torch.testing._internal.common_methods_invocations import wrapper_set_seed

    ours = _our_arguments(op, sample)
    if ours is None:
        return None
    # Kernport reads no field of linear_cross_entropy's `options`, so it has the precision of a call without.
    theirs = (
        (sample.input, *sample.args),
        {name: value for name, value in sample.kwargs.items() if name != "options"},
    )
    with kernport.use_backend("reference"):
        expected = results_of(info, *theirs)
        if op == "topk":  # PyTorch may pick any of equal values, so only its values are binding
            values, expected = expected[0], results_of(kernport.get_op(op).spec.reference, *theirs)
            torch.testing.assert_close(expected[0], values, rtol=0, atol=0)
    function = getattr(kernport.ops, op)
    if sample.kwargs.get("dropout_p"):  # as PyTorch's entry seeds its own call
        function = partial(wrapper_set_seed, function)
    with observe() as plans:
        try:
            with kernport.strict():  # so that no call is left to a faster library
                actual = results_of(function, *ours)
        except kernport.NoKernelError:
            actual = results_of(function, *ours)
    # PyTorch's own scaled_mm takes nothing but fp8.
    widely = kernport.get_op(op).spec.reference if op == "scaled_mm" else info
    label = f"{op} on {sample.summary()}"
    assert_matches(actual, expected, lambda: results_of(widely, *tree_map(in_float64, theirs)), dtype, label)
    if any(plan.op == op and not plan.backward and plan.kernel for plan in plans):
        return KERNEL
    plan = kernport.explain(op, *ours[0], **ours[1]).forward
    return (
        NEEDLESS if isinstance(plan.reason, Needless) else f"reference ({(*plan.refusals, plan)[0].reason})"
    )


def _check_error(op, error):
    ours = _our_arguments(op, error.sample_input)
    if ours is None or "out" in ours[1]:
        return None
    try:
        getattr(kernport.ops, op)(*ours[0], **ours[1])
    except error.error_type:
        return ERROR
    raise AssertionError(f"{op} takes {error.sample_input.summary()}")


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def run_samples(op, device, dtype, step=1, first=0):
    """Counts how every `step`-th sample ran, in float32 also with strides. A mismatch raises."""
    outcomes = Counter()
    with warnings.catch_warnings(), kernport.simulate("h100" if device == "cpu" else None):
        warnings.simplefilter("ignore")
        for info in infos_of(op):
            if not info.supports_dtype(dtype, device) or ONLY_FOR.get(dtype, op) != op:
                continue
            has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
            for sample in islice(
                info.sample_inputs(device, dtype, requires_grad=has_gradient), first, None, step
            ):
                if sample.kwargs.get("reduce"):  # PyTorch has no gradient for it
                    sample = sample.transform(lambda x: tree_map_only(torch.Tensor, torch.Tensor.detach, x))
                outcomes[_check(op, info, sample, dtype)] += 1
                if dtype == torch.float32:
                    outcomes[_check(op, info, sample.noncontiguous(), dtype)] += 1
            if dtype == torch.float32 and not first and info.error_inputs_func:
                outcomes.update(_check_error(op, error) for error in info.error_inputs(device))
    del outcomes[None]
    return outcomes


def _run_job(run, name, *arguments):
    torch.set_num_threads(1)
    try:
        return run(name, *arguments)
    except Exception as error:
        return Counter({f"MISMATCH in {arguments}: {type(error).__name__}: {str(error)[:800]}": 1})


def _report(name, outcomes):
    print(f"{name}: {', '.join(f'{count} {how}' for how, count in outcomes.most_common())}", flush=True)


def run_all(run, shares):
    """`run(name, *share)` for each share of each name, on all cores. It exits with 1 on a mismatch."""
    totals = Counter()
    with ProcessPoolExecutor(min(16, os.cpu_count()), get_context("spawn")) as pool:
        jobs = {name: [pool.submit(_run_job, run, name, *share) for share in shares[name]] for name in shares}
        for name, futures in jobs.items():
            outcomes = sum((future.result() for future in futures), Counter())
            totals += outcomes
            _report(name, outcomes)
    _report("all ops", totals)
    sys.exit(any(how.startswith("MISMATCH") for how in totals))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if others := set(sys.argv[1:]) - NAMES.keys():
        sys.exit(f"PyTorch has no samples for {', '.join(sorted(others))}")
    # In shares, because on a GPU nearly every sample waits for the compiler.
    shares = [(device, dtype, 3, first) for first in range(3) for dtype in DTYPES]
    run_all(run_samples, dict.fromkeys(sys.argv[1:] or NAMES, shares))
