"""What the upsampling ops' tests share."""

import inspect

import torch

import kernport

NEAREST, BICUBIC = OPS = "upsample_nearest2d", "upsample_bicubic2d_aa"


def pytorchs(op):
    return inspect.unwrap(kernport.get_op(op).spec.reference)


def with_gradient(function, x, *args, upstream=None, **kwargs):
    """Whole numbers by default, whose sums are exact in any order."""
    x = x.detach().requires_grad_()
    y = function(x, *args, **kwargs)
    if upstream is None:
        upstream = torch.empty_like(y).copy_(torch.arange(y.numel()).view(y.shape) % 23)
    return y, *torch.autograd.grad(y, x, upstream)
