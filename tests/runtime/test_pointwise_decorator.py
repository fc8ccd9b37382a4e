"""`@kernport.pointwise`: a user's function of scalars is an op on every backend."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import kernport
from kernport.backends import caches
from kernport.registry import known_ownerships
from kernport.testing import observe

pytestmark = pytest.mark.quick


def snake(x, rate=1.0):
    """x + sin(rate x)^2 / rate."""
    return x + tl.sin(rate * x) * tl.sin(rate * x) / rate


def snake_gradient(dy, x, rate):
    return dy * (1 + tl.sin(2 * rate * x))


def snake_reference(x, rate=1.0):
    return x + (rate * x).sin().square() / rate


@triton.jit
def sum_and_difference(a, b, SWAP: tl.constexpr = False):
    if SWAP:
        return a - b, a + b
    return a + b, a - b


@triton.jit
def convert(a, b):
    return a * b


def product_gradient(dy, a, b):
    return dy * b, dy * a


@pytest.mark.triton32
@pytest.mark.parametrize("chip", ["h100", "mi300x", "mlu590", "ascend910b"])
def test_function_runs_forward_and_backward_on_every_backend(chip):
    op = kernport.pointwise(promotion="float", parameters="rate", gradient=snake_gradient)(snake)
    x = torch.randn(70, 5, requires_grad=True)
    with kernport.simulate(chip), observe() as plans:
        y = op(x.t(), rate=0.5)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert op(torch.arange(3)).dtype == torch.float32
        assert kernport.explain("snake", x).kernel == "snake_pointwise"
    expected = snake_reference(x.t(), 0.5)
    assert_close((y, gradient), (expected, *torch.autograd.grad(expected.sum(), x)))
    assert [plan.kernel for plan in plans[:2]] == ["snake_pointwise", "snake_gradient_pointwise"]
    assert (op.__doc__, kernport.get_op("snake").spec.name.rpartition("::")[2]) == (snake.__doc__, "snake")


def test_several_results_a_constexpr_out_and_lists(device):
    op = kernport.pointwise(sum_and_difference)
    a, b = torch.arange(8, device=device), torch.ones(8, device=device)
    assert_close(op(a, b, SWAP=True), (a - b, a + b))
    assert_close(op([a, b], 2), ((a + 2, b + 2), (a - 2, b - 2)))
    x, y = a.clone(), a.clone()
    op(x, y, out=(x, y))
    assert_close((x, y), (2 * a, 0 * a))


def test_gradient_is_summed_over_broadcast_dims_and_repeated_arguments(device):
    op = kernport.pointwise(gradient=product_gradient)(convert)  # the engine has a helper of that name
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 4), (4,)))
    actual = torch.autograd.grad((op(x, y) + op(x, x)).sum(), (x, y))
    assert_close(actual, torch.autograd.grad((x * y + x * x).sum(), (x, y)))


def test_reference_serves_the_cpu_and_the_gradient():
    op = kernport.pointwise(reference=snake_reference)(snake)
    assert torch.autograd.gradcheck(op, torch.randn(3, dtype=torch.float64, requires_grad=True))


def test_missing_reference_or_gradient_is_an_error_that_says_so(device):
    op, x = kernport.pointwise(snake), torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(kernport.KernportError, match=r"snake has no gradient; give .* gradient="):
        op(x).sum().backward()
    with kernport.simulate(None), kernport.strict(False):
        with pytest.raises(kernport.NoKernelError, match="snake on cpu, and it has no reference"):
            op(torch.ones(3))
        assert op(torch.ones(0, 3)).shape == (0, 3)
    with pytest.raises(kernport.KernportError, match="no gradient for rate"):
        kernport.pointwise(gradient=snake_gradient)(snake)(x, x).sum().backward()


def test_op_has_one_kernel_whether_the_plugin_lists_its_own_before_or_after(device):
    for forget_the_listing in list, caches.clear:
        kernport.list_ops()
        kernport.pointwise(snake)
        forget_the_listing()
        assert len(known_ownerships()["h100"].kernels(kernport.get_op("snake").name)) == 1


def test_op_compiles_whole(device):
    op = kernport.pointwise(parameters="rate", gradient=snake_gradient)(snake)
    x = torch.randn(4, 6, device=device, requires_grad=True)
    with kernport.strict(False):
        y = torch.compile(lambda x: op(x.t(), 2.0) * 3, backend="aot_eager", fullgraph=True)(x)
    expected = snake_reference(x.t(), 2.0) * 3
    assert_close(y, expected, check_stride=True)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


def test_second_definition_and_a_core_ops_name_displace_nothing(device):
    def relu(x):
        return x + 1

    first = kernport.pointwise(relu)

    def relu(x):
        return x + 2

    x = torch.tensor([-1.0], device=device)
    assert [op(x).item() for op in (first, kernport.pointwise(relu), kernport.ops.relu)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"promotion": "floats"}, kernport.UnknownNameError, "float"),
        ({"parameters": "rates"}, kernport.UnknownNameError, "rate"),
        ({"gradient": convert}, TypeError, "upstream gradient"),
        ({"aten": "lgama"}, ValueError, "lgama"),
    ],
)
def test_bad_declaration_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        kernport.pointwise(**options)(snake)


def test_aten_op_is_served_in_all_its_forms_on_a_bare_device(bare):
    def heaviside(x, at_zero):
        return tl.where(x == 0, at_zero, (x > 0).to(x.dtype))

    with kernport.enable(), observe() as plans:
        kernport.pointwise(aten="aten::heaviside.default")(heaviside)
        x, half = torch.tensor([-1.0, 0, 2]).to(bare), torch.tensor([0.5]).to(bare)
        results = [x.heaviside(half), torch.heaviside(x, half, out=x.new_empty(0)), x.heaviside_(half)]
        assert [result.tolist() for result in results] == [[0, 0.5, 1]] * 3
    assert [plan.kernel for plan in plans] == ["heaviside_pointwise"] * 3
