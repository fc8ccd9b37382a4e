"""One small call of an op of any family, forward and backward."""

import torch

import general_calls
import kernport
import training_calls

OPS = sorted([*training_calls.CALLS, *general_calls.CALLS, "log_softmax", "softmax"])


def inputs(op, device):
    """By name. The floating-point tensors among them require a gradient."""
    if op in training_calls.CALLS:
        return training_calls.example(op, device)
    return dict(zip(("x", "index"), general_calls.arguments(device), strict=True))


def outcome(op, named, *, of_pytorch=False):
    """The results, and then the gradients."""
    if op in training_calls.CALLS:
        return training_calls.results_and_gradients(training_calls.both(op)[of_pytorch], named)
    call = general_calls.CALLS.get(op, lambda ops, x, index: getattr(ops, op)(x, -1))
    ops = general_calls.TORCH if of_pytorch else kernport.ops
    return list(general_calls.with_gradient(lambda x, index: call(ops, x, index), **named))


def expected(op, named):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return outcome(op, named, of_pytorch=True)
