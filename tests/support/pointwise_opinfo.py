"""Runs PyTorch's OpInfo samples of the pointwise and foreach ops through ATen, with no operator library.

As a script it runs them all: on a GPU, whose library is set aside and is the judge, or else on a bare device.
`--thorough` adds PyTorch's reference inputs.
"""

import re
import sys
import warnings
from collections import Counter
from functools import cache, partial
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import kernport
import opinfo
from kernport.testing import bare_device, observe

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool)
_OTHERS = "arange clone contiguous fill full_like half ones_like rsub to true_divide zero_"
_NO_KERNEL = "no elements, a plain copy, float64 or complex"
_MOST_ELEMENTS = 2**16


@cache
def infos():
    from torch.testing._internal import common_methods_invocations as samples

    served = {name.split(".")[0][6:] for op in kernport.list_ops(family="pointwise") for name in op.aten}
    names = {*served, *(f"nn.functional.{name}" for name in served), *_OTHERS.split()}
    lists = [getattr(samples, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise", "other")]
    return {info.full_name: info for db in (samples.op_db, *lists) for info in db if info.name in names}


def _in_place(info, args, kwargs):
    info.inplace_variant(*args, **kwargs)
    return tree_leaves(args[0])


def _into_out(info, args, kwargs):
    out = torch.empty_like(info(*args, **kwargs).flatten()[:0])
    info(*args, **kwargs, out=out)
    return [out]


def _calls(info, device, dtype, step, *, thorough):
    """Each is a function of arguments, and those."""
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    is_foreach = info.name.startswith("_foreach")
    for sample in islice(info.sample_inputs(device, dtype, requires_grad=has_gradient), 0, None, step):
        sample.kwargs.pop("disable_fastpath", None)
        for each in (
            (sample, sample.noncontiguous()) if dtype == torch.float32 and not is_foreach else (sample,)
        ):
            call = (each.input, *each.args), each.kwargs
            yield partial(opinfo.results_of, info.op), call
            plain = tree_map_only(torch.Tensor, torch.Tensor.detach, call)
            if info.inplace_variant and not each.broadcasts_input:
                yield partial(_in_place, info), plain
            if info.supports_out and not is_foreach:
                yield partial(_into_out, info), plain
    if thorough and not is_foreach:  # special values, numbers and mixed dtypes
        for sample in info.reference_inputs(device, dtype):
            call = (sample.input, *sample.args), sample.kwargs
            if all(x.numel() <= _MOST_ELEMENTS for x in tree_leaves(call) if torch.is_tensor(x)):
                yield partial(opinfo.results_of, info.op), call


def _outcome(run, call, device=None):
    """The results on fresh copies of the arguments, or the error."""

    def fresh(x):
        copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or x.device)
        copy = x.detach().to(copy.device, copy=True) if 0 in x.stride() else copy.copy_(x.detach())
        return copy.requires_grad_(x.requires_grad)

    try:
        return run(*tree_map_only(torch.Tensor, fresh, call))
    except (IndexError, RuntimeError, TypeError) as error:
        return error


def _judged(found, wanted, run, call, dtype, label):
    """None if the values match, or else how the call failed as it should. A mismatch raises."""
    if isinstance(found, kernport.MissingOpError) and re.search("float64|complex", str(found)):
        return "refused for float64 or complex"
    if isinstance(wanted, Exception) and isinstance(found, Exception):
        return "an error, as in PyTorch"
    if isinstance(wanted, Exception) and "not implemented for" in str(wanted):
        return "a result, where PyTorch lacks the dtype"
    assert not isinstance(found, Exception), f"{label}: {found!s:.300}"
    assert not isinstance(wanted, Exception), f"{label}: PyTorch raises {wanted!s:.300}"
    opinfo.assert_matches(
        found, wanted, partial(_outcome, run, tree_map(opinfo.in_float64, call), "cpu"), dtype, label
    )
    return None


def run_samples(info, dtype, judge, bare=None, step=1, thorough=False):
    """Counts how the samples ran. Without a `bare` device, the judge's own is served as one."""
    outcomes = Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = (
            list(_calls(info, judge, dtype, step, thorough=thorough))
            if info.supports_dtype(dtype, judge)
            else []
        )
        expected, actual = [_outcome(*call) for call in calls], []
        with kernport.enable(), observe() as plans:
            for call in calls:
                found = _outcome(*call, bare)
                actual.append(
                    (tree_map_only(torch.Tensor, lambda x: x.cpu() if bare else x, found), bool(plans))
                )
                plans.clear()
        for (run, call), wanted, (found, ran_kernel) in zip(calls, expected, actual, strict=True):
            label = f"{info.full_name}, {run.func.__name__}, of {call!s:.300}"
            try:
                outcomes[
                    _judged(found, wanted, run, call, dtype, label)
                    or (opinfo.KERNEL if ran_kernel else _NO_KERNEL)
                ] += 1
            except AssertionError:
                if bare:
                    raise
                on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, found)
                _judged(on_host, _outcome(run, call, "cpu"), run, call, dtype, label)
                outcomes["as on the CPU, where PyTorch's GPU kernel differs"] += 1
    return outcomes


def _run(name, dtype, thorough):
    if not torch.cuda.is_available():
        return run_samples(infos()[name], dtype, "cpu", bare_device("h100"), thorough=thorough)
    from kernport_cuda.runtime import CudaRuntime

    CudaRuntime.has_operator_library = False
    return run_samples(infos()[name], dtype, "cuda", thorough=thorough)


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--thorough"] or infos()
    opinfo.run_all(_run, {name: [(dtype, "--thorough" in sys.argv) for dtype in DTYPES] for name in names})
