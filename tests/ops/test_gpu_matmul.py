"""Matmuls on a GPU: real sizes, TF32, threads, graphs and what is left to cuBLAS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernport
from kernport import ops
from kernport.testing.comparison import compare_with_pytorch

pytestmark = pytest.mark.gpu

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def relative_error(actual, a, b):
    exact = a.double() @ b.double()
    return float((actual - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(2000, 1800, 520, BF16), (1001, 1531, 773, F16), (48, 72, 40000, BF16), (700, 900, 300, F32)],
)
def test_linear_layer_and_its_gradients_are_as_accurate_as_pytorchs(plans, m, n, k, dtype):
    bias, x, weight = (randn(*shape, dtype=dtype) for shape in ([n], [m, k], [n, k]))
    assert compare_with_pytorch("addmm", (bias, x, weight.t())) == []
    assert all(plan.kernel for plan in plans)


@pytest.mark.parametrize("size", [100, 2048])
def test_tf32_is_used_only_on_request_and_is_then_as_accurate_as_pytorchs(plans, size):
    a, b = randn(size, size, dtype=F32), randn(size, size, dtype=F32)
    assert relative_error(ops.mm(a, b), a, b) < 2e-6
    torch.set_float32_matmul_precision("high")
    try:
        ours = relative_error(ops.mm(a, b), a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-4 < ours < 3.5e-4  # truncated operands would give 8e-4


@pytest.mark.parametrize("transposed", [False, True])
def test_scaled_mm_is_as_accurate_as_pytorchs_in_either_layout(plans, transposed):
    a, b = randn(1500, 1024, dtype=torch.float8_e4m3fn), randn(1024, 1024, dtype=torch.float8_e4m3fn)
    scales = torch.rand(1500, 1, device="cuda"), torch.rand(1, 1024, device="cuda")
    assert (
        compare_with_pytorch("scaled_mm", (a, b.t() if transposed else b, *scales, {"out_dtype": BF16})) == []
    )
    assert plans[0].kernel


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes", "device")
def test_last_rows_are_right_past_two_to_the_31_elements():
    tall = torch.zeros(2**19 + 3, 4096, dtype=BF16, device="cuda")
    tall[-3:] = torch.randint(-2, 3, (3, 4096), device="cuda")
    square = torch.randint(-2, 3, (4096, 4096), device="cuda").to(BF16)
    expected = (tall[-3:].float() @ square.float()).to(BF16)
    assert torch.equal(ops.mm(tall, square)[-3:], expected)
    assert torch.equal(ops.mm(tall, square[:, :16])[-3:], expected[:, :16])
    assert torch.equal(ops.mv(tall, square[:, 0])[-3:], expected[:, 0])


def test_warm_call_works_in_a_thread_that_has_not_used_the_gpu(plans):
    a = randn(2048, 2048)
    expected = ops.mm(a, a)
    ops.mm(a, a)  # leaves a free block, so that not even the allocation asks the driver

    def call():
        with kernport.strict():
            return ops.mm(a, a)

    call()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result(), expected)


def test_graph_replays_with_new_values(plans):
    a, b = randn(1001, 1001), randn(1001, 2048)
    ops.mm(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ops.mm(a, b)
    a.normal_()
    graph.replay()
    assert torch.equal(replayed, ops.mm(a, b))
    assert relative_error(replayed, a, b) < 3e-3
