"""The autotuner on a real GPU."""

import json

import pytest
import torch
from torch.testing import assert_close

import kernport
from fakes import run_python
from kernport.backends import caches
from kernport.ops import log_softmax
from kernport.testing import compare_with_pytorch, observe
from kernport.tuning.autotuner import Tuning
from softmax_calls import EVERY_SCHEDULE, step

pytestmark = pytest.mark.gpu

COUNT_TIMINGS = """
import json, torch, kernport
from kernport.testing import observe
timings, device_time = [], kernport.Runtime.device_time
kernport.Runtime.device_time = lambda *args: timings.append(1) or device_time(*args)
x = torch.randn({rows}, 1000, device="cuda", requires_grad=True)
with observe() as plans:
    kernport.ops.log_softmax(x, -1).backward(torch.ones_like(x))
print(json.dumps([len(timings), [str(plan.config) for plan in plans], [bool(plan.tuning) for plan in plans]]))
"""


def test_second_process_times_nothing_and_gets_the_same_configs():
    first, second = (
        json.loads(run_python(COUNT_TIMINGS.format(rows=rows), KERNPORT_AUTOTUNE="1"))
        for rows in (4000, 3000)
    )
    assert first[0] >= 4
    assert second == [0, first[1], [True, True]]


@pytest.mark.parametrize(("schedule", "shape", "dim", "dtype"), EVERY_SCHEDULE)
def test_every_candidate_that_could_win_matches_pytorch(device, monkeypatch, schedule, shape, dim, dtype):
    x = 3 * torch.randn(shape, dtype=dtype, device=device)
    with kernport.autotune(), observe() as plans:
        assert compare_with_pytorch("log_softmax", (x, dim)) == []
        for turn in range(max(len(plan.tuning.seconds) for plan in plans[:2])):
            monkeypatch.setattr(
                Tuning, "winner", property(lambda t, n=turn: [*t.seconds][n % len(t.seconds)])
            )
            caches.clear()
            assert compare_with_pytorch("log_softmax", (x, dim)) == []
            assert [plan.config for plan in plans[-2:]] == [plan.tuning.winner for plan in plans[-2:]]
    assert plans[0].kernel == f"log_softmax_{schedule}"


def test_graph_capture_times_nothing_and_a_later_call_does(device, cache_folder):
    x, upstream = (torch.randn(300, 3000, device=device) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with kernport.autotune():
        with torch.cuda.graph(graph):
            captured = step(log_softmax, x.requires_grad_(), -1, upstream)
        assert not cache_folder.exists()
        graph.replay()
        assert_close(captured, step(log_softmax, x.detach().requires_grad_(), -1, upstream))
    assert len(list(cache_folder.rglob("*.json"))) == 2


def test_compiled_function_is_tuned_also_under_cuda_graphs(device, cache_folder):
    compiled = torch.compile(lambda x: log_softmax(x + 1, -1), fullgraph=True, mode="reduce-overhead")
    with kernport.autotune():
        for _ in range(4):
            x = torch.randn(300, 2000, device=device)
            assert_close(compiled(x), (x + 1).log_softmax(-1))
    assert len(list(cache_folder.rglob("*.json"))) == 1
