"""What cat, pad and flip promise beyond their samples, and what they serve on a bare device."""

from math import copysign

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.launch.binding import integer_kind, list_bindings
from kernport.testing import observe

EXACTLY = {"rtol": 0, "atol": 0, "check_stride": True}


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def test_ragged_pieces_share_a_few_launches():
    pieces = [torch.randn(2, 1 + number % 3) for number in range(131)]
    with kernport.simulate("h100"), observe() as plans:
        assert_close(ops.cat(pieces, 1), torch.cat(pieces, 1), **EXACTLY)
    assert [len(plan.grids) for plan in plans] == [3]


def test_growing_cache_keeps_one_binary():
    def binary(length):
        cache, token = torch.empty(2, 8, length, 128), torch.empty(2, 1, 8, 128).transpose(1, 2)
        with kernport.simulate("h100"):
            plan = kernport.explain("cat", [cache, token], 2).forward
        (binding,) = list_bindings(plan.launch, plan.config)
        varying = binding.function.do_not_specialize
        kinds = [
            integer_kind(value, specialized=False) if name in varying and value is not None else value
            for name, value in binding.scalars.items()
        ]
        return binding.function, *kinds

    assert len({binary(length) for length in (2047, 2048, 2049, 2064, 3001)}) == 1


@pytest.mark.parametrize(
    "others", [[], [torch.empty(0)], [torch.empty(2, 0, 4, 5).half()], [torch.ones(2, 1, 4, 5)]]
)
def test_cat_is_channels_last_only_if_every_piece_is(device, others):
    pieces = [x.to(device) for x in [channels_last(torch.randn(2, 3, 4, 5).bfloat16())] * 2 + others]
    with kernport.strict():
        assert_close(ops.cat(pieces, 1), torch.cat(pieces, 1), **EXACTLY)


def test_pad_keeps_the_sign_of_a_zero_value(device):
    x = torch.ones(3, device=device)
    with kernport.strict():
        assert [copysign(1, ops.pad(x, (1, 0), value=value)[0]) for value in (0.0, -0.0, 0)] == [1, -1, 1]


TORCH_CALLS = {
    "cat": ("cat", lambda x: torch.cat([x.new_empty(0), -x[..., 3:], x.mT.contiguous().mT], -1)),
    "stack": ("cat", lambda x: torch.stack([x, 2 * x], 2)),
    "stack last": ("cat", lambda x: torch.stack([x[..., ::2], x[..., 1::2]], -1)),
    "roll": ("cat", lambda x: torch.roll(x, (1, -2), (1, 3))),
    "flat roll": ("cat", lambda x: torch.roll(x, 7)),
    "flip": ("flip", lambda x: channels_last(x).flip(1, 3)),
    "rot90": ("flip", lambda x: torch.rot90(x, 1, (2, 3))),
    "constant": ("pad", lambda x: F.pad(channels_last(x), (2, -1, 0, 1), value=2.5)),
    "reflect 1d": ("pad", lambda x: F.pad(x[0], (5, 0), "reflect")),
    "reflect 2d": ("pad", lambda x: F.pad(x, (1, 2, 3, -1), "reflect")),
    "replicate 2d": ("pad", lambda x: F.pad(channels_last(x), (-2, 7, 1, 1), "replicate")),
    "replicate 3d": ("pad", lambda x: F.pad(x, (1, 0, 0, 2, 1, 1), "replicate")),
    "circular": ("copy", lambda x: F.pad(x, (1, 2, 3, 1), "circular")),
    "cumsum": ("cumsum", lambda x: x.cumsum(1) + x.clone().cumsum_(-1) + (x > 0).cumsum(2)),
    "cumprod": ("cumprod", lambda x: x.cumprod(1)),
}


@pytest.mark.parametrize("bare", ["mlu590", "h100"], indirect=True)
@pytest.mark.parametrize("name", TORCH_CALLS)
def test_bare_device_gives_pytorchs_result_and_gradient(bare, name):
    op, call = TORCH_CALLS[name]

    def run(x):
        y = call(x.requires_grad_())
        (gradient,) = torch.autograd.grad(y, x, y.detach())
        return y.stride(), y.detach().cpu(), gradient.cpu()

    x = torch.randn(2, 3, 4, 6)
    with kernport.enable(), observe() as plans:
        actual = run(x.to(bare))
    assert_close(actual, run(x))
    assert op in {plan.op for plan in plans if plan.kernel}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: torch.cat([x, x[:1]], 1), RuntimeError, "Sizes of tensors must match"),
        (lambda x: x.flip(0, -2), RuntimeError, "appears multiple times"),
        (lambda x: x.cumsum(2), IndexError, "Dimension out of range"),
        (lambda x: F.pad(x, (3, 0), "reflect"), RuntimeError, "should be less than"),
        (lambda x: F.pad(x.char(), (1, 0), value=300), RuntimeError, "overflow"),
    ],
)
def test_bare_device_raises_pytorchs_error(bare, call, error, text):
    with kernport.enable(), pytest.raises(error, match=text):
        call(torch.ones(2, 3).to(bare))


def test_bare_device_pads_and_joins_empty_tensors(bare):
    with kernport.enable():
        empty = torch.empty(2, 0).to(bare)
        assert F.pad(empty, (1, 1), value=3).tolist() == [[3, 3], [3, 3]]
        assert F.pad(torch.ones(2, 3).to(bare), (-3, 0)).shape == (2, 0)
        assert torch.cat([empty, empty]).shape == (4, 0)
