"""ATen's indexing ops on a device with no operator library."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernport
from kernport.testing import observe

ROWS, COLUMNS = torch.tensor([3, 0, 3]), torch.tensor([[2, 0], [1, 5], [4, 3], [0, 1]])


def none(index):
    return index[:0]


def assigned(x, subscript, values):
    x[subscript] = values
    return x


def reduced(how, include_self):
    return lambda x, rows, _: x.scatter_reduce(
        0, rows[:, None].expand(3, 5), -2 * x[1:, :5], how, include_self=include_self
    )


CALLS = {
    "embedding": lambda x, rows, _: F.embedding(rows, x, 0, scale_grad_by_freq=True),
    "embedding of no tokens": lambda x, rows, _: F.embedding(none(rows), x),
    "scatter_add": lambda x, _, columns: x.scatter_add(1, columns // 2, x[:, :2]),
    "scatter_add_": lambda x, _, columns: x.clone().scatter_add_(1, columns // 2, x[:, :2]),
    "scatter_add of nothing": lambda x, rows, _: x.scatter_add(1, none(rows), x.detach()),
    "scatter_ of a number": lambda x, _, columns: x.clone().scatter_(1, columns, 2.5),
    "index_add_": lambda x, rows, _: x.clone().index_add_(0, rows, x[:3], alpha=-2),
    "index_add of nothing": lambda x, rows, _: x.index_add(0, none(rows), x[:0]),
    "index_copy_": lambda x, rows, _: x.clone().index_copy_(1, rows[:2], x[:, 4:]),
    "index_copy of nothing": lambda x, rows, _: x.index_copy(1, none(rows), x[:, :0]),
    "index_select of nothing": lambda x, rows, _: x.index_select(1, none(rows)),
    "gather of nothing": lambda x, _, columns: x.gather(1, columns[:, :0]),
    "index by the host's indices": lambda x, *_: x[ROWS, [1, 2, -1]],
    "index by a mask": lambda x, *_: x[x > 0],
    "index by a mask of nothing": lambda x, *_: x[x[:, 0] > 99],
    "put by the host's indices": lambda x, *_: assigned(x.clone(), (slice(None), ROWS[:2]), x[:, :2]),
    "put a number": lambda x, rows, _: assigned(x.clone(), rows, 7),
    "put a number by a mask": lambda x, *_: assigned(x.clone(), x[:, 0] > 0, -inf),
    "put by a mask": lambda x, *_: assigned(x.clone(), x[:, 0] > 0, x[1]),
    "put by a mask of nothing": lambda x, *_: assigned(x.clone(), x[:, 0] > 99, x[1]),
    "put and accumulate": lambda x, rows, _: x.clone().index_put_((rows,), x[:3], accumulate=True),
    "masked_fill_": lambda x, *_: x.clone().masked_fill_(x[0] > 0, 3),
    "masked_scatter": lambda x, *_: x.masked_scatter(x[0] > 0, x.t()),
    "histc": lambda x, *_: x.detach().histc(5),
    "bincount": lambda x, rows, _: rows.bincount(minlength=6),
    "weighted bincount": lambda x, rows, _: rows.bincount(x.detach()[:3, 0]),
    **{
        f"scatter_reduce {how}": reduced(how, how in ("sum", "amax"))
        for how in ("sum", "mean", "prod", "amax", "amin")
    },
}


def results(call, device):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    y = call(x, ROWS.to(device), COLUMNS.to(device))
    upstream = torch.arange(y.numel()).view(y.shape).to(y.dtype).to(device)
    gradients = torch.autograd.grad(y, x, upstream) if y.requires_grad else ()
    return [tensor.cpu() for tensor in (y, *gradients)]


@pytest.mark.parametrize("case", CALLS)
def test_results_and_gradients_are_the_cpus(bare, case):
    with kernport.enable():
        actual = results(CALLS[case], bare)
    assert_close(actual, results(CALLS[case], "cpu"))


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda cache, at, new: assigned(cache, (slice(None), at), new),
        lambda cache, at, new: cache.index_add_(1, at, new),
        lambda cache, at, new: cache.index_put_((at[:1] % 2, at), new[0], accumulate=True),
    ],
)
def test_cache_is_updated_in_place_and_its_gaps_are_kept(bare, update):
    whole, at, new = torch.randn(2, 9, 8).bfloat16(), torch.tensor([7, 2]), torch.randn(2, 2, 4).bfloat16()
    with kernport.enable():
        on_device = whole.to(bare)
        arguments, version = (on_device[..., 1:5], at.to(bare), new.to(bare)), on_device._version
        with observe() as plans:
            assert update(*arguments) is arguments[0]
        assert on_device._version == version + 1
        assert plans[-1].launch.reused == {"y": "x"}
        update(whole[..., 1:5], at, new)
        assert_close(on_device.cpu(), whole)


def test_nan_propagates_through_scatter_reduce(bare):
    x, index, src = torch.zeros(3), torch.tensor([0, 0, 0, 1, 1]), torch.tensor([1, nan, -1, 2, -2, 9])
    with kernport.enable():
        for how, expected in ("amax", [nan, 2, 0]), ("amin", [nan, -2, 0]):
            actual = x.to(bare).scatter_reduce(0, index.to(bare), src.to(bare), how)
            assert_close(actual.cpu(), torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, rows, _: x.index_copy(0, rows - 1, x[:3]), "out of"),
        (lambda x, rows, _: x.index_copy(0, rows, x), "Number of indices"),
        (lambda x, rows, _: x[:0][rows], "out of bounds"),
        (lambda x, rows, _: x.index_add(0, none(rows), x), "Number of indices"),
        (lambda x, rows, _: x.detach()[:1].expand(4, 6).index_add_(0, rows, x[:3]), "more than one element"),
        (lambda x, rows, _: x.detach().index_add_(0, rows, x[:3]), "single memory location"),
        (lambda x, *_: x.masked_scatter(x > -99, x[0]), "Number of elements of source"),
        (lambda x, rows, _: (rows - 1).bincount(), "non-negative"),
        (lambda x, *_: (x / 0).histc(), "not finite"),
    ],
)
def test_bad_arguments_raise_an_error_that_names_the_cause(bare, call, message):
    with kernport.enable(), pytest.raises((IndexError, RuntimeError), match=message):
        results(call, bare)
