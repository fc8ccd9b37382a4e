"""Some of PyTorch's own samples of each pointwise and foreach op, through ATen on a bare device."""

import pytest
import torch

import opinfo
import pointwise_opinfo


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_pointwise_ops_match_the_cpu_in_every_form(bare, dtype):
    outcomes = {
        name: pointwise_opinfo.run_samples(info, dtype, "cpu", bare, step=41 if "foreach" in name else 4)
        for name, info in pointwise_opinfo.infos().items()
    }
    assert sum(bool(counts[opinfo.KERNEL]) for counts in outcomes.values()) > 100
