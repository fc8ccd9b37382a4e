import itertools
import json
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

import kernport
from fakes import chip
from kernport.bench import measurement, peers
from kernport.bench.plot import save_plot
from kernport.bench.results import Report, Row, Timing
from kernport.cli.bench import print_report
from kernport.cli.workload import choose_work


def test_module_prints_ops_as_json():
    ops = json.loads(subprocess.check_output([sys.executable, "-m", "kernport", "ops", "--json"]))
    assert [op["name"] for op in ops] == kernport.ops.__all__
    dtypes = ["float32", "float16", "bfloat16"]
    kernels = next(op["kernels"] for op in ops if op["name"] == "softmax")
    assert {"backend": "cuda", "name": "softmax_resident", "own": True, "dtypes": dtypes} in kernels


def test_tables_name_kernels_and_evidence(run):
    assert "portable: multi_row, single_row, split, looped" in " ".join(run("ops softmax")[1].split())
    assert "own: row_loop" in run("ops layer_norm")[1]
    assert "portable: tiled, looped" in run("ops --family norms --backend rocm")[1]
    assert "run on hardware" in run("backends")[1]


@pytest.mark.parametrize("options", ["", "--family pointwise", "--family matmul", "conv2d add"])
def test_table_of_ops_fits_a_terminal(run, options):
    code, table, _ = run(f"ops {options}")
    assert code == 0
    assert max(map(len, table.splitlines())) <= 80
    assert len(table.splitlines()) < 100
    assert options or set(kernport.ops.__all__) <= set(table.replace(",", " ").split())


def test_commands_take_aten_names(run):
    assert [op["name"] for op in json.loads(run("ops aten::_softmax mm --json")[1])] == ["mm", "softmax"]
    assert json.loads(run("explain native_layer_norm --shape 4,8 --json")[1])["op"] == "layer_norm"
    _, report, _ = run("check --op aten::triu --simulate h100 --dtype float16 --jobs 1 --json")
    assert json.loads(report)["targets"][0]["ops"] == ["triu"]


@pytest.mark.filterwarnings("ignore::kernport.PluginWarning")
def test_broken_plugin_is_listed_with_its_reason_and_fails_a_check(install, run):
    install("acme", "raise OSError('libacme.so [missing]')")
    code, out, _ = run("backends --json")
    acme, _, cuda, *_ = json.loads(out)
    assert (code, acme["status"], acme["devices"], cuda["name"]) == (0, "broken", [], "cuda")
    assert "libacme.so [missing]" in run("backends")[1]
    code, _, err = run("check --backend acme")
    assert (code, "libacme.so" in err) == (2, True)


def test_explain_plans_a_huge_call_without_allocating_it(run):
    code, out, _ = run("explain log_softmax --shape 40960000,32000 --dtype bfloat16 --simulate h100 --json")
    plan = json.loads(out)
    assert (code, plan["kernel"], plan["grids"], plan["simulated"]) == (
        0,
        "log_softmax_resident",
        [[40960000]],
        True,
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain sofmax --shape 4", "did you mean 'softmax'"),
        ("explain softmax --shape 4,a", "--shape takes sizes"),
        ("explain softmax --shape 4 --dtype bf16", "dtype 'bf16'"),
        ("explain softmax --shape 4 --dim 3", "Dimension out of range"),
        ("explain softmax --shape 4 --simulate h10", "did you mean 'h100'"),
        ("ops --backend cdua", "did you mean 'cuda'"),
        ("check --op sofmax", "did you mean 'softmax'"),
        ("check --op softmax --case 'od rows'", "did you mean 'odd rows'"),
        ("check --dtype half16", "dtype 'half16'"),
        ("check --compile --case 0-d", "neither --case nor --jobs"),
        ("bench --peer ligr", "did you mean 'liger'"),
        ("bench --shape 4,4 --dim 2", "has no dim 2"),
        ("bench --dim 0", "--dim needs --shape"),
        ("tune --op sofmax", "did you mean 'softmax'"),
        (f"tune --export {__file__}", "overwrites nothing"),
        ("tune --export no/such/folder/table.yaml", "does not exist"),
        ("check --compile --backend mlu", "mlu cannot compile without the device"),
        ("bench --dtype int32", "must be floating point"),
        ("bench --plot no/such/folder/chart.png", "does not exist"),
    ],
)
def test_mistake_gets_one_line_and_a_failing_exit(run, command, message):
    code, out, err = run(command)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["bench", "tune"])
def test_no_speed_is_claimed_without_hardware(run, command):
    code, _, err = run(command)
    assert (code, "no kernel to time" in err) == (2, True)


def test_bench_row_has_the_floor_and_survives_a_failing_peer(monkeypatch):
    monkeypatch.setattr(measurement, "_COPY_BYTES", 2**20)
    monkeypatch.setattr(measurement, "_REPEATS", 1)
    monkeypatch.setitem(peers.IMPLEMENTATIONS, "liger", lambda op, args: 1 / 0)
    bench = measurement.Bench(
        torch.device("cpu"), kernport.Runtime(chip(device_type="cpu")), ["eager", "liger"]
    )
    with kernport.simulate("h100"):
        row = bench.device_row(kernport.get_op("softmax").spec, kernport.Benchmark(shape=(4, 64)))
    assert (list(row.timings), list(row.failures)) == (["kernport", "eager"], ["liger"])
    assert row.floor.both_us == pytest.approx(1e6 * 5 * 4 * 64 * 2 / bench.copy_bytes_per_second)


def test_bench_times_each_call_once_and_keeps_the_forward_of_a_peer_whose_backward_fails(monkeypatch):
    def without_backward(x, dim):
        y = x.softmax(dim)
        y.register_hook(lambda _: 1 / 0)
        return y

    class Counting(kernport.Runtime):
        def device_time(self, call, repeats):
            return next(microseconds) * 1e-6

    microseconds = itertools.count(1)
    monkeypatch.setattr(measurement, "_COPY_BYTES", 2**20)
    monkeypatch.setitem(peers.IMPLEMENTATIONS, "liger", lambda op, args: nullcontext(without_backward))
    bench = measurement.Bench(torch.device("cpu"), Counting(chip(device_type="cpu")), ["eager", "liger"])
    with kernport.simulate("h100"):
        row = bench.device_row(kernport.get_op("softmax").spec, kernport.Benchmark(shape=(4, 64)))
    times = [time for timing in row.timings.values() for time in (timing.forward_us, timing.both_us)]
    assert times == pytest.approx([2, 3, 4, 5, 6, None])
    assert (list(row.failures), row.floor_share("liger")) == (["liger"], None)
    assert (row.forward_speedup, row.speedup) == pytest.approx((4 / 2, 5 / 3))


def test_eager_peer_of_jsd_computes_the_op():
    args = kernport.get_op("jsd").spec.example(torch.randn(2, 3, 50), -1)
    with peers.IMPLEMENTATIONS["eager"]("jsd", args) as function:
        torch.testing.assert_close(function(*args), kernport.ops.jsd(*args))


def test_report_compares_with_each_rows_fastest_peer(capsys, tmp_path):
    def row(**times):
        timings = {name: Timing(forward_us=1, both_us=time) for name, time in times.items()}
        floor = Timing(forward_us=1, both_us=90)
        return Row(op="softmax", shape=(2, 3), dtype="float16", dim=-1, timings=timings, floor=floor)

    rows = [row(kernport=100, eager=900, compile=400), row(kernport=100, eager=100)]
    report = Report(device="A GPU", versions={}, copy_bytes_per_second=1e12, rows=rows, host=[])
    print_report(report)
    out = capsys.readouterr().out
    assert all(text in out for text in ("90%", "4.00x", "geometric mean: 2.00x"))
    save_plot(report, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_bench_times_a_kernel_on_the_gpu(run, tmp_path):
    code, out, _ = run(
        f"bench --op softmax --shape 4096,4096 --peer eager --json --plot {tmp_path}/chart.svg"
    )
    report = json.loads(out)
    (row,) = report["rows"]
    assert (code, row["timings"]["kernport"]["peak_bytes"]) == (0, 2 * 4096 * 4096 * 2)
    assert list(report["host"][0]["timings"]) == ["kernport", "eager"]
    assert (tmp_path / "chart.svg").exists()


def test_shape_for_all_ops_goes_to_those_that_can_take_it():
    def ops_for(shape, dim):
        return {spec.name for spec, _ in choose_work(None, [shape], None, dim)}

    assert ops_for("8,64", -1) == set(kernport.ops.__all__) - {
        "bmm",
        "conv2d",
        "instance_norm",
        "moe_sum",
        "rms_norm_rope",
        "rope",
        "rotary_embedding",
    }
    with_dim = {op.name for op in kernport.list_ops() if re.search(r"\bdim\b", op.signature)}
    assert ops_for("8,64", 0) == with_dim >= {"softmax", "log_softmax", "sum", "gather"}


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        ("rope --shape 2,128,32,128", 0, "kernel rope_backward_blocks"),
        ("rope --shape 128,128", 2, "[batch, tokens, heads, head size]"),
        ("layer_norm --shape 8,8 --dim 0", 2, "layer_norm has no dim to choose"),
    ],
)
def test_explain_builds_a_training_ops_other_arguments(run, call, code, text):
    exit_code, out, err = run(f"explain {call} --simulate h100")
    assert (exit_code, text in out + err) == (code, True)


@pytest.mark.parametrize("op", kernport.ops.__all__)
def test_explain_answers_for_an_empty_shape_in_one_line(run, op):
    for shape in "0,0", "2,0,4,4":
        code, out, err = run(f"explain {op} --shape {shape} --simulate h100")
        assert (code, len(err.splitlines())) == (2, 1) or (code, "forward: " in out) == (0, True)


def test_each_of_several_ops_is_checked_and_timed(run):
    code, out, _ = run("check --op swiglu --op moe_sum --simulate a100 --dtype float16 --jobs 1 --json")
    assert (code, json.loads(out)["targets"][0]["ops"]) == (0, ["moe_sum", "swiglu"])
    assert [spec.name for spec, _ in choose_work(["sum", "triu"], ["8,8"], None, -1)] == ["sum", "triu"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check --dtype float16 --dtype=float32", "--dtype takes one value, and is given 2 times"),
        ("explain sum --shape 2,2 --shape 3,3", "--shape takes one value, and is given 2 times"),
        ("check --backend reference", "the reference is plain PyTorch, so it has no kernel to check"),
    ],
)
def test_what_a_command_cannot_do_is_refused_in_one_line(run, command, message):
    assert run(command) == (2, "", f"kernport: {message}\n")
