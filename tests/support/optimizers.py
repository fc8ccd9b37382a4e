"""Steps an optimizer on seeded gradients, and compares it with PyTorch's."""

import torch
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

SHAPES = (3, 7), (16,)
OPTIONS = {"lr": 0.1, "weight_decay": 0.2}


def parameters(device, shapes=SHAPES, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_() for shape in shapes
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, seed, without=()):
    generator = torch.Generator().manual_seed(100 + seed)
    for at, param in enumerate(params_of(optimizer)):
        values = torch.randn(param.shape, generator=generator, dtype=param.dtype).to(param.device)
        param.grad = None if at in without else values


def step(*optimizers, seed=0, without=(), clip=None):
    """`clip` is for PyTorch's optimizers. It gives their norm."""
    norm = None
    for optimizer in optimizers:
        give_gradients(optimizer, seed, without)
        if clip and not hasattr(optimizer, "max_grad_norm"):
            norm = clip_grad_norm_(params_of(optimizer), clip)
        optimizer.step()
    return norm


def assert_same(ours, theirs, **tolerances):
    for own, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(
            (own, ours.state.get(own, {})),
            (other, theirs.state.get(other, {})),
            **{"check_device": False, "equal_nan": True, **tolerances},
        )


def kernels_run(plans):
    return [plan.op for plan in plans if plan.kernel]
