"""What an op saves, and what a checkpoint recomputes, when scopes and modes come and go."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import any_call
import general_calls
import kernport
import training_calls
from kernport.records.op import results_of
from kernport.testing import observe
from training_calls import foreign_checkpoint

WHOLE = ["batch_norm", "conv2d", "instance_norm", "scaled_dot_product_attention", "weight_norm"]
DIFFERENTIABLE = [op for op in any_call.OPS if kernport.get_op(op).spec.is_differentiable]
KERNEL, REFERENCE = kernport.strict, partial(kernport.use_backend, "reference")
every_whole_op = pytest.mark.parametrize("op", WHOLE)
sees_all_hooks = pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch does not tell of hooks")


@pytest.fixture(autouse=True)
def _default_scope(device):
    """On a GPU the library keeps some of these calls, and must round as little as the kernels."""
    with kernport.strict(False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def call_of(op, device):
    """A function without arguments that gives a scalar, and the tensors that it has gradients for."""
    named = any_call.inputs(op, device)
    if op in training_calls.CALLS:
        call = partial(getattr(kernport.ops, op), **named)
    else:
        function = general_calls.CALLS.get(op, lambda ops, x, index: getattr(ops, op)(x, -1))
        call = partial(function, kernport.ops, **named)
    return lambda: sum(y.float().sin().sum() for y in results_of(call())), training_calls.leaves_of(named)


def saved_by(call):
    saved = []
    with saved_tensors_hooks(lambda x: saved.append((x.shape, x.dtype)) or x.detach(), lambda x: x):
        call()
    return saved


@contextmanager
def counted():
    with FlopCounterMode(display=False):
        yield


@sees_all_hooks
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_op_saves_the_same_whoever_runs_it_and_whatever_watches(device, op):
    call, _ = call_of(op, device)
    expected = saved_by(call)
    for scope in KERNEL, REFERENCE, counted:
        with scope():
            assert saved_by(call) == expected


@pytest.mark.quick
@pytest.mark.parametrize("op", [*WHOLE, "mm", "masked_select", "linear_cross_entropy"])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_mode_may_watch_only_one_pass(device, op, watched):
    call, leaves = call_of(op, device)
    with counted() if watched == "forward" else nullcontext():
        loss = checkpoint(call, use_reentrant=False)
    with counted() if watched == "backward" else nullcontext():
        actual = torch.autograd.grad(loss, leaves)
    assert_close(actual, torch.autograd.grad(call(), leaves), rtol=1e-4, atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("op", ["instance_norm", "scaled_dot_product_attention", "rms_norm"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "backend"), [(KERNEL, REFERENCE, "cuda"), (REFERENCE, KERNEL, "reference")]
)
def test_recomputation_runs_in_the_forwards_scope(device, op, reentrant, forward, backward, backend):
    call, leaves = call_of(op, device)
    expected, one = torch.autograd.grad(call(), leaves), torch.ones((), device=device, requires_grad=True)
    with observe() as plans:
        with forward():
            loss = checkpoint(lambda one: one * call(), one, use_reentrant=reentrant)

        def elsewhere():
            with backward():
                loss.backward()

        with ThreadPoolExecutor(1) as pool:
            pool.submit(elsewhere).result()
    assert [plan.backend for plan in plans if not plan.backward] == [backend] * 2
    assert_close([leaf.grad for leaf in leaves], list(expected), rtol=1e-4, atol=1e-4)


def test_scopes_and_checkpoints_inside_a_checkpoint_keep_their_extent(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)

    def outer(x):
        x = kernport.ops.softmax(x, -1)
        with kernport.strict(False), REFERENCE():
            return checkpoint(kernport.ops.log_softmax, x, 0, use_reentrant=False).sin()

    with observe() as plans:
        with KERNEL():
            loss = checkpoint(outer, x, use_reentrant=False).sum()
        loss.backward()
    assert {(plan.op, plan.backend) for plan in plans} == {("softmax", "cuda"), ("log_softmax", "reference")}
    assert_close(x.grad, torch.autograd.grad(x.softmax(-1).log_softmax(0).sin().sum(), x)[0])


@sees_all_hooks
@every_whole_op
@pytest.mark.parametrize(("forward", "backward"), [(KERNEL, REFERENCE), (REFERENCE, KERNEL)])
def test_another_librarys_checkpoint_may_recompute_on_another_path(device, op, forward, backward):
    call, leaves = call_of(op, device)
    with forward():
        loss = foreign_checkpoint(call)
    with backward():
        actual = torch.autograd.grad(loss, leaves)
    assert_close(actual, torch.autograd.grad(call(), leaves), rtol=1e-4, atol=1e-4)


@every_whole_op
@pytest.mark.parametrize("scope", [KERNEL, REFERENCE])
def test_checkpoint_runs_an_op_twice_and_takes_second_backwards_and_derivatives(device, op, scope):
    call, (x,) = call_of(op, device)

    def gradients(loss):
        first = torch.autograd.grad(loss, x, retain_graph=True)[0]
        forwards = sum(not plan.backward for plan in plans)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            slope = torch.autograd.grad(loss, x, create_graph=True)[0]
            return forwards, (first, slope, torch.autograd.grad(slope.square().sum(), x)[0])

    # PyTorch's fused attention has no second derivative.
    with scope(), observe() as plans, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        forwards, actual = gradients(checkpoint(call, use_reentrant=False))
        _, expected = gradients(call())
    assert forwards == 2
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scope", [KERNEL, REFERENCE])
def test_checkpoint_keeps_no_input_of_attention_alive(device, scope):
    x, inputs = torch.randn(1, 2, 5, 16, device=device, requires_grad=True), []

    def attend(x):
        inputs.append(weakref.ref((query := 2 * x).untyped_storage()))
        return kernport.ops.scaled_dot_product_attention(query, query, query)

    gc.disable()
    try:
        with scope():
            loss = checkpoint(attend, x, use_reentrant=False).sin().sum()
        assert [storage() for storage in inputs] == [None]
        loss.backward()
        assert [storage() for storage in inputs] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("scope", [KERNEL, REFERENCE])
def test_hooks_that_copy_get_right_gradients_and_statistics_that_moved_once(device, scope):
    x = torch.randn(4, 3, 5, device=device, requires_grad=True)

    def run(batch_norm):
        mean, variance = torch.zeros(3, device=device), torch.ones(3, device=device)
        with scope(), saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            y = batch_norm(x, mean, variance, training=True).relu_()
        return torch.autograd.grad(y.sin().sum(), x), mean, variance

    assert_close(run(kernport.ops.batch_norm), run(F.batch_norm))


@pytest.mark.parametrize("op", ["conv2d", "mm", "scaled_dot_product_attention", "swiglu"])
def test_selective_checkpoint_gives_the_gradients(device, op):
    call, leaves = call_of(op, device)

    def policy(context, function, *args, **kwargs):
        is_saved = function.namespace == "kernport" or function is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    actual = torch.autograd.grad(checkpoint(call, use_reentrant=False, context_fn=contexts), leaves)
    assert_close(actual, torch.autograd.grad(call(), leaves), rtol=1e-4, atol=1e-4)


def test_saved_result_that_changes_in_place_raises_under_a_checkpoint_too(device):
    x = torch.randn(1, 2, 5, 16, device=device, requires_grad=True)
    with KERNEL():
        attend = kernport.ops.scaled_dot_product_attention
        loss = checkpoint(lambda x: attend(x, x, x).add_(x).sin(), x, use_reentrant=False).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
