"""The simulator refuses what the device would, and computes as it would."""

import pytest
import torch
import triton
import triton.language as tl

import kernport
from fakes import KNOWS_A_CHIP, run_python
from kernport import Config, TensorInfo
from kernport.kernels.assembly import assembly
from kernport.launch.binding import Binder
from kernport.ops import softmax
from kernport.simulator.interpreter import load_in_interpreter
from kernport_cuda.devices import KNOWN_DEVICES


def install_kernel(install, fault, config="Config()"):
    install(
        "acme",
        f"{KNOWS_A_CHIP}\n@hookimpl\ndef kernport_kernels(profile): return [faulty_kernel({fault!r})]"
        f"\n@hookimpl\ndef kernport_tuning_table(profile): return {{'own': [{config}]}}",
    )


@pytest.mark.parametrize(
    ("config", "limits", "message"),
    [
        ("Config(num_warps=32)", {}, "2048 threads are over chip's limit of 1024"),
        ("Config(num_warps=3)", {}, "not a power of two"),
        ("Config(meta={'BYTES': 65537})", {}, "65537 on-chip bytes"),
        ("Config(options={'maxnreg': 64})", {}, "no launch option maxnreg"),
        ("Config()", {"max_grid": (4, 1, 1)}, r"grid \(5,\) is over"),
        ("Config()", {"max_programs": 4}, "limit of 4 programs"),
    ],
)
def test_launch_over_a_limit_is_refused(install, config, limits, message):
    install_kernel(install, "Sound", config)
    with kernport.simulate("chip", **limits), pytest.raises(kernport.LaunchLimitError, match=message):
        softmax(torch.randn(5, 8), -1)


def test_tensor_unlike_the_one_that_was_bound_is_refused(install):
    install_kernel(install, "BindsAnAlignedInput")
    with kernport.simulate("chip"), pytest.raises(kernport.KernelError, match="was bound as"):
        softmax(torch.randn(9)[1:], -1)


def test_failed_launch_leaves_tritons_language_as_it_was(install):
    install_kernel(install, "WritesTooFar")
    patched = tl, tl.tensor, tl.block_type, triton.JITFunction
    before = [dict(vars(namespace)) for namespace in patched]
    with kernport.simulate("chip"), pytest.raises(kernport.KernelError, match="writes outside"):
        softmax(torch.randn(5, 8), -1)
    assert [dict(vars(namespace)) for namespace in patched] == before


def interpret(function, *tensors, **scalars):
    bind = Binder(KNOWN_DEVICES["h100"], Config(), load_in_interpreter)
    bind(function, (1,), list(map(TensorInfo.of, tensors)), **scalars)(*tensors)
    return tensors[-1]


@triton.jit
def _scaled_product(a_ptr, b_ptr, out_ptr, scale):
    at = tl.arange(0, 256)
    tl.store(out_ptr + at, (tl.load(a_ptr + at) * tl.load(b_ptr + at)).to(tl.float32) * scale)


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at)))


def test_bfloat16_rounds_to_nearest_even_and_computes_on_values():
    a, b = torch.randn(2, 16, 16).bfloat16()
    product = interpret(_scaled_product, a, b, torch.empty_like(a), scale=1.25)
    assert torch.equal(product, ((a * b).float() * 1.25).bfloat16())
    torch.testing.assert_close(interpret(_matmul, a, b, torch.empty(16, 16)), a.float() @ b.float())


@triton.jit
def _fill_if_positive(out_ptr, value):
    tl.store(out_ptr + tl.arange(0, 4), value, value > 0)


@pytest.mark.parametrize(("value", "expected"), [(3, 3), (-3, 0)])
def test_scalar_comparison_serves_as_a_mask(value, expected):
    assert interpret(_fill_if_positive, torch.zeros(4), value=value).tolist() == [expected] * 4


@triton.jit
def _operators(a_ptr, b_ptr, out_ptr, scalar):
    at = tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8)
    a, b = tl.load(a_ptr + 7 + -tl.arange(0, 8))[:, None], tl.load(b_ptr + tl.arange(0, 8))
    results = (
        a + b,
        3 - a + b,
        a * b * 65537,
        a * scalar - b,
        a * 0.1 + b,
        a / b,
        7 / b + a,
        (a < b) & (b > -2),
        a == b,
    )
    if a.dtype.is_int() and b.dtype.is_int():
        results = (*results, a // b, a % b, -7 // b + a % 3, a & b)
    for position, result in enumerate(results):
        tl.store(out_ptr + 64 * position + at, result)


@pytest.mark.parametrize("other", [torch.int32, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32], ids=str)
def test_operators_in_numpy_give_what_tritons_own_interpreter_gives(monkeypatch, dtype, other):
    values = torch.tensor([-(2**30), -7.5, -2, -1, 1, 3.3, 7, 2**30])
    if dtype == other == torch.float32:
        values[2:5] = torch.tensor([torch.nan, torch.inf, 0])

    def results():
        out = torch.zeros(13, 64, dtype=torch.float64)
        return interpret(_operators, values.to(dtype), values.to(other), out, scalar=5)

    _, quick = results(), results()  # the first use of each operator is Triton's own
    monkeypatch.setattr("kernport.simulator.interpreter.use_plain_operators", lambda: None)
    torch.testing.assert_close(quick, results(), rtol=0, atol=0, equal_nan=True)
    assert quick[:9].count_nonzero(1).all()


def test_first_simulation_imports_no_triton_module_under_the_patches():
    imported = run_python("""
        import sys, torch, kernport, triton.language as tl
        real_load = tl.load
        def watch(event, args):
            if event == "import" and args[0].startswith("triton") and tl.load is not real_load:
                print(args[0])
        sys.addaudithook(watch)
        with kernport.simulate("h100"), kernport.strict():
            kernport.ops.softmax(torch.zeros(2, 16), -1)
    """)
    assert imported == ""


def test_missing_scalar_is_named():
    with pytest.raises(TypeError, match="_scaled_product got no value for scale"):
        interpret(_scaled_product, *torch.zeros(3, 256))


def test_triton_that_lacks_a_call_fails_only_the_kernel_that_uses_it(monkeypatch):
    monkeypatch.delattr(tl, "debug_barrier")
    with kernport.simulate("h100"), kernport.strict():
        with pytest.raises(kernport.KernelError, match=r"softmax_split .*debug_barrier"):
            softmax(torch.zeros(36864), 0)
        assert softmax(torch.zeros(4), 0).tolist() == [0.25] * 4


_TWICE = assembly("shl.b32 $0, $1, 1;", lambda x: 2 * x)


@triton.jit
def _run_assembly(x_ptr, TEXT: tl.constexpr):
    pointers = x_ptr + tl.arange(0, 4)
    tl.store(pointers, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(pointers)], tl.int32, True, 1))


def test_inline_assembly_runs_its_model_and_needs_one():
    x = torch.arange(4, dtype=torch.int32)
    interpret(_run_assembly, x, TEXT=_TWICE)
    assert x.tolist() == [0, 2, 4, 6]
    with pytest.raises(kernport.KernelError, match="needs a model of 'brev"):
        interpret(_run_assembly, x, TEXT="brev.b32 $0, $1;")
