"""What a bare device does with an op that nothing serves."""

import pytest
import torch
import triton.language as tl
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernport
from bare_calls import assert_matches, ran, values
from kernport.integrations.bare import route_of
from kernport.testing import observe

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("call", "op", "caller", "words"),
    [
        (torch.linalg.cholesky_ex, "linalg_cholesky_ex", None, 'Lowering\\(name="linalg_cholesky_ex"'),
        (torch.digamma, "digamma", None, 'only into itself(.|\n)*pointwise\\(aten="digamma"\\)'),
        (torch.special.log_ndtr, "special_erfcx", "aten::special_log_ndtr", "^aten::special_log_ndtr needs"),
        (
            lambda x: x.cpu().double().to(x.device).sum(0),
            "sum.dim_IntList",
            None,
            "another dtype than float64",
        ),
    ],
)
def test_a_missing_op_is_named_with_the_way_to_add_it(served, call, op, caller, words):
    with pytest.raises(kernport.MissingOpError, match=words) as raised:
        call(values(2, 2).to(served))
    assert isinstance(raised.value, NotImplementedError)
    assert (raised.value.op, raised.value.caller) == (f"aten::{op}", caller)


def test_a_missing_op_in_a_backward_raises_and_serving_goes_on(served):
    x = values(3).to(served).requires_grad_()
    y = checkpoint(torch.sin, x, use_reentrant=False)
    y.register_hook(torch.digamma)
    with pytest.raises(kernport.MissingOpError, match="digamma"):
        y.sum().backward()
    assert_matches(torch.sin, served, values(3))


def test_an_op_that_is_defined_later_is_served_in_all_its_forms(served):
    x = values(3).abs()
    with pytest.raises(kernport.MissingOpError):
        torch.special.spherical_bessel_j0(x.to(served))

    @kernport.pointwise(promotion="float", aten="special_spherical_bessel_j0")
    def sinc(x):
        return tl.sin(x) / x

    out = torch.special.spherical_bessel_j0(x.to(served), out=torch.empty(0, device=served))
    assert_close([torch.special.spherical_bessel_j0(x.to(served)).cpu(), out.cpu()], [x.sin() / x] * 2)


def test_the_devices_own_kernel_takes_what_no_op_does(bare):
    def on_host(op):
        return lambda *args: op(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args)).to(bare)

    x = values(3).double()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in aten.mul.Tensor, aten.digamma.default:
            library.impl(op, on_host(op), "PrivateUse1")
        with kernport.enable(), observe() as plans:
            assert_close((x.to(bare) * 0.1).digamma().cpu(), (x * 0.1).digamma())
            assert not ran(plans)
            assert_close((x.float().to(bare) * 0.1).cpu(), x.float() * 0.1)
            assert ran(plans) == {"mul"}


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("mm.out", ("kernel", "mm")),
        ("layer_norm", ("kernel", "layer_norm")),
        ("convolution_backward", ("kernel", "conv2d")),
        ("transpose.int", ("device", None)),
        ("baddbmm", ("decomposition", None)),
        ("upsample_bilinear2d_backward", ("decomposition", None)),
        ("digamma", ("missing", None)),
        ("_fft_r2c", ("missing", None)),
    ],
)
def test_a_route_is_known_without_a_device(name, route):
    assert route_of(name) == route
