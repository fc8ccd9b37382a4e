"""Too little memory, very many shapes, and very large ones."""

import dataclasses
import gc
import itertools
import json
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import any_call
import kernport
from fakes import run_python
from kernport.backends import caches
from kernport.backends.scope import scoped
from kernport.bench import measurement
from kernport.bench.peers import OURS
from kernport.cli.workload import timed_device
from kernport.launch.allocation import poisoning_allocator
from kernport.planning.observation import Observation, observing
from kernport.records import Needless


@pytest.mark.quick
@pytest.mark.parametrize("op", any_call.OPS)
def test_call_is_right_after_any_of_its_allocations_has_failed(device, op):
    def allocate(make):
        if next(granted) is False:
            raise torch.OutOfMemoryError("out of memory")
        return make()

    named, granted = any_call.inputs(op, device), None
    failing = Observation(allocator=lambda *where: partial(allocate, poisoning_allocator(*where)))
    # A small chip splits its work, and so has scratch.
    with scoped(limits={"cores": 4}), observing(failing) as plans:
        for count in itertools.count():
            granted = iter([*[True] * count, False])
            try:
                outcome = any_call.outcome(op, named)
                break
            except torch.OutOfMemoryError:
                continue
    assert count > 0
    assert all(plan.kernel for plan in plans if not isinstance(plan.reason, Needless))
    assert_close(outcome, any_call.expected(op, named), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_gpu_that_runs_out_of_memory_raises_pytorchs_error_and_loses_nothing(device):
    x = torch.randn(4096, 16384, device=device, requires_grad=True)
    y = kernport.ops.softmax(x, -1)
    torch.cuda.empty_cache()
    held, total = torch.cuda.memory_allocated(), torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + x.nbytes // 2) / total)
    try:
        for call in lambda: kernport.ops.softmax(x, -1), lambda: y.backward(x.detach(), retain_graph=True):
            with pytest.raises(torch.OutOfMemoryError):
                call()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == held
    expected = x.softmax(-1)
    assert_close(kernport.ops.softmax(x, -1), expected)
    assert_close(*(torch.autograd.grad(result, x, x.detach()) for result in (y, expected)))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the memory from /proc")
@pytest.mark.parametrize("templates", [False, True])
def test_a_hundred_thousand_shapes_take_no_more_memory_than_twenty_thousand(templates):
    script = Path(__file__).parents[1] / "support" / "many_shapes.py"
    source = (
        "" if templates else "import kernport; kernport.planning.templates.Family.learn = lambda *_: None; "
    )
    resident_mib, plans = json.loads(
        run_python(f"{source}import runpy; runpy.run_path({str(script)!r})", 900)
    )
    assert plans < 1000 if templates else plans == 4096
    assert resident_mib[-1] - resident_mib[0] < 32  # a kept plan takes over 4 KiB, so 80,000 take over 300


def test_evicted_plans_take_their_generated_code_with_them():
    def stack(count):
        kernport.ops.vstack([torch.ones(1, 2) for _ in range(count)])

    stack(2)
    tracemalloc.start()
    try:
        for count in range(200, 210):
            stack(count)
        held = tracemalloc.get_traced_memory()[0]
        caches.clear()
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 100_000 < held


@pytest.fixture(scope="module")
def bench():
    device, ownership = timed_device()
    return measurement.Bench(device, ownership.runtime(), peers=[])


@pytest.mark.gpu
@pytest.mark.timed
@pytest.mark.usefixtures("_gigabytes")
@pytest.mark.parametrize(
    ("spec", "size"),
    [
        pytest.param(op.spec, benchmark, id=f"{op.name} {benchmark.label}")
        for op in kernport.list_ops()
        for benchmark in op.spec.benchmarks
    ],
)
def test_ten_times_the_benchmark_takes_time_and_memory_in_proportion(
    bench, monkeypatch, record_property, spec, size
):
    monkeypatch.setattr(measurement, "_REPEATS", 3)
    larger = dataclasses.replace(size, shape=(10 * size.shape[0], *size.shape[1:]))
    small, large = (bench.device_row(spec, one).timings[OURS] for one in (size, larger))
    record_property("ratios", [large.both_us / small.both_us, large.peak_bytes / small.peak_bytes])
    assert large.both_us < 15 * small.both_us  # a small call gains from the cache
    assert large.peak_bytes < 11 * small.peak_bytes
