import pytest
import torch

import kernport

pytest_plugins = ["kernport.testing.pytest_plugin"]
kernport_conformance = "new_op"

DEVICES = [info.known_devices[0] for info in kernport.list_backends() if info.known_devices]


@pytest.mark.parametrize("device", DEVICES)
def test_op_runs_on_a_kernel_with_autograd_and_under_compile(device):
    x = torch.tensor([-2.0, 0.5, 3.0], requires_grad=True)
    compiled = torch.compile(kernport.ops.squared_relu, fullgraph=True, backend="aot_eager")
    with kernport.simulate(device), kernport.strict():
        y = compiled(x)
        y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 0.25, 9], [0, 1, 6])


def test_op_is_in_the_registry():
    assert kernport.get_op("squared_relu").signature == "squared_relu(input)"
