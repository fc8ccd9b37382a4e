"""The autotuner, its cache and `kernport tune`, on a CPU backend with a made-up timer."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
import triton
from torch.testing import assert_close

import faulty_kernels
import kernport
import timed_chip
from fakes import PORTABLE, run_python
from kernport.backends import caches
from kernport.ops import softmax
from kernport.planning import selection
from kernport.testing import compare_with_pytorch, observe
from kernport.tuning import cache, load_table
from training_calls import TEACHER, both, example, results_and_gradients

TIMED = "from timed_chip import kernport_match_device, kernport_runtime\n"
X = torch.linspace(-3, 3, 20 * 100).view(20, 100)
ODD_TIMES = {
    **{text: text for text in ("1e400", "1e308", "Infinity", "-1e-05", "0", "true", "[1e-05]")},
    "10^400": str(10**400),
    "5000 digits": "9" * 5000,
}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(selection, "load_on_device", timed_chip.load)
    monkeypatch.setattr(timed_chip, "clock", timed_chip.Clock())
    return timed_chip.clock


@pytest.fixture
def tuning(clock, install):
    install("acme", TIMED + PORTABLE)
    with kernport.autotune(), kernport.strict():
        yield clock


def own_kernel(install, fault, configs="[]"):
    kernels = f"@hookimpl\ndef kernport_kernels(profile): return [faulty_kernel({fault!r})]"
    install(
        "acme",
        f"{TIMED}{kernels}\n@hookimpl\ndef kernport_tuning_table(profile): return {{'own': {configs}}}",
    )


def warps_of_a_fresh_call(clock, x=X):
    """With no plan in memory, as in a new process."""
    caches.clear()
    clock.timed.clear()
    assert_close(softmax(x, -1), x.softmax(-1))
    return clock.last["num_warps"]


def in_processes(count, function):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def test_nothing_is_timed_read_or_written_unless_asked(tuning, cache_folder):
    with kernport.autotune(False):
        assert (warps_of_a_fresh_call(tuning), tuning.timed, cache_folder.exists()) == (4, [], False)
    assert warps_of_a_fresh_call(tuning) == 2
    with kernport.autotune(False):
        assert warps_of_a_fresh_call(tuning) == 4


def test_forward_and_backward_are_tuned_once_and_stay_right(tuning):
    with observe() as plans:
        assert compare_with_pytorch("softmax", (X, -1)) == []
    assert [(plan.backward, plan.config.num_warps) for plan in plans] == [(False, 2), (True, 2)] * 2
    assert len(tuning.timed) == sum(len(plan.tuning.seconds) for plan in plans[:2]) > 8
    assert (warps_of_a_fresh_call(tuning), tuning.timed) == (2, [])


def test_win_within_the_noise_leaves_the_rules_config(tuning):
    tuning.advantage = 0.01
    assert warps_of_a_fresh_call(tuning) == 4


def test_lengths_from_65_to_128_share_a_few_sweeps(tuning, cache_folder):
    for rows in range(65, 129, 3):
        softmax(torch.zeros(rows, 16), -1)
    for width in range(65, 129):
        softmax(torch.zeros(2, width), -1)
    assert len(list(cache_folder.rglob("*.json"))) == 3  # the widths are aligned or not


def test_explain_recalls_a_winner_but_times_nothing(tuning):
    assert (kernport.explain("softmax", X, -1).config.num_warps, tuning.timed) == (4, [])
    softmax(X, -1)
    assert "tuned    5.0 us, best of" in str(kernport.explain("softmax", X, -1))


def test_simulation_is_never_timed(tuning, cache_folder):
    with kernport.simulate("h100"):
        softmax(X, -1)
    assert (tuning.timed, cache_folder.exists()) == ([], False)


def test_capture_gets_the_rule_or_a_stored_winner_and_tuning_waits(tuning):
    tuning.capturing = True
    assert warps_of_a_fresh_call(tuning) == 4
    tuning.capturing = False
    softmax(X, -1)
    assert tuning.last["num_warps"] == 2
    tuning.capturing = True
    assert warps_of_a_fresh_call(tuning) == 2


def test_kernel_that_writes_its_input_does_so_once_on_the_tuned_call(clock, install):
    own_kernel(install, "OverwritesInput")
    tuned, plain = X.clone(), X.clone()
    with kernport.autotune():
        first = softmax(tuned, -1)
    assert clock.timed
    assert torch.equal(first, softmax(plain, -1))
    assert torch.equal(tuned, plain)


@pytest.mark.parametrize(
    "x",
    [X.t(), X[:, 1:], X[:, ::2], X[:1].expand(20, -1), X.view(4, 5, 10, 10).permute(2, 1, 0, 3)],
    ids=range(5),
)
def test_candidates_are_timed_at_the_calls_strides_and_alignment(tuning, x):
    assert warps_of_a_fresh_call(tuning, x) == 2
    assert tuning.timed


def test_tables_config_that_does_not_fit_is_passed_over(clock, install):
    own_kernel(install, "RejectedByTheCompiler", "[Config(meta={'BYTES': n}) for n in (200, 50, 300)]")
    with kernport.autotune():
        warps_of_a_fresh_call(clock)
    assert kernport.explain("softmax", X, -1).config.meta["BYTES"] == 50


def test_neighbour_that_does_not_suit_the_call_is_never_timed(clock, install, monkeypatch):
    monkeypatch.setattr(faulty_kernels.ChecksItsTile, "tile_axes", lambda self, launch: {"BLOCK_N": 256})
    monkeypatch.setattr(timed_chip, "FASTEST", {"BLOCK_N": 64})
    own_kernel(install, "ChecksItsTile")
    with kernport.autotune():
        warps_of_a_fresh_call(clock)
    assert {timed["BLOCK_N"] for timed in clock.timed} == {128, 256}


def test_stored_winner_that_cannot_launch_for_another_call_of_its_bucket_gives_way(
    clock, install, monkeypatch
):
    def prepare(self, launch, config, bind):
        assert config.num_warps != 2 or launch.sizes["rows"] == 20
        return sound(self, launch, config, bind)

    sound = faulty_kernels.Sound.prepare
    monkeypatch.setattr(faulty_kernels.Sound, "prepare", prepare)
    own_kernel(install, "Sound")
    with kernport.autotune():
        assert (warps_of_a_fresh_call(clock), warps_of_a_fresh_call(clock, X[:19]), clock.timed) == (2, 4, [])


def test_kernel_that_fails_is_not_hidden_by_tuning(clock, install):
    own_kernel(install, "WritesTooFar")
    with (
        kernport.autotune(),
        pytest.raises(kernport.KernelError, match=r"own of backend acme.*writes outside"),
    ):
        softmax(X, -1)


def test_too_little_memory_to_tune_leaves_the_rules_config(tuning, monkeypatch, cache_folder):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timed_chip.TimedRuntime, "device_time", exhausted)
    assert (warps_of_a_fresh_call(tuning), cache_folder.exists()) == (4, False)


@pytest.mark.parametrize("change", ["triton", "source", "device", "dtype"])
def test_result_is_not_reused_after_a_change(clock, install, monkeypatch, change):
    own_kernel(install, "Sound")
    with kernport.autotune():
        warps_of_a_fresh_call(clock)
        if change == "triton":
            monkeypatch.setattr(triton, "__version__", f"{triton.__version__}+other")
        elif change == "source":
            monkeypatch.setattr(faulty_kernels._softmax, "hash", "edited")
        elif change == "device":
            chip = timed_chip.chip
            monkeypatch.setattr(timed_chip, "chip", lambda **limits: chip(name="other", **limits))
        warps_of_a_fresh_call(clock, X.half() if change == "dtype" else X)
    assert clock.timed


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\x00\udcff" * 9,
        lambda text: "[1]",
        lambda text: json.dumps(json.loads(text) | {"result": [1.0]}),
        lambda text: text.replace("1e-05", '"fast"'),
        lambda text: text.replace("1e-05", "NaN"),
        lambda text: text.replace('"BLOCK_ROWS": 16', '"BLOCK_ROWS": 3'),
        *(lambda text, odd=odd: text.replace("1e-05", odd) for odd in ODD_TIMES.values()),
        lambda text: json.dumps(json.loads(text) | {"result": {"0": 1.0}}),
        lambda text: "[" * 100_000,
    ],
    ids=[
        *["empty", "cut", "binary", "a list", "too few times", "text", "NaN", "another config"],
        *[*ODD_TIMES, "a mapping", "deep"],
    ],
)
def test_corrupt_file_is_tuned_again_and_replaced(tuning, cache_folder, damage):
    warps_of_a_fresh_call(tuning)
    (path,) = cache_folder.rglob("*.json")
    intact = path.read_text()
    path.write_text(damage(intact), errors="surrogateescape")
    assert (warps_of_a_fresh_call(tuning), bool(tuning.timed), path.read_text()) == (2, True, intact)


def test_newer_releases_file_is_left_alone(tuning, cache_folder):
    warps_of_a_fresh_call(tuning)
    (path,) = cache_folder.rglob("*.json")
    assert json.loads(path.read_text())["format"] == 1
    path.write_text('{"format": 2}')
    assert (warps_of_a_fresh_call(tuning), path.read_text()) == (2, '{"format": 2}')


@pytest.mark.filterwarnings("error")
def test_unwritable_folder_is_told_once_and_results_stay_in_memory(tuning, cache_folder, caplog):
    cache_folder.write_text("a file, which stops root too")
    assert (warps_of_a_fresh_call(tuning), warps_of_a_fresh_call(tuning), tuning.timed) == (2, 2, [])
    warps_of_a_fresh_call(tuning, X.half())
    assert [str(cache_folder) in record.getMessage() for record in caplog.records] == [True]


def test_read_only_folder_serves_what_it_has_and_fails_no_op(tuning, cache_folder):
    warps_of_a_fresh_call(tuning)
    (path,) = cache_folder.rglob("*.json")
    path.parent.chmod(0o555)

    def as_another_user():
        os.chdir(cache_folder)  # pytest's folders above it are private
        os.environ["KERNPORT_CACHE_DIR"] = "."
        if os.geteuid() == 0:
            os.seteuid(65534)
        assert (warps_of_a_fresh_call(tuning), tuning.timed) == (2, [])
        assert warps_of_a_fresh_call(tuning, X[:3]) == 2

    assert in_processes(1, as_another_user) == [0]
    assert list(path.parent.iterdir()) == [path]


def test_sixteen_processes_share_an_empty_cache(tuning, cache_folder):
    with kernport.autotune(False):
        softmax(X, -1)  # so that the children need not each import Triton
    start = multiprocessing.get_context("fork").Barrier(16)

    def first_call():
        start.wait(60)
        assert warps_of_a_fresh_call(tuning) == 2

    assert in_processes(16, first_call) == [0] * 16
    assert [path.suffix for path in cache_folder.rglob("*.*")] == [".json"]
    assert (warps_of_a_fresh_call(tuning), tuning.timed) == (2, [])


def test_kill_during_a_write_leaves_no_half_result(tuning, cache_folder):
    def die_halfway(path, text, **options):
        path.write_bytes(text[: len(text) // 2].encode())
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed_call():
        Path.write_text = die_halfway
        softmax(X, -1)

    assert in_processes(1, doomed_call) == [-signal.SIGKILL]
    assert [path.suffix for path in cache_folder.rglob("*.*")] == [".tmp"]
    assert warps_of_a_fresh_call(tuning) == 2


def test_cache_is_under_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("KERNPORT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / ".cache" / "kernport"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "kernport"


def test_variable_and_configure_set_it_for_the_process():
    source = """
        import kernport
        from kernport.backends.scope import current_scope
        print(current_scope().autotune, kernport.configure(autotune=False), current_scope().autotune)
    """
    assert run_python(source, KERNPORT_AUTOTUNE="1") == "True None False"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command would choose the GPU")
def test_tune_fills_the_cache_and_exports_a_table_that_a_plugin_can_ship(clock, install, run, tmp_path):
    install("acme", TIMED + PORTABLE)
    command, exported = "tune --op softmax --shape 20,100 --dtype float32", tmp_path / "winners.yaml"
    code, out, _ = run(f"{command} --export {exported}")
    assert (code, out.count("timed")) == (0, 2)
    clock.timed.clear()
    rows = json.loads(run(f"{command} --json")[1])["rows"]
    assert [(row["status"], round(row["rule_us"] / row["winner_us"])) for row in rows] == [("cached", 2)] * 2
    assert (clock.timed, list(load_table(exported))) == (
        [],
        ["softmax_multi_row", "softmax_backward_multi_row"],
    )

    table = (
        f"@hookimpl\ndef kernport_tuning_table(profile): return kernport.tuning.load_table({str(exported)!r})"
    )
    install("winners", table, extends="acme")
    assert (warps_of_a_fresh_call(clock, X[:17]), warps_of_a_fresh_call(clock, X[:3]), clock.timed) == (
        2,
        4,
        [],
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command would choose the GPU")
def test_tune_fails_where_it_cannot_keep_its_results(clock, install, run, cache_folder):
    install("acme", TIMED + PORTABLE)
    cache_folder.touch()
    code, _, err = run("tune --op softmax --shape 2,8")
    assert (code, "could not be kept" in err) == (2, True)


@pytest.mark.parametrize(
    ("op", "rows", "keywords"),
    [
        ("layer_norm", 6, {}),
        ("rope", 2, {}),
        ("cross_entropy", 6, {"overwrite_input": True}),
        ("linear_cross_entropy", 516, {}),
    ],
)
def test_tuned_first_call_of_a_training_op_is_right_though_it_writes_over_what_it_saved(
    tuning, op, rows, keywords
):
    ours, theirs = (
        results_and_gradients(f, example(op, "cpu", rows, frozen=TEACHER) | keywords) for f in both(op)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert len(tuning.timed) > 2
