"""A loss that writes over its input does so through that input's pointer."""

import pytest
import torch

import kernport
from kernport.backends import caches
from kernport.planning import selection

pytestmark = pytest.mark.triton32


@pytest.fixture
def launches(monkeypatch):
    """Each function's name, and the addresses of its tensors' storages."""
    launches, load = [], selection._load_simulated

    def load_watched(binding):
        run = load(binding)

        def watched(*tensors):
            storages = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None]
            launches.append((binding.function.fn.__name__, storages))
            run(*tensors)

        return watched

    monkeypatch.setattr(selection, "_load_simulated", load_watched)
    caches.clear()
    yield launches
    caches.clear()


@pytest.mark.parametrize("chip", ["mlu590", "ascend910b"])
@pytest.mark.parametrize(
    ("op", "shapes", "keywords", "writer"),
    [
        ("cross_entropy", [(8, 64)], {"overwrite_input": True}, "_backward"),
        ("linear_cross_entropy", [(8, 16), (64, 16)], {"reduction": "none"}, "streamed_backward"),
        ("linear_cross_entropy", [(520, 4), (64, 4)], {}, "scale_gradient"),
    ],
)
def test_no_launch_reaches_one_tensor_through_two_pointers(launches, chip, op, shapes, keywords, writer):
    leaves, target = (
        [torch.randn(shape, requires_grad=True) for shape in shapes],
        torch.randint(64, shapes[0][:1]),
    )

    def gradients(function):
        return torch.autograd.grad(2 * function(*(x * 1 for x in leaves), target, **keywords).sum(), leaves)

    with kernport.simulate(chip), kernport.strict():
        actual = gradients(getattr(kernport.ops, op))
    torch.testing.assert_close(actual, gradients(kernport.get_op(op).spec.reference))
    assert any(name.endswith(writer) for name, _ in launches)
    assert [name for name, storages in launches if len(set(storages)) < len(storages)] == []
