"""mm, addmm, bmm, mv and scaled_mm: their tiles, their vendors' kernels, and hard inputs."""

from math import inf, nan

import pytest
import torch
from conftest import HAS_GPU
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.explanation import explain_on
from kernport.launch.binding import list_bindings, load_nothing
from kernport.specs.precision import allows_tf32
from kernport.testing import observe
from kernport.testing.dry_run import meta

BF16, F32 = torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def planned(chip, op, *args, strict=True):
    with kernport.simulate(chip), kernport.strict(strict):
        return explain_on(torch.device("cpu"), op, *args, load=load_nothing).forward


def launches(plan):
    return [binding.function.fn.__name__ for binding in list_bindings(plan.launch, plan.config)]


def small_integers(*shape, device="cpu", dtype=BF16):
    """Their products sum exactly, in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def test_addmm_uses_every_row_of_a_full_bias(plans, device):
    bias = torch.arange(6.0, device=device).view(3, 2)
    ones = torch.ones(3, 4, device=device), torch.ones(4, 2, device=device)
    assert ops.addmm(bias, *ones, beta=2, alpha=-1).tolist() == [[-4, -2], [0, 2], [4, 6]]
    assert [plan.kernel for plan in plans] == ["addmm_tiled"]


def test_zero_beta_hides_a_nan_in_the_bias_and_zero_alpha_needs_no_kernel(device):
    x = torch.ones(2, 2, device=device)
    assert ops.addmm(x * nan, x, x, beta=0).tolist() == [[2, 2], [2, 2]]
    assert ops.addmm(x, x, x, beta=3, alpha=0).tolist() == [[3, 3], [3, 3]]


def test_half_precision_matmul_accumulates_in_float32(device):
    a = torch.full((1, 3000), 100.0, dtype=torch.float16, device=device)
    b = torch.cat([torch.ones(1500, 1), -torch.ones(1500, 1)]).to(a)
    assert ops.mm(a, b).item() == ops.mv(a, b[:, 0]).item() == 0
    assert ops.mm(a, b.abs(), torch.float32).item() == 300_000


def test_nan_beside_a_slice_does_not_reach_the_result(device):
    wide = torch.full((20, 48), nan, device=device)
    wide[:17, :21] = 1
    a = wide[:17, :21]
    assert ops.mm(a, a.t()).unique().tolist() == [21]
    assert ops.mv(a.t(), wide[:17, 0]).unique().tolist() == [17]


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("mm", [(4, 8), (7, 4)], "4x8 and 7x4"),
        ("bmm", [(2, 4, 8), (3, 8, 4)], r"\[2, 8\]"),
        ("addmm", [(5,), (4, 8), (8, 4)], r"\(5\)"),
        ("mv", [(4, 8), (7,)], "size mismatch"),
    ],
)
def test_wrong_shapes_raise_before_any_launch(plans, device, op, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(*(torch.ones(shape, device=device) for shape in shapes))
    assert plans == []


def test_gradient_of_a_transposed_weight_is_laid_out_like_it(plans, device):
    x, weight = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (5, 6))
    turned = weight.t()
    (gradient,) = torch.autograd.grad(ops.mm(x, turned).sum(), turned)
    assert gradient.stride() == turned.stride()
    assert_close(gradient, x.sum(0)[:, None].expand(8, 6))
    assert [plan.kernel for plan in plans] == ["mm_tiled"] * 3


@pytest.mark.parametrize(
    ("op", "shapes"),
    [("addmm", [(3,), (2, 4), (4, 3)]), ("bmm", [(2, 2, 3), (2, 3, 2)]), ("mv", [(3, 2), (2,)])],
)
def test_second_derivatives_are_right(op, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    keywords = {"alpha": 0.5, "beta": 2} if op == "addmm" else {}
    assert torch.autograd.gradgradcheck(lambda *inputs: getattr(ops, op)(*inputs, **keywords), inputs)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_hoppers_tma_gemm_is_exact_in_every_layout_with_ragged_edges(layout):
    a, b = small_integers(3, 136, 72), small_integers(3, 72, 200)
    a, b = (x.mT.contiguous().mT if letter == "t" else x for x, letter in zip((a, b), layout, strict=True))
    with kernport.simulate("h100", cores=2), kernport.strict(), observe() as plans:
        actual = ops.bmm(a, b, F32)
    assert (plans[0].kernel, plans[0].grids) == ("bmm_persistent", ((2,),))
    assert torch.equal(actual, a.float() @ b.float())


def test_unaligned_operands_are_packed_once_and_padding_stays_out_of_the_result():
    a, b = small_integers(2, 257, 35), small_integers(35, 259).expand(2, -1, -1)
    a[1, 256, 34] = inf
    with kernport.simulate("h100", cores=2), kernport.strict(), observe() as plans:
        actual = ops.bmm(a, b, F32)
    assert sorted(launches(plans[0])) == ["matmul_kernel", "pack", "pack"]
    assert_close(actual, a.float() @ b.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chip", ["h100", "mi300x", "mlu590", "ascend910b"])
def test_small_output_uses_split_k_and_a_large_one_does_not(chip):
    few, many = (planned(chip, "mm", meta((n, 65536), BF16), meta((65536, n), BF16)) for n in (64, 4096))
    assert launches(few) == ["matmul_kernel", "reduce_split_k"]
    assert few.launch.cores / 2 < few.grids[0][0] <= few.launch.cores
    assert many.config.meta["PARTS"] == 1


def test_new_lengths_share_a_handful_of_binaries():
    variants = set()
    for rows in range(65, 129):
        plan = planned("h100", "mm", meta((rows, 1024), BF16), meta((1024, 1024), BF16))
        variants.add((plan.kernel, plan.config, rows % 16 == 0))
    assert len(variants) <= 6


@pytest.mark.parametrize(("chip", "programs"), [("mlu590", 48), ("ascend910b", 24)])
def test_scratchpad_chip_fills_its_memory_with_one_program_per_matrix_core(chip, programs):
    plan = planned(chip, "mm", meta((8192, 8192), BF16), meta((8192, 8192), BF16))
    budget = plan.launch.profile.budget_bytes
    assert budget / 2 < plan.launch.on_chip_bytes(plan.config) <= budget
    assert min(plan.launch.tile(plan.config)) >= 128
    assert plan.grids == ((programs,),)


def test_smaller_scratchpad_gets_a_smaller_tile_that_a_dot_still_takes():
    a, b = small_integers(40, 50), small_integers(50, 70)
    with kernport.simulate("mlu590", cores=1, on_chip_bytes=6000), kernport.strict(), observe() as plans:
        assert torch.equal(ops.mm(a, b, F32), a.float() @ b.float())
    assert plans[0].launch.tile(plans[0].config) == (16, 16)


@pytest.mark.parametrize(
    ("chip", "chiplets", "options"),
    [
        ("mi300x", 8, {"matrix_instr_nonkdim": 16, "kpack": 2}),
        ("mi355x", 8, {"matrix_instr_nonkdim": 16}),
        ("rx7900xtx", 1, {}),
    ],
)
def test_rocm_orders_tiles_by_chiplet_with_the_mfma_options_that_the_gpu_has(chip, chiplets, options):
    plan = planned(chip, "mm", meta((4096, 4096), BF16), meta((4096, 4096), BF16))
    (binding,) = list_bindings(plan.launch, plan.config)
    assert (plan.kernel, binding.scalars["CHIPLETS"], plan.config.options) == (
        "mm_chiplets",
        chiplets,
        options,
    )


@pytest.mark.parametrize("batches", [3, 8, 21])
def test_chiplet_order_reaches_every_tile_once(batches):
    a, b = small_integers(batches, 4, 8), small_integers(batches, 8, 4)
    with kernport.simulate("mi300x"), kernport.strict():
        assert torch.equal(ops.bmm(a, b), a @ b)


@pytest.mark.parametrize(("setting", "allowed"), [("highest", False), ("high", True), ("medium", True)])
def test_float32_precision_setting_is_read_on_each_call(setting, allowed):
    torch.set_float32_matmul_precision(setting)
    try:
        assert allows_tf32(meta((1,), F32), "matmul") == allowed
        assert not allows_tf32(torch.ones(1), "matmul")
        calls = [planned(chip, "mm", meta((64, 64), F32), meta((64, 64), F32)) for chip in ("h100", "mi250x")]
    finally:
        torch.set_float32_matmul_precision("highest")
    used = [list_bindings(plan.launch, plan.config)[0].scalars["PRECISION"] for plan in calls]
    assert used == ["tf32" if allowed else "stepwise", "stepwise"]


@pytest.mark.parametrize(
    ("chip", "dtype"), [("h100", E5M2), ("mi300x", torch.float8_e4m3fnuz), ("mi355x", E4M3)]
)
def test_scaled_mm_takes_each_devices_own_fp8(chip, dtype):
    a, b = small_integers(5, 40, dtype=dtype), small_integers(40, 7, dtype=dtype)
    rows, columns = 2.0 ** torch.arange(5)[:, None], 0.5 ** torch.arange(7)[None, :]
    with kernport.simulate(chip), kernport.strict():
        actual = ops.scaled_mm(a, b, rows, columns, out_dtype=F32)
    assert torch.equal(actual, (rows * a.float()) @ (b.float() * columns))


@pytest.mark.parametrize("chip", ["a100", "mi300x", "mlu590", "ascend910b"])
def test_fp8_that_a_device_lacks_goes_to_the_reference_with_the_reason(chip):
    x, one = torch.ones(2, 2).to(E4M3), torch.ones(())
    with kernport.simulate(chip):
        assert ops.scaled_mm(x, x, one, one, out_dtype=F32).tolist() == [[2, 2], [2, 2]]
        with kernport.strict(), pytest.raises(kernport.NoKernelError, match=f"{chip} has no float8_e4m3fn"):
            ops.scaled_mm(x, x, one, one)


def test_fp8_result_saturates_and_keeps_a_nan(plans, device):
    a = torch.tensor([[400.0, 400], [-400, -400], [nan, 1]], device=device).to(E4M3)
    b, one = torch.ones(2, 1, device=device).to(E5M2), torch.ones((), device=device)
    assert str(ops.scaled_mm(a, b, one, one).float().flatten().tolist()) == "[448.0, -448.0, nan]"
    assert plans[0].kernel == "scaled_mm_tiled"


@pytest.mark.skipif(HAS_GPU, reason="it compares with PyTorch's CPU kernel")
def test_enable_sends_scaled_mm_to_the_kernel(plans):
    a, b, scale = small_integers(4, 32, dtype=E4M3), small_integers(16, 32, dtype=E4M3).t(), torch.tensor(0.5)
    expected = torch._scaled_mm(a, b, scale, scale, out_dtype=BF16)
    with kernport.enable("scaled_mm"):
        assert torch.equal(torch._scaled_mm(a, b, scale, scale, out_dtype=BF16), expected)
    assert [plan.kernel for plan in plans] == ["scaled_mm_tiled"]
