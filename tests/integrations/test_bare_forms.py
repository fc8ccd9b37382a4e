"""`out=`, in-place and foreach forms, bad calls and empty ones, on a bare device."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from bare_calls import values


def test_out_is_resized_and_in_place_keeps_its_tensor(served):
    x, out = values(3, 3).to(served), torch.empty(0, device=served)
    assert torch.mm(x, x, out=out) is out
    version = out._version
    assert out.addmm_(x, x, beta=2).tril_() is out
    assert out._version == version + 2
    assert_close(out.cpu(), (3 * values(3, 3) @ values(3, 3)).tril())
    with pytest.warns(UserWarning, match="was resized"):
        torch.sum(x, 0, out=out)
    assert_close(out.cpu(), values(3, 3).sum(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.mm(x, x, out=x.half()), "Expected out tensor to have dtype"),
        (lambda x: torch.mm(x, x, out=x.cpu()), "Expected out tensor to have device"),
        (lambda x: x.long().logit_(), "can't be cast"),
        (lambda x: x[0].xlogy_(x.clone()), "doesn't match the broadcast shape"),
        (lambda x: torch.triu(x[:2], out=x[1:]), "refer to a single memory location"),
        (lambda x: x[1:].copy_(x[:2]), "refer to a single memory location"),
        (lambda x: x[0].expand(3, 3).copy_(x.clone()), "more than one element"),
        (lambda x: x.mm(x[:2]), "cannot be multiplied"),
        (lambda x: x.sum((0, 0)), "multiple times"),
        (lambda x: x[:0].amax(0), "non-zero size"),
        (lambda x: F.conv1d(x[None], x[:, :2, None]), "channels"),
        (lambda x: F.conv_transpose1d(x[None], x[:2, :, None]), "channels"),
        (lambda x: F.conv3d(x[None, None, None], x[None, None, None], dilation=0), "dilation"),
        (lambda x: x @ x.cpu(), "same device"),
        (lambda x: torch._assert_async(x.sum().isnan(), "it is a number"), "it is a number"),
    ],
)
def test_a_bad_call_raises_pytorchs_error(served, call, message):
    with pytest.raises((RuntimeError, IndexError), match=message) as raised:
        call(values(3, 3).to(served))
    assert not isinstance(raised.value, kernport.MissingOpError)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:0] + 1,
        lambda x: x[:0].sum(0),
        lambda x: x[:0].mean(0),
        lambda x: x[:0].all(),
        lambda x: x[:0] @ x,
        lambda x: x[:, :0] @ x[:0],
        lambda x: torch.addmm(x, x[:, :0], x[:0], beta=2),
        lambda x: torch.addmm(x, x, x, alpha=0),
        lambda x: torch.sum(x[:0], 0, out=x.new_empty(0)),
        lambda x: x[:0].log_softmax(1),
        lambda x: F.layer_norm(x[:0], (3,), x[0]),
        lambda x: F.conv1d(x[None][:0], x[..., None]),
        lambda x: torch.arange(0, device=x.device),
        lambda x: torch.randperm(0, device=x.device),
    ],
)
def test_a_call_with_nothing_to_compute(served, call):
    found = call(values(3, 3).to(served))
    assert found.device == served
    assert_close(found.cpu(), call(values(3, 3)), equal_nan=True)


def test_a_foreach_op_updates_each_tensor_once_beside_an_empty_one(served):
    tensors = [each.to(served) for each in (torch.ones(3), torch.ones(0), torch.ones(2))]
    torch._foreach_add_(tensors, 1.0)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2], [], [2, 2]]


def test_a_foreach_op_that_fails_midway_updates_no_tensor_twice(served):
    tensors = [torch.ones(3).to(served), torch.ones(3).double().to(served)]
    with pytest.raises(kernport.MissingOpError, match="float64"):
        torch._foreach_add_(tensors, 1.0)
    assert tensors[0].max() <= 2
