"""A simulated launch is replayed only where interpreting it again could give nothing else."""

from unittest import mock

import pytest
import torch

import kernport
from kernport.simulator import interpreter
from kernport.simulator.replay import replayable, replaying
from kernport.testing import compare_with_pytorch


def accumulator():
    """Adds its first tensor to its second, one element after the other. Also gives its list of runs."""
    runs = []

    def add(source, target):
        runs.append(None)
        for position in range(len(source)):
            target[position] += source[position]

    return replayable(add), runs


def test_launch_on_the_same_bytes_gets_the_first_ones_result_only_while_replaying():
    (add, runs), targets = accumulator(), [torch.ones(4) for _ in range(3)]
    with replaying():
        add(torch.arange(4.0), targets[0])
        add(torch.arange(4.0), targets[1])
        assert len(runs) == 1
    add(torch.arange(4.0), targets[2])
    assert (len(runs), [target.tolist() for target in targets]) == (2, [[1, 2, 3, 4]] * 3)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        (lambda: (torch.tensor([1.0, 1, 1, 5]), torch.ones(5)[1:]), [2, 2, 2, 6]),
        (lambda: (torch.ones(4), torch.tensor([1.0, 1, 1, 1, 5])[1:]), [2, 2, 2, 6]),
        (lambda: ((shared := torch.ones(5))[:4], shared[1:]), [2, 3, 4, 5]),
        (lambda: (torch.ones(4), torch.ones(6)[2:]), [2, 2, 2, 2]),
        (lambda: (torch.ones(4).as_strided((2,), (3,)), torch.ones(5)[1:]), [2, 2, 1, 1]),
    ],
    ids=["input", "output's old values", "overlap", "alignment", "layout"],
)
def test_launch_that_differs_in_any_way_runs(tensors, expected):
    (add, runs), (source, target) = accumulator(), tensors()
    with replaying():
        add(torch.ones(4), torch.ones(5)[1:])
        add(source, target)
    assert (len(runs), target.tolist()) == (2, expected)


def test_another_kernel_on_the_same_bytes_runs():
    target = torch.ones(4)
    with replaying():
        accumulator()[0](torch.ones(4), torch.ones(4))
        replayable(lambda source, target: target.sub_(source))(torch.ones(4), target)
    assert target.tolist() == [0] * 4


def test_kit_interprets_the_forward_and_the_backward_once_each():
    spy = mock.patch.object(interpreter, "interpret", wraps=interpreter.interpret)
    with kernport.simulate("h100"), kernport.strict(), spy as interpret:
        assert compare_with_pytorch("softmax", (torch.randn(3, 64), -1)) == []
    assert interpret.call_count == 2
