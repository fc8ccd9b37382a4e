"""PyTorch's own samples: all on a GPU, and some in the simulator."""

import pytest
import torch
from conftest import HAS_GPU

import opinfo

pytestmark = pytest.mark.xdist_group("opinfo") if not HAS_GPU else []
# Where these go to the reference, docs/ops.md says so.
DECLINED = (
    "it does not take float64",
    "the target holds no class indices",
    "the linear weight has further dims",
    "it has dropout",
    "the input has no channels",
)


@pytest.mark.parametrize("op", sorted(opinfo.NAMES))
def test_op_matches_pytorchs_own_samples_on_a_kernel(op):
    if not opinfo.infos_of(op):
        pytest.skip(f"torch {torch.__version__} has no samples for it")
    dtype = {only: dtype for dtype, only in opinfo.ONLY_FOR.items()}.get(op, torch.float32)
    step = (
        1
        if HAS_GPU
        else {"vector_norm": 7, "linear_cross_entropy": 7, "vstack": 1, "scaled_mm": 1}.get(op, 2)
    )
    if op == "max_pool2d":  # it has 1,440 samples, and most windows need a binary of their own
        step = 23
    outcomes = opinfo.run_samples(op, "cuda" if HAS_GPU else "cpu", dtype, step)
    assert outcomes[opinfo.KERNEL] > 0
    declined = [how for how in outcomes if how.startswith("reference")]
    assert [how for how in declined if not any(reason in how for reason in DECLINED)] == []
