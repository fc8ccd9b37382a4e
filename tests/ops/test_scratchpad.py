"""The portable kernels on an MLU's profile, and each footprint there against the kernel's compiled IR."""

import dataclasses
import re

import pytest
import torch

import kernport
from fakes import PORTABLE
from kernport.launch.binding import list_bindings
from kernport.testing import compare_with_pytorch, observe
from kernport.testing.compilation import spec_calls
from kernport.testing.dry_run import planned, planned_example
from kernport.testing.targets import Target
from live_tiles import optimised_module, peak_float_bytes
from pointwise_ops import POINTWISE_OPS

pytestmark = pytest.mark.triton32

BF16, F32 = torch.bfloat16, torch.float32
# The portable kernels on an MLU's profile, through its pruner.
PORTABLE_ON_MLU = f"""{PORTABLE}
from kernport_mlu import devices, kernport_num_warps, kernport_prune_configs

@hookimpl
def kernport_known_devices():
    return {{"chip": devices.KNOWN_DEVICES["mlu590"]}}
"""


@pytest.mark.parametrize(
    ("schedule", "shape"),
    [("multi_row", (70, 50)), ("single_row", (5, 1100)), ("looped", (3, 300, 70)), ("split", (2, 9000))],
)
def test_portable_kernels_match_pytorch_with_the_pruners_tiles(install, op, schedule, shape):
    install("acme", PORTABLE_ON_MLU)
    with kernport.simulate("chip", cores=4, on_chip_bytes=65536), kernport.strict(), observe() as plans:
        assert compare_with_pytorch(op, (torch.randn(shape), 1)) == []
    assert {plan.kernel.removeprefix(f"{op}_").removeprefix("backward_") for plan in plans} == {schedule}


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("device", "schedule", "shape"),
    [
        ("mlu590", "inner_one_tile", (200, 1000)),
        ("mlu590", "inner_row_loop", (9999, 1000)),
        ("mlu590", "inner_column_loop", (99, 99999)),
        ("mlu590", "non_inner_one_tile", (2, 100, 999)),
        ("mlu590", "non_inner_row_loop", (99, 100, 999)),
        ("mlu590", "non_inner_column_loop", (99, 9999, 999)),
        ("mlu590", "partials", (3, 999999)),
        ("mlu590", "partials", (1, 99999, 99)),
        ("chip", "multi_row", (9999, 1000)),
        ("chip", "single_row", (9999, 5000)),
        ("chip", "looped", (99, 99999)),
        ("chip", "split", (3, 999999)),
    ],
)
def test_byte_estimate_covers_the_live_tiles_of_the_compiled_kernel(
    install, op, dtype, device, schedule, shape
):
    install("acme", PORTABLE_ON_MLU)
    explanation = planned(device, shape, 1, dtype, op)
    for plan in explanation.forward, explanation.backward:
        assert plan.kernel.removeprefix(f"{op}_").removeprefix("backward_") == schedule
        modules = list(map(optimised_module, list_bindings(plan.launch, plan.config)))
        live = max(map(peak_float_bytes, modules))
        estimate = plan.launch.on_chip_bytes(dataclasses.replace(plan.config, num_stages=1))
        # The upper bound keeps an estimate from wasting most of NRAM.
        assert live <= estimate <= 2 * live, (plan.kernel, live / plan.launch.tile_elements(plan.config))
        assert not any("f64" in str(module) for module in modules)  # an MLU has none


@pytest.mark.parametrize(
    ("op", "shape", "keywords", "schedule"),
    [
        ("layer_norm", (9999, 1000), {}, "row_loop"),
        ("layer_norm", (9999, 99999), {}, "looped"),
        ("rms_norm", (9999, 99999), {}, "looped"),
        ("add_rms_norm", (9999, 8000), {}, "row_loop"),
        ("cross_entropy", (999, 50257), {}, "column_loop"),
        ("cross_entropy", (999, 50257), {"softcap": 30.0, "label_smoothing": 0.1}, "column_loop"),
        ("linear_cross_entropy", (400, 64), {"softcap": 30.0}, "chunked"),
        ("linear_cross_entropy", (1000, 256), {}, "chunked"),
        ("linear_jsd", (400, 64), {}, "chunked"),
        ("kl_div", (999, 32000), {}, "blocks"),
        ("jsd", (999, 32000), {}, "blocks"),
        ("swiglu", (999, 32000), {}, "blocks"),
        ("geglu", (999, 32000), {}, "blocks"),
        ("rope", (4, 999, 32, 128), {}, "blocks"),
    ],
)
def test_training_op_runs_on_one_program_a_core_within_an_estimate_that_covers_its_live_tiles(
    op, shape, keywords, schedule
):
    explanation = planned_example("mlu590", op, shape, **keywords)
    assert explanation.kernel == f"{op}_{schedule}"
    for plan in explanation.forward, explanation.backward:
        bindings = list_bindings(plan.launch, plan.config)
        assert 24 < max(binding.grid[0] for binding in bindings) <= 48
        modules = list(map(optimised_module, bindings))
        estimate = plan.launch.on_chip_bytes(dataclasses.replace(plan.config, num_stages=1))
        assert max(map(peak_float_bytes, modules)) <= estimate <= 0.9 * 524288
        assert not any("f64" in str(module) for module in modules)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        "addmm",
        "batch_norm",
        "conv2d",
        "max_pool2d",
        "mv",
        "scaled_dot_product_attention",
        "upsample_bicubic2d_aa",
        "upsample_nearest2d",
        "weight_norm",
    ],
)
def test_benchmark_shapes_lower_to_ir_without_float64(op):
    """The interpreter takes code that the front end refuses."""
    target = Target(backend="mlu", simulated="mlu590")
    plans = [plan for call in spec_calls(target, op) if call.is_benchmark for plan in call.plans(target)]
    bindings = [binding for plan in plans for binding in list_bindings(plan.launch, plan.config)]
    assert bindings
    assert not any(re.search(r"\bf64|xf64", str(optimised_module(binding))) for binding in bindings)


@pytest.mark.slow
@pytest.mark.parametrize("op", POINTWISE_OPS)
def test_pointwise_estimate_covers_the_live_tiles_and_there_is_no_float64(op):
    target = Target(backend="mlu", simulated="mlu590")
    (plan,) = [plan for call in spec_calls(target, op) if call.is_benchmark for plan in call.plans(target)]
    (module,) = map(optimised_module, list_bindings(plan.launch, plan.config))
    assert peak_float_bytes(module) <= plan.launch.on_chip_bytes(
        dataclasses.replace(plan.config, num_stages=1)
    )
    assert "f64" not in str(module)
