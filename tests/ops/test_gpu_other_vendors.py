"""The ROCm, MLU and Ascend kernels, compiled for an NVIDIA GPU and run there.

That shows nothing of their own hardware, but it does show them as real parallel code, at sizes that the
interpreter cannot reach.
"""

import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.testing import compare_with_pytorch, observe
from kernport.testing.conformance import cases, run_case, unreached_kernels
from kernport.testing.targets import Target

pytestmark = pytest.mark.gpu

MODES = runpy.run_path(Path(__file__).parents[2] / "plugins/mlu/tests/tile_modes.py")["MODES"]
BORROWER = """
from dataclasses import replace
from kernport_cuda.devices import read_profile
from kernport_{vendor} import kernport_kernels, kernport_num_warps, kernport_prune_configs

@hookimpl
def kernport_match_device(device):
    return replace(read_profile(device), **{limits}) if device.type == "cuda" else None
"""
# One warp stands for an MLU's core, so its tiles must be small.
LIMITS = {"rocm": {}, "mlu": {"on_chip_bytes": 32768, "register_bytes": 0, "cores": 4}}
LIMITS["ascend"] = {**LIMITS["mlu"], "any_masks": False}


@pytest.mark.parametrize("vendor", LIMITS)
def test_samples_pass_on_the_vendors_own_kernels(install, op, vendor):
    install("borrower", BORROWER.format(vendor=vendor, limits=LIMITS[vendor]), priority=1)
    target = Target(backend="borrower", device=torch.device("cuda"), limits={"cores": 4})
    outcomes = [run_case(case) for case in cases(target, op) if case.dtype == torch.bfloat16]
    assert [(str(o.case), o.problems) for o in outcomes if o.status != "passed"] == []
    own = {kernel.name for kernel in kernport.get_op(op).kernels if kernel.backend == vendor and kernel.own}
    assert len(own & {kernel for outcome in outcomes for kernel in outcome.kernels}) >= 2


@pytest.mark.parametrize(
    ("vendor", "op"),
    [
        *(("mlu", op) for op in ("layer_norm", "add_rms_norm", "cross_entropy")),
        *(("ascend", op) for op in ("cross_entropy", "jsd", "linear_jsd")),
        ("rocm", "mm"),
    ],
)
def test_samples_pass_on_the_vendors_other_kernels(install, vendor, op):
    install("borrower", BORROWER.format(vendor=vendor, limits=LIMITS[vendor]), priority=1)
    target = Target(backend="borrower", device=torch.device("cuda"))
    outcomes = [run_case(case) for case in cases(target, op) if case.dtype == torch.bfloat16]
    assert [(str(o.case), o.problems) for o in outcomes if o.status != "passed"] == []
    assert unreached_kernels(outcomes) == []


@pytest.mark.parametrize(("mode", "shape"), MODES)
def test_every_mlu_tile_mode_matches_pytorch(install, op, mode, shape):
    install("borrower", BORROWER.format(vendor="mlu", limits=LIMITS["mlu"]), priority=1)
    with kernport.strict(), observe() as plans:
        assert compare_with_pytorch(op, (3 * torch.randn(shape, device="cuda") - 50, 1)) == []
    assert {plan.kernel for plan in plans} == {f"{op}_{mode}", f"{op}_backward_{mode}"}


@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
@pytest.mark.parametrize(
    ("vendor", "schedule", "shape"),
    [
        ("rocm", "waves", (524289, 4096)),
        ("ascend", "core_share", (524289, 4096)),
        ("mlu", "inner_row_loop", (2**22 + 1, 512)),
        ("mlu", "inner_column_loop", (524289, 4096)),
        ("mlu", "non_inner_column_loop", (4097, 512, 1024)),
        ("mlu", "partials", (1025, 2**21)),
    ],
)
def test_last_row_is_right_beyond_2_to_the_31_elements(install, vendor, schedule, shape):
    install("borrower", BORROWER.format(vendor=vendor, limits=LIMITS[vendor] | {"cores": 2048}), priority=1)
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with kernport.strict(), observe() as plans:
        y = kernport.ops.log_softmax(x, 1)
        (gradient,) = torch.autograd.grad(y, x, x.detach())
    last_x, last_y = x.detach()[-1:].float(), y.detach()[-1:].float()
    assert_close(y[-1:], last_x.log_softmax(1).bfloat16())
    assert_close(gradient[-1:], (last_x - last_y.exp() * last_x.sum(1, keepdim=True)).bfloat16())
    assert [plan.kernel for plan in plans] == [f"log_softmax_{schedule}", f"log_softmax_backward_{schedule}"]
