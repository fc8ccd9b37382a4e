"""torch.compile, export, torch.func and the other ways in which PyTorch runs a function."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernport
from kernport.backends.scope import current_token
from kernport.dispatch.operator import Operator
from kernport.ops import log_softmax, softmax
from kernport.testing import observe
from kernport.testing.accuracy import find_inaccuracy


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def ours(x):
    return (log_softmax(x * 2, -1) * softmax(x, 0, x.dtype)).sum(-1)


def theirs(x):
    return (torch.log_softmax(x * 2, -1) * torch.softmax(x, 0, x.dtype)).sum(-1)


def value_and_gradient(function, x):
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def assert_as_accurate_as_pytorch(function, x):
    actual, pytorch = value_and_gradient(function, x), value_and_gradient(theirs, x)
    exact = value_and_gradient(theirs, x.double())
    for results in zip(actual, pytorch, exact, strict=True):
        assert find_inaccuracy(*results, kernport.Tolerance(), x.dtype) is None


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_fullgraph_compile_runs_the_kernels_both_ways(plans, device, backend):
    x = torch.randn(6, 40, device=device, requires_grad=True)
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    assert_as_accurate_as_pytorch(compiled, x)
    assert (
        sorted((plan.backward, plan.backend) for plan in plans)
        == [(False, "cuda")] * 2 + [(True, "cuda")] * 2
    )


def test_compiled_autograd_traces_the_backward_of_an_eager_call(plans, device):
    x, upstream = torch.randn(4, 20, device=device, requires_grad=True), torch.randn(4, 20, device=device)
    y = softmax(x, -1)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        y.backward(upstream)
    assert_close(x.grad, torch.autograd.grad(torch.softmax(x, -1), x, upstream)[0])
    assert [plan.backward for plan in plans] == [False, True]


def test_dynamic_shapes_compile_once(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(5, 33, device=device, requires_grad=True))
    x = torch.randn(9, 70, device=device, requires_grad=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_accurate_as_pytorch(compiled, x)


def test_compiled_function_follows_the_scope_of_each_call():
    compiled = torch.compile(softmax, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 16)
    with observe() as plans:
        for name in "h100", "a100":
            with kernport.simulate(name):
                assert_close(compiled(x, -1), torch.softmax(x, -1))
    assert [plan.launch.profile.name for plan in plans] == ["h100", "a100"]


def test_compiled_function_follows_configure_and_other_threads_scopes():
    compiled = torch.compile(softmax, fullgraph=True, backend="aot_eager")
    x = torch.zeros(2, 4)
    with kernport.simulate("h100"), observe() as plans, ThreadPoolExecutor(1) as pool:
        compiled(x, -1)
        assert pool.submit(compiled, x, -1).result().sum() == 2
    assert len(plans) == 1
    try:
        kernport.configure(strict=True)
        with pytest.raises(kernport.NoKernelError):
            compiled(x, -1)
    finally:
        kernport.configure(strict=False)


def test_compiler_sees_plain_pytorch_where_no_backend_matches():
    graphs = []
    torch.compile(softmax, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(3), 0
    )
    assert [node.target for node in graphs[0].graph.nodes if node.op == "call_function"] == [torch.softmax]


def test_traced_call_differs_when_the_backwards_schema_does(device):
    """torch.compile's cache on disk is keyed by the forward's graph, and holds the backward too."""
    spec = kernport.get_op("softmax").spec
    changed = replace(spec.backward, schema=spec.backward.schema.replace("int dim", "SymInt dim"))
    scopes = []
    for name, backward in ("unchanged", spec.backward), ("changed", changed):
        function = Operator(replace(spec, name=name, backward=backward)).function
        with kernport.strict(False):
            graph = make_fx(function)(torch.ones(3, device=device), -1, None)
        scopes += [node.args[-1] for node in graph.graph.nodes if name in str(node.target)]
    assert len(set(scopes)) == 2
    assert all(scope.isprintable() for scope in scopes)  # Inductor copies them into a comment, unescaped


def test_compile_under_autocast_gives_pytorchs_dtype(device):
    x = torch.randn(3, 40, dtype=torch.bfloat16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = torch.compile(softmax, fullgraph=True, backend="aot_eager")(x, -1)
        assert_close(actual, torch.softmax(x, -1))


def test_registered_op_passes_opcheck(device, op):
    x = torch.randn(5, 3, 8, dtype=torch.float16, device=device).transpose(0, 1).requires_grad_()
    results = torch.library.opcheck(getattr(torch.ops.kernport, op), (x, 1, torch.float32, current_token()))
    assert set(results.values()) == {"SUCCESS"}


def test_exported_and_fx_graphs_hold_the_op_not_an_empty_tensor(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    traced_on, x = torch.randn(2, 4, 9, device=device)
    for graph in torch.export.export(Model(), (traced_on,)).module(), make_fx(ours)(traced_on):
        assert "kernport.log_softmax" in graph.code
        assert_close(graph(x), theirs(x))


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        lambda function: torch.func.grad(lambda x: function(x).square().sum()),
        torch.func.jacfwd,
        lambda function: torch.compile(torch.func.vmap(function), fullgraph=True, backend="aot_eager"),
        pytest.param(
            lambda function: lambda x: torch.jit.trace(function, torch.zeros_like(x))(x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
        ),
    ],
    ids=["vmap", "grad", "jacfwd", "compiled vmap", "jit.trace"],
)
def test_transforms_use_the_reference(device, transform):
    x = torch.randn(2, 4, 9, device=device)
    with kernport.strict(False):
        assert_close(transform(ours)(x), transform(theirs)(x))


def test_strict_refuses_a_transform(device):
    with pytest.raises(kernport.NoKernelError, match=r"torch\.func"):
        torch.func.vmap(ours)(torch.randn(2, 4, 9, device=device))


def test_forward_mode_ad_keeps_its_tangent(device):
    x, tangent = torch.randn(2, 4, 9, device=device)
    with kernport.strict(False), forward_ad.dual_level():
        results = [
            forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent))).tangent for f in (ours, theirs)
        ]
    assert_close(*results)


def test_batched_upstream_gradients_match_pytorch(device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    with kernport.strict(False):
        jacobians = [torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (ours, theirs)]
    assert_close(*jacobians)


def test_tensor_subclass_keeps_its_type(device):
    class Tagged(torch.Tensor):
        pass

    with kernport.strict(False):
        assert type(softmax(torch.randn(2, 3, device=device).as_subclass(Tagged), -1)) is Tagged


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_may_recompute_outside_the_scope(reentrant):
    x = torch.randn(4, 16, requires_grad=True)
    with kernport.simulate("h100"), kernport.strict():
        y = checkpoint(ours, x, use_reentrant=reentrant)
    y.square().sum().backward()
    assert_close(x.grad, value_and_gradient(theirs, x)[1])
