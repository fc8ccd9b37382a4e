"""The pointwise engine against PyTorch: dtypes, layouts, numbers, `out=`, overlaps and lists."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kernport
from kernport import ops
from kernport.launch.binding import list_bindings
from kernport.records import as_tuple
from kernport.specs.walks import REAL_DTYPES
from kernport.testing import observe
from layouts import DEVICE, HAS_GPU, chips, laid_out

pytestmark = pytest.mark.quick


def values_of(dtype, device=DEVICE):
    return lambda shape, generator=None: (
        (4 * torch.randn(shape, generator=generator)).round().to(dtype).to(device)
    )


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@st.composite
def operands(draw, count):
    """They broadcast. The first is a tensor, and another may be a number, or a 0-d tensor on the host."""
    shape = draw(st.lists(st.sampled_from([1, 1, 2, 3, 5, 16]), max_size=4))
    kinds = [
        "tensor",
        *(draw(st.sampled_from(["tensor"] * 3 + ["number", "host"])) for _ in range(count - 1)),
    ]

    def operand(kind):
        dtype = draw(st.sampled_from(REAL_DTYPES))
        if kind == "number":
            return draw(st.sampled_from([True, 3, -2, 0.5, -0.0]))
        if kind == "host":
            return torch.tensor(3, dtype=dtype)
        own = [size if draw(st.integers(0, 3)) else 1 for size in shape][
            draw(st.sampled_from([0, 0, 1, 4])) :
        ]
        return draw(laid_out(own, values_of(dtype)))

    return draw(st.permutations([operand(kind) for kind in kinds]))


@settings(max_examples=150)
@given(chips, st.sampled_from(["mul", "add", "true_divide", "lt"]), operands(2))
def test_result_has_pytorchs_values_dtype_and_strides(chip, name, arguments):
    if name == "lt" and not torch.is_tensor(arguments[0]):
        arguments = arguments[::-1]
    with kernport.simulate(chip), kernport.strict():
        actual = getattr(ops, name.replace("true_divide", "div"))(*arguments)
    expected = getattr(torch, name)(*arguments)
    assert_close(actual, expected, equal_nan=True)
    assert actual.stride() == expected.stride()


@pytest.mark.parametrize("source", REAL_DTYPES, ids=str)
def test_cast_to_every_dtype(device, source):
    # Only values that each dtype holds: C leaves the others undefined.
    x = torch.tensor([0.0, 0.4, 1.0, 1.5, 2.5, 100.9, 127.0], device=device).to(source)
    for target in REAL_DTYPES:
        assert_identical(ops.copy(torch.empty_like(x, dtype=target), x), x.to(target))


def test_copy_keeps_the_bits_of_every_nan(device):
    bits = torch.arange(-(2**15), 2**15, 37, device=device).short()[: 40 * 44].view(40, 44)
    for dtype in torch.bfloat16, torch.float16:
        out = torch.empty(44, 40, dtype=dtype, device=device)
        assert torch.equal(ops.copy(out, bits.view(dtype).t(), out=out).view(torch.int16), bits.t())


def test_numbers_that_compare_equal_get_plans_of_their_own(device):
    x = torch.tensor([1, -2], device=device)
    for number in 0, 0.0, -0.0, False, 1, 1.0, True, math.nan, float("nan"), math.inf, 2**40, -(2**63):
        assert_identical(ops.mul(x, number), x * number)


def test_default_dtype_decides_what_integers_become(device):
    x = torch.tensor([1, 4], device=device)
    assert ops.sqrt(x).dtype == torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_identical(ops.sqrt(x), x.sqrt())
        assert_identical(ops.mul(x, 0.5), x * 0.5)
    finally:
        torch.set_default_dtype(torch.float32)


def test_number_keeps_its_precision_in_arithmetic_and_is_rounded_in_a_comparison(device):
    x = torch.tensor([0.1, 0.001], device=device).half()
    assert_identical(ops.mul(x, 1e5), (x.float() * 1e5).half())
    assert ops.eq(x, 0.1).tolist() == [True, False]


def test_new_number_or_length_needs_no_new_binary(plans, device):
    for step in range(1, 5):
        x = torch.ones(4096 * step, device=device)
        assert_close(ops.add(x, x, alpha=1 / step), x + x / step)
    bindings = [binding for plan in plans for binding in list_bindings(plan.launch, plan.config)]
    assert len({binding.function for binding in bindings}) == 1
    assert {"s0", "width", "n_tiles"} <= set(bindings[0].function.do_not_specialize)


SPECIAL = torch.tensor(
    [0.0, -0.0, 0.5, -0.5, 1.5, -2.5, 3.0, 49.0, 1e-40, -1e-40, 1e30, math.inf, -math.inf, math.nan]
)


@pytest.mark.parametrize(
    "name", ["abs", "neg", "ceil", "floor", "round", "trunc", "reciprocal", "signbit", "sign"]
)
def test_exact_unary_op_gives_the_cpus_bits(device, name):
    assert_identical(getattr(ops, name)(SPECIAL.to(device)).cpu(), getattr(torch, name)(SPECIAL))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "copysign"])
def test_exact_binary_op_gives_the_cpus_bits(device, name):
    x = SPECIAL.to(device)
    assert_identical(getattr(ops, name)(x, x[:, None]).cpu(), getattr(torch, name)(SPECIAL, SPECIAL[:, None]))


@pytest.mark.parametrize(("name", "bounds"), [("hardswish_backward", ()), ("hardtanh_backward", (-1, 1))])
def test_gradient_passes_through_a_nan_in_the_cpus_vectors_and_in_their_tail(device, name, bounds):
    dy, x = torch.arange(67.0), torch.full([67], math.nan)
    assert_identical(getattr(ops, name)(dy.to(device), x.to(device), *bounds).cpu(), dy)
    assert_identical(kernport.get_op(name).spec.reference(dy, x, *bounds), dy)


@pytest.mark.parametrize("beta", [0.0, 1e-40, 2.9e-39, -2.9e-39, 3e38])
def test_softplus_takes_a_beta_whose_reciprocal_is_no_normal_number(device, beta):
    expected = torch.nn.functional.softplus(SPECIAL, beta)
    assert_close(ops.softplus(SPECIAL.to(device), beta).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["maximum", "minimum", "fmax", "fmin"])
def test_extremum_has_the_cpus_value_beside_nans_infinities_and_subnormals(device, name):
    x, expected = SPECIAL.to(device), getattr(torch, name)(SPECIAL, SPECIAL[:, None])
    assert_close(getattr(ops, name)(x, x[:, None]).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("base", "exponent", "is_short"),
    [
        (torch.bfloat16, torch.bfloat16, True),
        (torch.float16, torch.int32, True),
        (torch.float16, torch.float32, False),
    ],
    ids=str,
)
def test_pow_takes_the_short_formula_only_for_a_half_precision_result(
    plans, device, base, exponent, is_short
):
    x, y = (
        torch.linspace(0.1, 9, 64, device=device).to(base),
        torch.linspace(-3, 3, 64, device=device).to(exponent),
    )
    assert_close(ops.pow(x, y), x**y)
    [plan] = plans
    constants = [each.which for each in plan.launch.scalars["calls"][0].signature.operands]
    assert (repr("half precision") in constants) == is_short


def test_floor_division_and_remainder_are_pythons(device):
    pairs = list(itertools.product([1.0, -1.0, 7.5, -1e6, 0.3], [0.1, -0.1, 3.0, -7.5]))
    a, b = torch.tensor(pairs, device=device).t()
    exact = [divmod(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    actual = torch.stack([ops.floor_divide(a, b), ops.remainder(a, b)], 1)
    assert actual.tolist() == torch.tensor(exact).tolist()
    assert_identical(actual[:, 1], a % b)  # where it is zero, PyTorch's has another sign than Python's


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_shift_as_in_pytorch(device, dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 0, 1, 3, limits.max // 3], dtype=dtype)
    counts = torch.tensor([0, 1, 7, 8, 31, 32, 63, 64, 100], dtype=dtype)[:, None]
    for name in "add", "mul", "pow", "bitwise_left_shift", "bitwise_right_shift":
        assert_identical(
            getattr(ops, name)(x.to(device), counts.to(device)).cpu(), getattr(torch, name)(x, counts)
        )


BAD_CALLS = {
    "bools subtracted": lambda m, x: m.sub(x > 0, x > 0),
    "float alpha for integers": lambda m, x: m.add(x.long(), 1, alpha=0.5),
    "negative power of integers": lambda m, x: m.pow(x.long(), -1),
    "bits of floats": lambda m, x: m.bitwise_and(x, x),
    "no bound": lambda m, x: m.clamp(x),
    "fill overflows": lambda m, x: m.fill(x.to(torch.int8), 300),
    "unknown rounding": lambda m, x: m.div(x, x, rounding_mode="up"),
    "float into integers": lambda m, x: m.mul(x, 2, out=x.long()),
    "in place on the smaller": lambda m, x: m.add(row := x[0].clone(), x, out=row),
    "output overlaps itself": lambda m, x: m.neg(x, out=x[:1].clone().expand(3, 4)),
    "output overlaps the input": lambda m, x: m.neg(x[:2], out=x[1:]),
    "output is the input, transposed": lambda m, x: m.neg((y := x[:, :3].clone()).t(), out=y),
    "out= under autograd": lambda m, x: m.sin(x.clone().requires_grad_(), out=x),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_call_raises_pytorchs_error_and_writes_nothing(device, name):
    x = torch.arange(12.0, device=device).view(3, 4)
    with pytest.raises(RuntimeError) as theirs:
        BAD_CALLS[name](torch, x.cpu())
    with pytest.raises(RuntimeError) as ours:
        BAD_CALLS[name](ops, x)
    assert str(ours.value)[:11] == str(theirs.value)[:11]
    assert x.flatten().tolist() == list(range(12))


def test_gradient_from_the_result_of_a_negative_slope_is_refused(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="negative slope"):
        ops.leaky_relu_backward(x, x, -0.5, True)
    with pytest.raises(TypeError, match=r"leaky_relu\(\) got an unexpected keyword argument 'slope'"):
        ops.leaky_relu(x, slope=2)


def test_in_place_passes_the_tensor_once_and_counts_the_write(plans, device):
    x = torch.arange(6.0, device=device)
    version = x._version
    assert ops.addcmul(x, x.detach(), x, value=2, out=x) is x
    assert (x.tolist(), x._version) == ([n + 2 * n * n for n in range(6)], version + 1)
    assert [list(plan.launch.tensors) for plan in plans] == [["x0"]]


def test_strided_output_keeps_its_gaps_and_reads_the_old_values(device):
    x = torch.arange(3 * 5000.0, device=device).view(3, 5000)
    expected = x.clone()
    expected[:, 1:] = x[:, 1:] + x[:, :-1]
    shifted = x[:, 1:]
    ops.add(shifted, x[:, :-1], out=shifted)
    assert_identical(x, expected)


def test_output_is_resized_to_the_results_layout_and_gets_its_rounding(device):
    x = torch.full((2, 3, 4, 5), 1.01, device=device).bfloat16().contiguous(memory_format=torch.channels_last)
    out = ops.mul(x, x, out=torch.empty(0, device=device))
    assert_identical(out, (x * x).float())
    assert out.stride() == x.stride()
    with pytest.warns(UserWarning, match="was resized"):
        assert ops.neg(x, out=torch.empty(7, device=device)).shape == x.shape


def test_in_place_is_differentiable(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = x * 3
    ops.mul(y, y, out=y).sum().backward()
    assert x.grad.tolist() == [18, 36]


def test_lists_take_few_launches_with_a_number_for_each_tensor(plans, device):
    sizes = [(8 * (1 + at % 5), 1 + at % 3) for at in range(48)]
    xs, ys = ([torch.randn(size, device=device) for size in sizes] for _ in "xy")
    scales, step = [0.5 * at for at in range(48)], torch.tensor(2.0, device=device)
    expected = torch._foreach_addcmul(xs, ys, [step] * 48, scales)
    assert ops.addcmul(xs, ys, step, value=scales, out=xs) is xs
    assert_close(xs, list(expected))
    assert [len(plan.grids) for plan in plans] == [3]


def test_lists_may_mix_dtypes_layouts_and_empty_tensors(device):
    x = torch.randn(6, 70, device=device)
    xs = [x, x.t(), x.half(), x[:0], x.long(), x[0, 1:], x[0, 0], x[:, 0], x.bfloat16(), x[1], x[2]]
    for actual, expected in zip(ops.mul(xs, 2.5), xs, strict=True):
        assert_identical(actual, expected * 2.5)


def test_lists_that_share_memory_go_in_order(device):
    a, b = torch.ones(16, device=device), torch.zeros(16, device=device)
    ops.add([a, a, b], [a, 1, a], out=[a, a, b])
    assert (a.tolist(), b.tolist()) == ([3] * 16, [3] * 16)
    with pytest.raises(RuntimeError, match="lists of one length, but got 1 and 2"):
        ops.add([a, b], [a])


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.0, 0.9)}], ids=str)
def test_fused_adam_on_a_bare_device_follows_the_cpu(bare, optimizer, options):
    def trained(device):
        generator = torch.Generator().manual_seed(0)
        params = [torch.randn(size, generator=generator).to(device) for size in (16, (3, 8), 5)]
        stepper = optimizer(params, lr=0.1, weight_decay=0.1, fused=device != "cpu", **options)
        for scale in 1, 0.01, 3:
            for param in params:
                param.grad = (scale * torch.randn(param.shape, generator=generator)).to(device)
            stepper.step()
        return [param.cpu() for param in params]

    with kernport.enable(), observe() as plans:
        assert_close(trained(bare), trained("cpu"))
    assert [len(plan.grids) for plan in plans if plan.op == "adam_step"] == [1] * 3


def test_fills_and_arange_on_a_bare_device(bare):
    calls = [
        lambda device: torch.arange(2**40, 2**40 + 9, 2, device=device),
        lambda device: torch.arange(1, 0, -0.3, device=device),
        lambda device: torch.arange(300, dtype=torch.bfloat16, device=device),
        lambda device: torch.full((2, 3), 0.1, dtype=torch.float64, device=device),
        lambda device: torch.arange(0.0, -8.000001, -4.0, dtype=torch.int64, device=device),
        lambda device: torch.arange(0, device=device),
        lambda device: torch.full((2, 3), 7.9, dtype=torch.int8, device=device),
        lambda device: torch.zeros(3, device=device).expand(2, 3).fill_(-math.inf),
        lambda device: torch.ones(4, 4, dtype=torch.bool, device=device).fill_diagonal_(False),
    ]
    with kernport.enable():
        for call in calls:
            assert_close(call(bare).cpu(), call("cpu"))
        with pytest.raises(RuntimeError, match="step sign"):
            torch.arange(3, 0, device=bare)


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="enable() needs torch 2.9")
def test_enable_leaves_pointwise_ops_to_a_library(plans, device):
    x = torch.ones(3, device=device)
    with kernport.enable():
        assert (x + x).sin().tolist() == pytest.approx([math.sin(2)] * 3)
    assert plans == []


def test_compiled_and_transformed_calls_give_the_eager_result(device):
    def function(x, y):
        z = ops.add(ops.gelu(x, approximate="tanh"), y, alpha=0.5)
        return ops.mul(z, 2, out=z).sum() + ops.sin([x, y])[1].sum()

    x, y = (torch.randn(4, 8, device=device, requires_grad=True) for _ in "xy")
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    eager, traced = (torch.autograd.grad(each(x, y), (x, y)) for each in (function, compiled))
    assert_close(traced, eager)
    with kernport.strict(False):
        assert_close(torch.func.grad(function, (0, 1))(x, y), eager)


def assert_autocast_gives_the_references_dtypes(device):
    """It gives the ops whose result is float32."""
    x, upcast = torch.ones(3).bfloat16().to(device), set()
    with torch.autocast(device.type, torch.bfloat16):
        for op in kernport.list_ops(family="pointwise", dtype="bfloat16"):
            named = op.spec.by_name(op.spec.example(x, -1))
            ours, theirs = (as_tuple(each(**named))[0] for each in (getattr(ops, op.name), op.spec.reference))
            assert ours.dtype == theirs.dtype, op.name
            upcast |= {op.name} if ours.dtype == torch.float32 else set()
    return upcast


def test_autocast_gives_pytorchs_dtypes(device):
    assert ("pow" in assert_autocast_gives_the_references_dtypes(device)) == HAS_GPU


def test_autocast_on_a_bare_device_has_cudas_rules(bare):
    with kernport.enable():
        assert assert_autocast_gives_the_references_dtypes(bare) >= {"exp", "pow", "rsqrt", "softplus"}


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("_gigabytes")
def test_offsets_past_32_bits():
    x = torch.empty(2**19 + 1, 4096, dtype=torch.int8, device="cuda")
    column = torch.arange(len(x), device="cuda").to(torch.int8)[:, None]
    with kernport.strict():
        ops.fill([x, column.clone()], 1, out=[x, column.clone()])
        ops.add(x, column, out=x)
        transposed = ops.copy(torch.empty(x.t().shape, dtype=x.dtype, device="cuda"), x.t())
    assert torch.equal(transposed[-1], column[:, 0] + 1)
    assert torch.equal(x[-1], (column[-1] + 1).expand(4096))
