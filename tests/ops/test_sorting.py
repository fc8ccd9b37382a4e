"""What sort and topk promise beyond their samples."""

import math

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport import Config, ops
from kernport.backends import caches
from kernport.backends.scope import scoped
from kernport.kernels.sorting.radix import count_digits
from kernport.planning.candidates import on_trial
from kernport.specs.walks import REAL_DTYPES
from kernport.testing import observe


def bits(x):
    return x.view({2: torch.int16, 4: torch.int32}[x.itemsize]) if x.is_floating_point() else x


def any_bits(dtype, *shape):
    """Every exponent and many NaNs. Half of the elements repeat a few values: zeros and the limits."""
    raw = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    if dtype == torch.bool:
        return raw > 127
    if dtype.is_floating_point:
        few = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan], dtype=dtype)
    else:
        few = torch.tensor([0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    return raw.view(dtype).where(torch.rand(shape) < 0.5, few[torch.randint(len(few), shape)])


def check(x, device, descending, k=None, dim=-1, block=None):
    """Against the CPU's stable sort, bit for bit. Gives the kernel that ran."""
    names = ("sort_merged", "topk_merged", "topk_filtered") if block else ()
    with observe() as plans, on_trial({name: [Config(meta={"BLOCK": block})] for name in names}):
        given = x.to(device)
        result = ops.sort(given, dim, descending) if k is None else ops.topk(given, k, dim, descending)
    expected = torch.sort(x, dim=dim, descending=descending, stable=True).indices
    expected = expected.narrow(dim, 0, k or x.shape[dim])
    assert torch.equal(result.indices.cpu(), expected)
    assert torch.equal(bits(result.values.cpu()), bits(x).gather(dim, expected))
    return plans[-1].kernel


@pytest.fixture(params=["shared", "portable"])
def _either_count(request, monkeypatch):
    """NVIDIA's count of digits, and then the portable one that it would hide."""
    if request.param == "portable":
        monkeypatch.setattr("kernport_cuda.radix.CountedInShared.count_digits", count_digits)
    caches.clear()
    yield
    caches.clear()


@pytest.mark.usefixtures("_either_count")
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_every_schedule_is_stable_and_keeps_the_bits(device, dtype):
    x = any_bits(dtype, 1100)
    for descending in False, True:
        assert check(x, device, descending) == "sort_merged"
        if dtype.itemsize <= 2:
            with scoped(limits={"cores": 1}):
                assert check(x, device, descending) == "sort_radix"
        if dtype != torch.bool:
            assert check(x, device, descending, k=40) == "topk_filtered"


@pytest.mark.usefixtures("_either_count")
@pytest.mark.parametrize(("dtype", "descending"), [(torch.float32, True), (torch.int32, False)], ids=str)
def test_radix_sort_of_four_bytes(device, dtype, descending):
    with scoped(limits={"cores": 1}):
        assert check(any_bits(dtype, 16_400), device, descending) == "sort_radix"


def test_radix_sort_without_atomics():
    with kernport.simulate("mi300x", cores=1), kernport.strict():
        assert check(any_bits(torch.bfloat16, 2, 4200), "cpu", False) == "sort_radix"


@pytest.mark.usefixtures("_either_count")
@pytest.mark.parametrize(("k", "kernel"), [(None, "sort_radix"), (5, "topk_filtered"), (900, "topk_radix")])
def test_long_rows_along_a_middle_dim(device, k, kernel):
    with scoped(limits={"cores": 1}):
        assert check(any_bits(torch.bfloat16, 2, 1100, 2), device, True, k, dim=1) == kernel


def test_many_of_many_along_a_middle_dim_are_merged(device):
    assert check(any_bits(torch.bfloat16, 2, 1100, 2), device, True, 900, dim=1) == "topk_merged"


@pytest.mark.parametrize("dtype", [dtype for dtype in REAL_DTYPES if dtype.itemsize in (2, 4)], ids=str)
@pytest.mark.parametrize(("k", "descending"), [(300, True), (2000, False)])
def test_radix_select_is_stable_and_keeps_the_bits(device, dtype, k, descending):
    with scoped(limits={"cores": 1, "cache_bytes": 0}):
        assert check(any_bits(dtype, 8200, 2), device, descending, k, dim=0) == "topk_selected"


@pytest.mark.parametrize("threshold", [-(2**31), -1, 0, 0x00FF00FF, 0x7F00FF00, 2**31 - 1], ids=hex)
def test_radix_select_of_a_key_with_outer_digits(device, threshold):
    """Those digits' counts include other keys, as does the row's padding."""
    x = (threshold + torch.tensor([0] * 60 + [-1, 1, 256, -256, 2**16, -(2**16), 2**24, -(2**24)])).int()
    with scoped(limits={"cores": 1, "cache_bytes": 0}):
        assert check(x[torch.randint(len(x), (17_500,))], device, False, 2500) == "topk_selected"


def test_radix_select_without_atomics():
    with kernport.simulate("mi300x", cores=1, cache_bytes=0), kernport.strict():
        assert check(any_bits(torch.float32, 2, 8200), "cpu", True, 900) == "topk_selected"


@pytest.mark.parametrize("k", [1, 16, 17, 33, 150])
def test_merges_of_truncated_runs_find_the_best(device, k):
    assert check(torch.randn(150).round(decimals=1), device, True, k, block=16) == "topk_merged"


@pytest.mark.parametrize("k", [None, 3])
def test_half_precision_columns_outgrow_16_bits(device, k):
    x = torch.randn(70_000).bfloat16()
    x[[5, 65_541, 69_999]] = 9
    assert check(x, device, True, k, block=8192) == ("topk_filtered" if k else "sort_merged")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_floats_with_their_columns_apart_as_in_rows_past_2_to_the_31(device, monkeypatch, dtype):
    monkeypatch.setattr("kernport.kernels.sorting.schedules._is_paired", lambda launch: True)
    assert check(any_bits(dtype, 100), device, True, block=32) == "sort_merged"


def test_the_best_may_all_lie_in_the_last_partial_chunk(device):
    assert check(torch.arange(1003.0), device, True, k=20) == "topk_filtered"


@pytest.mark.parametrize("bare", ["mlu590", "h100"], indirect=True)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sort(),
        lambda x: x.permute(2, 0, 1)[::2].sort(dim=1, descending=True, stable=True),
        lambda x: [x.argsort(1), x.mT.argsort(stable=True), x.msort()],
        lambda x: [*x.topk(2), *x.mT.topk(2, 1, False), *x.topk(0), *x[:0].topk(2), *x[0, 0, 0].topk(1)],
        lambda x: torch.sort(x.detach(), out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))),
        lambda x: torch.topk(x.detach(), 2, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))),
    ],
    ids=["sort", "permuted", "composites", "topk", "sort out", "topk out"],
)
def test_torchs_own_calls_work_on_a_bare_device(bare, call):
    def results(x):
        found = list(call(x.requires_grad_()))
        loss = [(y * y).sum() for y in found if y.requires_grad and y.numel()]
        return found, torch.autograd.grad(loss, x) if loss else ()

    x = torch.randn(3, 4, 5)
    expected = results(x.clone())
    with kernport.enable(), observe() as plans:
        actual = results(x.to(bare))
        assert [y.stride() for y in actual[0]] == [y.stride() for y in expected[0]]
        actual = [[y.detach().cpu() for y in part] for part in actual]
    assert {plan.op for plan in plans if plan.kernel} & {"sort", "topk"}
    assert_close(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(90, 50257), (4_500_007,)])
def test_large_radix_selects_match_the_cpu(device, shape, dtype):
    with scoped(limits={"cache_bytes": 0}):
        assert check(any_bits(dtype, *shape), device, True, shape[-1] // 5) == "topk_selected"


@pytest.mark.gpu
@pytest.mark.usefixtures("_either_count")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize(
    "shape", [(5001, 60), (700, 1000), (300, 4000), (9, 50257), (3, 151936), (3_000_017,)]
)
def test_large_sorts_match_the_cpu(device, shape, dtype):
    x = any_bits(dtype, *shape)
    for descending, k in (False, None), (True, 8), (False, min(1000, shape[-1])), (True, shape[-1] // 5):
        check(x, device, descending, k)
