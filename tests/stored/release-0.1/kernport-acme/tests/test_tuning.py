import pytest
import torch

import kernport


def plan_for(width):
    with kernport.simulate("acme-example"):
        return kernport.explain("softmax", torch.empty(64, width), -1)


@pytest.mark.parametrize(("width", "rows"), [(100, 32), (4096, 4), (16384, 1)])
def test_wider_rows_get_the_first_of_the_tables_tiles_that_fits(width, rows):
    plan = plan_for(width)
    assert (plan.kernel, plan.config.meta["BLOCK_ROWS"]) == ("softmax_whole_rows", rows)


def test_row_that_does_not_fit_on_chip_goes_to_a_portable_kernel():
    assert plan_for(100_000).kernel == "softmax_looped"


def test_warps_grow_with_the_tile_up_to_the_devices_limit():
    assert [plan_for(width).config.num_warps for width in (8, 64, 16384)] == [1, 4, 16]
