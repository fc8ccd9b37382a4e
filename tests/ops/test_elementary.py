"""The elementary functions against float64, over the whole range of float32."""

import math

import pytest
import torch
import triton
import triton.language as tl

from gpu_rounding import round_as_a_gpu
from kernport.kernels import elementary
from kernport.kernels.elementary.error_functions import normal_cdf
from kernport.kernels.elementary.powers import rough_power
from kernport.simulator.interpreter import interpret
from layouts import HAS_GPU
from ulps import SPECIAL, operands, ulp_errors

BINARY = {"atan2", "copysign", "fmod", "hypot", "power", "rough_power"}
FUNCTIONS = vars(elementary) | {"normal_cdf": normal_cdf, "rough_power": rough_power}
IN_TORCH = {"power": "pow", "rint": "round"}
ULPS = dict.fromkeys(elementary.__all__, 4) | {"erfc": 6, "power": 5}
ULPS |= dict.fromkeys(["copysign", "fmod", "rint", "signbit", "trunc"], 0)


@pytest.fixture(autouse=True, params=["native"] if HAS_GPU else ["IEEE", "GPU"])
def rounding(request, monkeypatch):
    if request.param == "GPU":
        round_as_a_gpu(monkeypatch)


@triton.jit
def _apply(x_ptr, y_ptr, out_ptr, n, FUNCTION: tl.constexpr, BINARY: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + offsets, offsets < n), tl.load(y_ptr + offsets, offsets < n)
    result = FUNCTION(x, y) if BINARY else FUNCTION(x)
    tl.store(out_ptr + offsets, result.to(tl.float32), offsets < n)


def evaluate(name, *inputs):
    inputs = [x.to("cuda" if HAS_GPU else "cpu") for x in inputs]
    out, block = (
        torch.empty_like(inputs[0]),
        512 if HAS_GPU else min(2**16, triton.next_power_of_2(len(inputs[0]))),
    )
    arguments = inputs[0], inputs[-1], out, len(out), FUNCTIONS[name], name in BINARY, block
    grid = triton.cdiv(len(out), block), 1, 1
    _apply[grid](*arguments) if HAS_GPU else interpret(_apply, grid, arguments)
    return out.cpu()


def worst_error(name, count):
    inputs = operands(1 + (name in BINARY), count)
    exact = getattr(torch, IN_TORCH.get(name, name))(*(x.double() for x in inputs)).double()
    actual = evaluate(name, *inputs)
    error, at = ulp_errors(actual, exact).max(0)
    return error.item(), f"{name}{[x[at].item() for x in inputs]} is {exact[at]}, not {actual[at]}"


@pytest.mark.parametrize("name", elementary.__all__)
def test_function_is_within_a_few_ulp_and_has_the_special_values_of_c99(name):
    error, where = worst_error(name, 2**21 if HAS_GPU else 2**15)
    assert error <= ULPS[name], where


@pytest.mark.parametrize(
    ("name", "x"), [("exp", 0), ("cosh", 0), ("erfc", 0), ("tanh", 20), ("cos", 0), ("erf", 4)]
)
def test_result_is_exactly_one_where_it_should_be(name, x):
    assert evaluate(name, torch.tensor([float(x)])).item() == 1


def test_whole_powers_of_small_integers_are_exact():
    x, y = torch.cartesian_prod(torch.arange(-12.0, 13), torch.arange(7.0)).T.contiguous()
    assert torch.equal(evaluate("power", x, y), (x.long() ** y.long()).float())


def test_log10_of_a_power_of_ten_is_an_integer():
    exponents = torch.arange(-37, 39)
    assert torch.equal(evaluate("log10", (10 ** exponents.double()).float()), exponents.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rough_power_is_within_a_hundredth_of_a_half_types_ulp(dtype):
    x, y = operands(2, 2**15)
    x = x.to(dtype).float()  # y may be a Python number
    actual, exact = evaluate("rough_power", x, y), x.double() ** y.double()
    info = torch.finfo(dtype)
    is_in_range = (exact.abs() <= info.max) & (exact.abs() >= info.smallest_normal * info.eps)
    assert ulp_errors(actual, exact)[is_in_range].max() <= 0.01 * info.eps * 2**23
    rounded, expected = actual[~is_in_range].to(dtype), exact[~is_in_range].to(dtype)
    assert ulp_errors(rounded, expected.double()).max() == 0


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1, 1e30])
def test_fmod_is_exact_where_a_whole_tile_has_small_quotients(scale):
    y = (torch.rand(2**15) + 0.5) * scale
    whole = torch.randint(-(10**6), 10**6, y.shape) >> torch.randint(20, y.shape)
    for x in y * whole, y * (whole + torch.rand_like(y)), (y * whole).nextafter(0 * y):
        assert torch.equal(evaluate("fmod", x, y).double(), x.double().fmod(y.double()))


@pytest.mark.parametrize("scale", [1e-42, 1e-37, 1e-30, 1, 6e29, 1e31])
@pytest.mark.parametrize("most", [2**22 - 8, 2**23])
def test_fmod_is_exact_next_to_each_digits_ties_and_to_multiples(scale, most):
    y = (torch.rand(2**13) + 0.5) * scale
    y = torch.cat([y, y.log2().floor().exp2().nextafter(0 * y)])
    whole = torch.randint(-most, most, y.shape) >> torch.randint(23, y.shape)
    for quotient in (
        whole,
        whole - whole.sign() / 2,
        whole * torch.rand_like(y),
        (whole / 1024).trunc() * 1024,
    ):
        x = y * quotient
        for each in x, x.nextafter(0 * x), x.nextafter(2 * x):
            assert ulp_errors(evaluate("fmod", each, y), each.double().fmod(y.double())).max() == 0


@pytest.mark.parametrize("x", [0.0, -1e-40, 1.5, 3e38, math.inf, math.nan])
def test_fmod_has_its_special_values_with_no_other_element_to_choose_the_path(x):
    for y in SPECIAL.tolist():
        a, b = torch.tensor([[x], [y]])
        assert ulp_errors(evaluate("fmod", a, b), a.double().fmod(b.double())).item() == 0, y


@pytest.mark.parametrize("exponent", [-149, -140, -127, -60, 0, 100])
def test_fmod_of_the_largest_numbers_is_exact(exponent):
    x, y = (torch.rand(2**12) * 0.99 + 1) * 2.0**127, (torch.rand(2**12) + 1) * 2.0**exponent
    assert torch.equal(evaluate("fmod", x, y).double(), x.double().fmod(y.double()))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_periodic_function_is_accurate_next_to_its_zeros_and_poles(name):
    multiples = torch.arange(1, 2**15, dtype=torch.float64) * torch.pi / 2
    x = torch.cat([multiples.float(), torch.tensor([16367173 * 2.0**72])])  # the closest of all floats
    assert ulp_errors(evaluate(name, x), getattr(torch, name)(x.double())).max() <= ULPS[name]


@pytest.mark.parametrize("name", ["sin", "tan", "fmod"])
def test_result_does_not_depend_on_the_rest_of_its_tile(name):
    x, y = torch.linspace(-6000, 6000, 500), torch.linspace(0.1, 3, 500)
    beside_huge = evaluate(name, torch.cat([x, torch.tensor([1e30])]), torch.cat([y, torch.ones(1)]))
    assert torch.equal(evaluate(name, x, y), beside_huge[:-1])


def test_normal_cdf_is_as_close_as_one_from_erf():
    [x] = operands(1, 2**15)
    exact = torch.special.ndtr(x.double())
    torch.testing.assert_close(evaluate("normal_cdf", x).double(), exact, atol=2**-23, rtol=0, equal_nan=True)
    assert not evaluate("normal_cdf", x[x < -13]).any()  # gelu multiplies it by x
