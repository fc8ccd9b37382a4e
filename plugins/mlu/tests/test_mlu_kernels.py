"""Each of the MLU's tile modes runs and matches PyTorch, also on what has broken other MLU kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernport
from kernport.launch.binding import list_bindings
from kernport.records import FLOAT_DTYPES
from kernport.testing import compare_with_pytorch, observe
from kernport.testing.dry_run import planned
from tile_modes import MODES

pytestmark = pytest.mark.triton32

every_mode = pytest.mark.parametrize(("mode", "shape"), MODES)


@pytest.fixture
def plans():
    with kernport.simulate("mlu590", cores=4, on_chip_bytes=32768), kernport.strict(), observe() as plans:
        yield plans


def ran(plans):
    return {plan.kernel.removeprefix(f"{plan.op}_").removeprefix("backward_") for plan in plans}


@every_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mode_runs_forward_and_backward_and_matches_pytorch(plans, op, dtype, mode, shape):
    # All negative: a column that was loaded as 0 rather than masked would be the maximum.
    assert compare_with_pytorch(op, (3 * torch.randn(shape, dtype=dtype) - 50, 1)) == []
    assert (ran(plans), {plan.backward for plan in plans}) == ({mode}, {False, True})


@every_mode
def test_log_softmax_does_not_take_the_log_of_an_underflow(plans, mode, shape):
    x = torch.full(shape, -1e4)
    x[:, 1], x[:, -1] = -200, 0
    assert torch.equal(kernport.ops.log_softmax(x, 1), x)
    assert ran(plans) == {mode}


@pytest.mark.parametrize("upstream", ["strided", "broadcast"])
@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x[::2, 3:5000], lambda x: x[:1].expand(2, -1)]
)
def test_partials_follow_the_strides(plans, op, view, upstream):
    assert compare_with_pytorch(op, (view(torch.randn(3, 5003)), 1), upstream) == []
    assert ran(plans) == {"partials"}


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 1500))
    | st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(2, 150)),
    dtype=st.sampled_from(FLOAT_DTYPES),
    cores=st.integers(1, 12),
    nram=st.integers(2**13, 2**17),
)
def test_any_shape_matches_pytorch_on_any_cores_and_nram(op, shape, dtype, cores, nram):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    with kernport.simulate("mlu590", cores=cores, on_chip_bytes=nram), kernport.strict():
        assert compare_with_pytorch(op, (x, 1)) == []


@pytest.mark.parametrize("shape", [(48 * 33, 256), (4096, 1000), (2**20, 2), (7, 300, 5000)])
def test_no_core_gets_much_more_than_its_share_of_rows(shape):
    plan = planned("mlu590", shape, 1).forward
    (binding,) = list_bindings(plan.launch, plan.config)
    busiest = kernport.ceil_div(binding.scalars["n_tiles"], 48) * binding.scalars["tile_rows"]
    assert busiest <= 1.06 * plan.launch.sizes["groups"] * plan.launch.sizes["rows"] / 48


def test_small_batches_share_one_config_and_wake_few_cores():
    plans = [planned("mlu590", (rows, 100)).forward for rows in (1, 7, 33, 500)]
    assert len({plan.config for plan in plans}) == 1
    assert [plan.grids[0][0] for plan in plans] == [1, 1, 2, 16]


@pytest.mark.parametrize("rows", [1, 8, 32, 47])
def test_fewer_rows_than_cores_keep_every_core_busy(rows):
    explanation = planned("mlu590", (rows, 262144))
    assert (explanation.kernel, explanation.forward.grids) == ("log_softmax_partials", ((48,), (48,)))
