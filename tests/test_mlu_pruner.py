"""The NRAM pruner, over every kernel, and the kernels' byte estimates against their compiled IR."""

import copy
import dataclasses
import re

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kernport
from fakes import PORTABLE_ON_MLU, planned, planned_example
from kernport import Config
from kernport.launch.binding import list_bindings
from kernport.records import FLOAT_DTYPES
from kernport.testing.compilation import spec_calls
from kernport.testing.targets import Target
from kernport_mlu import kernport_kernels, tuning
from kernport_mlu.devices import KNOWN_DEVICES
from live_tiles import optimised_module, peak_float_bytes

BF16, F32 = torch.bfloat16, torch.float32
OWN_KERNELS = kernport_kernels(KNOWN_DEVICES["mlu590"])

sizes = st.integers(0, 20).flatmap(lambda power: st.integers(2**power // 2 + 1, 2**power))
calls = st.fixed_dictionaries(
    {
        "shape": st.tuples(sizes, sizes) | st.tuples(st.integers(1, 99), sizes, sizes),
        "dim": st.just(1),
        "dtype": st.sampled_from(FLOAT_DTYPES),
        "op": st.sampled_from(["softmax", "log_softmax"]),
        "cores": st.integers(1, 64),
        "on_chip_bytes": st.integers(100, 4096) | st.integers(2**15, 2**21),
    }
)
table_configs = st.builds(
    Config,
    meta=st.fixed_dictionaries({}, optional={"BLOCK_ROWS": sizes, "BLOCK_N": sizes}),
    num_warps=st.sampled_from([None, 1, 2, 4, 8, 32]),
    num_stages=st.sampled_from([None, 0, 1, 3, 5]),
    options=st.sampled_from([{}, {"bottleneck": "io"}, {"maxnreg": 64}]),
)


@settings(max_examples=300)
@given(call=calls, configs=st.lists(table_configs, max_size=3), data=st.data())
def test_pruner_gives_distinct_legal_configs_for_any_kernel_that_accepts(call, configs, data):
    explanation = planned("mlu590", **call)
    stage = data.draw(st.sampled_from([explanation.forward, explanation.backward]))
    launches = [
        dataclasses.replace(stage.launch, kernel=kernel)
        for kernel in (*OWN_KERNELS, *kernport.portable_kernels())
        if (kernel.op, kernel.backward) == (stage.op, stage.backward)
    ]
    for launch in launches:
        if launch.kernel.schedule.cannot(launch):
            continue
        given_configs = copy.deepcopy(configs)
        pruned = tuning.prune(launch, given_configs)
        assert given_configs == configs
        assert len(set(pruned)) == len(pruned) > 0
        for config in pruned:
            assert launch.on_chip_bytes(config) <= 0.9 * call["on_chip_bytes"]
            assert config.num_warps in (1, 4)
            assert "maxnreg" not in config.options
            assert all(extent.bit_count() == 1 for extent in launch.tile(config))
            assert all(
                binding.grid[0] * config.num_warps <= 65535 for binding in list_bindings(launch, config)
            )


@settings(max_examples=200)
@given(call=calls)
def test_plan_fills_nram_with_aligned_tiles_on_one_program_a_core(call):
    assume(call["on_chip_bytes"] >= 2**15)
    explanation = planned("mlu590", **call)
    for plan in explanation.forward, explanation.backward:
        launch, config = plan.launch, plan.config
        assert not any("does not fit:" in refusal.reason for refusal in plan.refusals)
        for axis, extent in launch.tile_axes.items():
            doubled = config.with_meta(**{axis: 2 * config.meta[axis]})
            assert config.meta[axis] >= extent or not launch.fits_on_chip(doubled)
        for binding in list_bindings(launch, config):
            innermost = binding.scalars["BLOCK_N" if binding.scalars["AXIS"] else "BLOCK_ROWS"]
            assert innermost * call["dtype"].itemsize % 256 == 0
            assert binding.grid[0] <= call["cores"]
            assert binding.options["bottleneck"] == "simd"


@pytest.mark.parametrize(
    ("shape", "dtype", "block_rows", "stages"),
    [
        ((9999, 1024), BF16, 16, 3),
        ((9999, 16384), F32, 1, 3),
        ((9999, 32768), BF16, 1, 1),
        ((192, 1024), F32, 4, 1),
    ],
)
def test_three_stages_are_used_where_they_fit_and_there_is_a_loop(shape, dtype, block_rows, stages):
    config = planned("mlu590", shape, dtype=dtype).config
    assert (config.meta["BLOCK_ROWS"], config.num_stages) == (block_rows, stages)


def test_each_further_stage_costs_a_tile_in_and_a_tile_out():
    launch = planned("mlu590", (9999, 1024)).forward.launch
    one, three = (launch.on_chip_bytes(Config(meta={"BLOCK_ROWS": 8}, num_stages=n)) for n in (1, 3))
    assert three - one == 2 * (2 + 2) * 8 * 1024


def test_warps_are_rounded_as_the_compiler_would_and_a_cluster_counts_as_one_core():
    launch = planned("mlu590", (9999, 1024)).forward.launch
    firsts = [tuning.prune(launch, [Config(num_warps=warps)])[0] for warps in (None, 2, 4, 16)]
    assert [(config.num_warps, list_bindings(launch, config)[0].grid[0]) for config in firsts] == [
        (1, 48),
        (1, 48),
        (4, 12),
        (4, 12),
    ]


@pytest.mark.parametrize("counts", ["num_warps=1, num_stages=3,", ""], ids=["exported", "only the tile"])
def test_winner_from_a_table_is_not_grown_again(install, counts):
    entry = f"Config(meta={{'BLOCK_ROWS': 2}}, {counts} when={{'width': 1024}})"
    table = f"{{'log_softmax_inner_row_loop': [{entry}]}}"
    install("mine", f"@hookimpl\ndef kernport_tuning_table(profile): return {table}", extends="mlu")
    assert [planned("mlu590", (9999, width)).config.meta["BLOCK_ROWS"] for width in (1024, 2048)] == [2, 8]


@pytest.mark.parametrize(("rows", "wide"), [(4096, False), (524289, True)])
def test_64_bit_offsets_ask_for_the_compilers_emulation(rows, wide):
    assert planned("mlu590", (rows, 4096)).config.options.get("enable_soft_i64", False) == wide


@pytest.mark.triton32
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


@pytest.mark.triton32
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
@pytest.mark.triton32
@pytest.mark.parametrize(
    "op",
    [
        "addmm",
        "batch_norm",
        "conv2d",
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
