"""Runs one call on a bare device and on the CPU."""

import torch
from torch.testing import assert_close


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def ran(plans):
    return {plan.op for plan in plans if plan.launch}


def with_gradients(function, device, *inputs):
    inputs = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    output = function(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(output, leaves, values(*output.shape).to(device))
    return [x.detach().cpu() for x in (output, *gradients)]


def assert_matches(function, device, *inputs):
    found, expected = (with_gradients(function, each, *inputs) for each in (device, "cpu"))
    assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
