"""Each portable schedule runs, and is right on devices unlike NVIDIA's and at any strides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernport
from fakes import VENDOR
from kernport.launch.binding import Binder
from kernport.records import FLOAT_DTYPES
from kernport.testing import compare_with_pytorch, observe


@pytest.mark.parametrize(
    ("schedule", "shape", "dim"),
    [
        ("multi_row", (70, 50), 1),
        ("multi_row", (3, 50, 70), 1),
        ("single_row", (5, 3000), 1),
        ("looped", (5, 9000), 1),
        ("looped", (3, 700, 40), 1),
        ("split", (2, 20000), 1),
        ("split", (3000, 5), 0),
    ],
)
@pytest.mark.parametrize("limits", [{}, {"max_grid": (2, 1, 1)}, {"max_programs": 3}], ids=str)
@pytest.mark.triton32
def test_schedule_runs_within_the_grid_and_matches_pytorch(install, op, schedule, shape, dim, limits):
    install("acme", VENDOR)
    with kernport.simulate("chip", **limits), kernport.strict(), observe() as plans:
        assert compare_with_pytorch(op, (torch.randn(shape), dim)) == []
    assert {plan.kernel for plan in plans} == {f"{op}_{schedule}", f"{op}_backward_{schedule}"}
    if limits:
        assert max(grid[0] for plan in plans for grid in plan.grids) <= 3


@st.composite
def strided_calls(draw):
    """A random permutation of a tensor, with some dims sliced, stepped or broadcast."""
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=4))
    dim = draw(st.integers(0, len(shape) - 1))
    shape[dim] = draw(st.sampled_from([1, 2, 15, 16, 33, 250, 600, 1025] if len(shape) < 3 else [1, 9, 40]))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    starts = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    stored = [starts[axis] + shape[axis] * steps[axis] for axis in order]
    x = torch.randn(stored, generator=torch.Generator().manual_seed(0)).to(
        draw(st.sampled_from(FLOAT_DTYPES))
    )
    x = x.permute([order.index(axis) for axis in range(len(shape))])
    x = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    if draw(st.booleans()) and dim:
        x = x[:1].expand(shape)
    return x, dim, draw(st.sampled_from([None, None, torch.float32]))


@pytest.mark.triton32
@settings(max_examples=40)
@given(call=strided_calls(), on_chip=st.sampled_from([2048, 65536]), cores=st.sampled_from([1, 16]))
def test_any_strides_match_pytorch_on_any_chip(install, op, call, on_chip, cores):
    if not any(backend.name == "acme" for backend in kernport.list_backends()):
        install("acme", VENDOR)
    with kernport.simulate("chip", on_chip_bytes=on_chip, cores=cores), kernport.strict():
        assert compare_with_pytorch(op, call) == []


@pytest.mark.triton32
@settings(max_examples=40)
@given(
    call=strided_calls(), nram=st.sampled_from([600, 4096, 30000, 524288]), cores=st.sampled_from([1, 3, 8])
)
def test_any_strides_match_pytorch_on_any_mlu(op, call, nram, cores):
    with kernport.simulate("mlu590", on_chip_bytes=nram, cores=cores), kernport.strict():
        assert compare_with_pytorch(op, call) == []


@settings(max_examples=40)
@given(call=strided_calls())
def test_any_strides_match_pytorch_on_cuda(device, op, call):
    x, *options = call
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    assert (
        compare_with_pytorch(op, (storage.as_strided(x.shape, x.stride(), x.storage_offset()), *options))
        == []
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "needs_scratch"),
    [
        ((2, 36864), torch.bfloat16, False),
        ((2, 36901), torch.float32, False),
        ((2, 36901), torch.bfloat16, True),  # every other row starts halfway through a slot
        ((2, 36866), torch.bfloat16, True),  # the last split is two elements
    ],
)
def test_split_keeps_its_partials_in_the_output_where_they_fit(
    plans, device, monkeypatch, shape, dtype, needs_scratch
):
    allocated, allocator = [], Binder.allocator

    def watched(binder, layout):
        return lambda: allocated.append(layout) or allocator(binder, layout)()

    monkeypatch.setattr(Binder, "allocator", watched)
    assert compare_with_pytorch("log_softmax", (torch.randn(shape, dtype=dtype, device=device), -1)) == []
    assert plans[0].kernel == "log_softmax_split"
    assert bool(allocated) == needs_scratch
