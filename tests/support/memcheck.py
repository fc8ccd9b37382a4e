"""Runs the conformance samples under compute-sanitizer's memcheck: `make memcheck [OP=...]`.

The kit's margins and the caching allocator would both hide a stray access, so every tensor gets an allocation
of its own. A planted fault runs first, to show that one would be seen.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import kernport
from kernport.records.op import results_of
from kernport.specs.catalog import find_operator
from kernport.testing.comparison import find_leaves, with_layout, with_leaves
from kernport.testing.conformance import cases, tensor_maker
from kernport.testing.targets import find_targets

SANITIZER = ["compute-sanitizer", "--tool", "memcheck", "--padding", "256", "--report-api-errors", "no"]
SANITIZER += ["--kernel-name-exclude", "kns=_ZN2at"]  # PyTorch's own kernels would take most of the time


def run_sample(case):
    operator = find_operator(case.op)
    named = operator.spec.by_name(case.sample.arguments(tensor_maker(case.dtype, case.target.device)))
    named, leaves = with_leaves(named, find_leaves(operator.spec, named, case.sample.frozen))
    with case.target.scope():
        roots = [y for y in results_of(operator.function(**named)) if y.requires_grad]
        if roots:
            upstream = [with_layout(torch.randn_like(y), case.sample.upstream) for y in roots]
            torch.autograd.grad(roots, list(leaves.values()), upstream, allow_unused=True)


def run_share(share, shares, ops):
    listed = [case for target in find_targets("cuda") for op in ops or [None] for case in cases(target, op)]
    chosen = [case for case in listed if isinstance(case.sample, kernport.Sample)][share::shares]
    for case in chosen:
        run_sample(case)
    torch.cuda.synchronize()
    print(len(chosen), "samples ran")


def read_too_far():
    """The tensor claims one element more than its allocation has."""
    short = torch.randn(4 * 1001 - 1, device="cuda")
    storage = torch._C._construct_storage_from_data_pointer(short.data_ptr(), short.device, short.nbytes + 4)
    with kernport.strict():
        kernport.ops.softmax(short.new_empty(0).set_(storage).view(4, 1001), -1)
    torch.cuda.synchronize()


def sanitized(call):
    """The count of errors, and all that was printed."""
    command = [*SANITIZER, sys.executable, "-c", f"import memcheck; memcheck.{call}"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        command, cwd=os.path.dirname(os.path.abspath(__file__)), env=environment, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    summary = re.search(r"ERROR SUMMARY: (\d+)", done.stdout)
    return summary and int(summary[1]), done.stdout


def main(ops):
    shares = min(os.cpu_count(), 14)
    calls = ["read_too_far()", *(f"run_share({share}, {shares}, {ops})" for share in range(shares))]
    with ThreadPoolExecutor(len(calls)) as pool:
        (_, planted), *outcomes = pool.map(sanitized, calls)
    counts = [re.search(r"(\d+) samples ran", output) for _, output in outcomes]
    faults = [
        output for (errors, output), ran in zip(outcomes, counts, strict=True) if errors != 0 or not ran
    ]
    if "Invalid __global__ read" not in planted:
        faults.append(f"The planted fault was not seen:\n{planted}")
    print(*(fault[:4000] for fault in faults), sep="\n")
    print(
        f"{sum(int(ran[1]) for ran in counts if ran)} samples ran;",
        "FAILED" if faults else "memcheck is clean",
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
