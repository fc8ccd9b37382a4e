import pytest
import torch

import kernport

pytest_plugins = ["kernport.testing.pytest_plugin"]
kernport_conformance = "one_kernel"


@pytest.mark.parametrize(
    ("device", "width", "backends"),
    [
        ("h100", 1024, ("one_kernel", "cuda")),
        ("h100", 1000, ("cuda", "cuda")),
        ("mi300x", 1024, ("rocm", "rocm")),
    ],
)
def test_only_the_forward_is_replaced_and_only_where_it_accepts(device, width, backends):
    with kernport.simulate(device):
        plans = kernport.explain("swiglu", torch.empty(3, width), torch.empty(3, width))
    assert (plans.forward.backend, plans.backward.backend) == backends
