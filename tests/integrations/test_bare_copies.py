"""Copies on, to and from a bare device."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

from bare_calls import values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.bool])
@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[:, ::2], lambda x: x[0].expand(2, 4), lambda x: x[1, 1]]
)
def test_a_copy_takes_any_strides_in_each_direction(served, dtype, view):
    x = values(3, 4).relu().to(dtype)
    assert_close(view(x).to(served).cpu(), view(x))
    assert_close(view(x.to(served)).cpu(), view(x))
    assert_close(view(x.to(served)).contiguous().cpu(), view(x))


def test_a_transfer_casts_and_broadcasts(served):
    def fill(target, source):
        target[:, ::2] = source[0, :2]
        target[1].copy_(source[2, 3])
        return target.to("cpu", torch.float64)

    x = values(3, 4)
    expected = fill(torch.zeros(3, 4).half(), x)
    assert_close(fill(torch.zeros(3, 4).half().to(served), x.double()), expected)
    assert_close(fill(torch.zeros(3, 4).half(), x.to(served)), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transfer_needs_no_pinned_memory(served, workers):
    x = values(4, 2)
    loader = torch.utils.data.DataLoader(x, batch_size=2, pin_memory=True, num_workers=workers)
    batches = [batch.to(served, non_blocking=True) for batch in loader]
    assert_close(torch.cat(batches).to("cpu", non_blocking=True), x)


def test_a_lazy_negation_or_conjugation_is_copied(served):
    x = torch.view_as_complex(values(3, 2))
    assert_close(x.to(served).conj().cpu(), x.conj())
    assert_close(x.conj().imag.to(served).cpu(), -x.imag)
    assert_close(x.to(served).conj().imag.clone().cpu(), -x.imag)


def test_a_tensor_is_printed_compared_and_saved(served):
    x, file = torch.tensor([[1.5, -2.0], [0.0, 4.0]]).to(served).t(), io.BytesIO()
    assert str(x) == str(x.cpu()).replace(")", f", device='{served}')")
    torch.save(x, file)
    file.seek(0)
    assert torch.equal(torch.load(file), x)
    assert torch.equal(copy.deepcopy(x), x)
    assert not torch.equal(x, x.t())
    assert x.tolist() == [[1.5, 0.0], [-2.0, 4.0]]
