"""What the scans promise beyond their samples."""

import pytest
import torch

import kernport
from kernport import ops
from kernport.testing import observe


@pytest.fixture(params=[("h100", "cumsum_look_back"), ("mi300x", "cumsum_split")], ids=lambda pair: pair[0])
def long_rows(request):
    """The kernel that takes a few long rows, on a simulated chip."""
    chip, kernel = request.param
    with kernport.simulate(chip):
        yield kernel


def test_look_back_carries_across_groups_of_blocks(device):
    x = torch.randint(-(2**62), 2**62, (260 * 2048 + 3,), device=device)
    with kernport.strict():
        assert torch.equal(ops.cumsum(x, 0), x.cumsum(0))


def test_small_terms_survive_a_large_carry(device):
    """Each block of the tail adds less than half an ulp of the first term."""
    x = torch.full((8 * 4096,), 2.0**-13, device=device)
    x[0] = 2**24
    with kernport.strict():
        assert ops.cumsum(x, 0)[-1].item() == 2**24 + 4


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integers_are_exact_and_wrap_across_chunks(long_rows, dtype):
    x = torch.randint(-(2**62), 2**62, (2, 70_000))
    with kernport.strict(), observe() as plans:
        assert torch.equal(ops.cumsum(x, 1, dtype=dtype), x.cumsum(1, dtype=dtype))
    assert [plan.kernel for plan in plans] == [long_rows]


def test_input_is_cast_before_it_is_summed(device):
    x = torch.tensor([0.75, 0.75, -1.5, 257.0], device=device)
    with kernport.strict():
        assert ops.cumsum(x, 0, dtype=torch.int32).tolist() == [0, 0, -1, 256]


def test_infinity_reaches_later_chunks_and_no_earlier_element(long_rows):
    x = torch.ones(70_000)
    x[5000], x[60_000] = torch.inf, -torch.inf
    with kernport.strict():
        torch.testing.assert_close(ops.cumsum(x, 0), x.cumsum(0), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_gradient_of_cumprod_is_pytorchs_with_any_number_of_zeros(device, dim):
    x = torch.tensor(
        [[2.0, 3, 4, 5], [2, 0, 4, 5], [0, 3, 0, 5], [2, 3, 0, 0], [0, 0, 0, 0]], requires_grad=True
    )
    upstream = torch.arange(1.0, 21).view(5, 4)
    ours = torch.autograd.grad(kernport.ops.cumprod(x.to(device), dim), x, upstream.to(device))
    torch.testing.assert_close(ours, torch.autograd.grad(x.cumprod(dim), x, upstream))
