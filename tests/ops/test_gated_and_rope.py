"""The MLP activations and the rotations, beyond their conformance samples."""

import pytest
import torch
from torch.testing import assert_close

import kernport
from kernport.ops import geglu, mlp_activation, rope, rotary_embedding, swiglu


def test_activations_have_their_known_values(device):
    gate, up = torch.tensor([1.0, -2], device=device), torch.tensor([2.0, 1], device=device)
    assert swiglu(gate, up).tolist() == pytest.approx([1.4621172, -0.2384058])
    assert geglu(gate, up).tolist() == pytest.approx([1.6823840, -0.0454023], rel=1e-5)
    assert geglu(gate, up, "none").tolist() == pytest.approx([1.6826895, -0.0455003], rel=1e-5)


def test_halves_of_a_projection_are_read_in_place_and_one_tensor_may_be_both(plans, device):
    gate, up = torch.randn(2, 5, 64, device=device).chunk(2, -1)
    for _ in range(2):
        assert_close(swiglu(gate, gate), gate.sigmoid() * gate * gate)
        assert_close(swiglu(gate, up), gate.sigmoid() * gate * up)
    assert {plan.problem.copied for plan in plans} == {()}


def test_rope_rotates_each_pair_by_the_angle_of_its_position(device):
    q, k = torch.randn(2, 4, 3, 10, device=device), torch.randn(2, 1, 3, 10, device=device)
    positions = torch.tensor([[0, 1, 2], [70, 5, 900]], device=device)
    angles = positions[..., None] * 100.0 ** -torch.linspace(0, 0.8, 5, device=device)
    doubled = torch.cat([angles, angles], -1)
    for rotated, x in zip(rope(q, k, doubled.cos(), doubled.sin()), (q, k), strict=True):
        expected = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
        assert_close(rotated, torch.cat([expected.real, expected.imag], -1))


def test_rope_keeps_a_projections_layout_both_ways(device):
    projected = torch.randn(2, 5, 4, 8, device=device, requires_grad=True)
    q, _ = rope(
        projected.transpose(1, 2),
        torch.randn(2, 1, 5, 8, device=device),
        *torch.randn(2, 5, 8, device=device),
    )
    (gradient,) = torch.autograd.grad(q, projected, torch.ones(q.shape, device=device))
    assert (q.transpose(1, 2).is_contiguous(), gradient.is_contiguous()) == (True, True)


def test_learned_tables_get_their_gradient_from_the_reference(device):
    q, cos = torch.randn(1, 1, 3, 4, device=device), torch.ones(3, 4, device=device, requires_grad=True)
    with pytest.raises(kernport.NoKernelError, match="cos or sin requires a gradient"):
        rope(q, q, cos, cos * 0)
    with kernport.strict(False):
        rope(q, q, cos, torch.zeros_like(cos))[0].sum().backward()
    assert_close(cos.grad, q[0, 0])


def test_heads_that_are_broadcast_get_a_contiguous_result(device):
    q, table = torch.randn(2, 1, 5, 8, device=device).expand(2, 3, 5, 8), torch.randn(5, 8, device=device)
    assert [result.is_contiguous() for result in rope(q, q, table, table)] == [True, True]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [("halves", [-3, -4, 1, 2, 5]), ("interleaved", [-2, 1, -4, 3, 5]), ("deinterleaved", [-2, -4, 1, 3, 5])],
)
@pytest.mark.parametrize("per_pair", [False, True])
def test_quarter_turn_shows_each_pairing_and_leaves_the_rest_of_the_head(device, pairs, per_pair, expected):
    q, sin = torch.arange(1.0, 6, device=device).view(1, 1, 1, 5), torch.ones(1, 4 >> per_pair, device=device)
    (rotated,) = rotary_embedding(q, None, 0 * sin, sin, pairs=pairs, per_pair=per_pair)
    assert rotated.flatten().tolist() == expected


def test_contiguous_result_still_gives_its_gradient_the_projections_layout(device):
    q, table = torch.randn(2, 5, 4, 8, device=device, requires_grad=True), torch.randn(5, 4, device=device)
    (rotated,) = rotary_embedding(q.transpose(1, 2), None, table, table, contiguous=True)
    (gradient,) = torch.autograd.grad(rotated, q, torch.ones_like(rotated))
    assert (rotated.is_contiguous(), gradient.is_contiguous()) == (True, True)


def test_activation_of_one_projection_has_its_known_values(device):
    x = torch.tensor([1.0, -2, 2, 1], device=device)
    assert mlp_activation(x, "squared_relu").tolist() == [1, 0, 4, 1]
    assert mlp_activation(x[:2], "quick_gelu").tolist() == pytest.approx([0.8457958, -0.0643414], rel=1e-5)
    assert mlp_activation(x, "silu", gated=True).tolist() == pytest.approx([1.4621172, -0.2384058])
