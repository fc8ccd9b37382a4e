"""The script that rewrites the tables of docs/benchmarks.md."""

import re

import pytest

import aten_calls
from kernport.bench.results import Row, Timing
from op_tables import PAGE, rewritten
from shapes import TABLES

MIB = 2**20


def row(op, floor=None, **timings):
    return Row(op=op, shape=(8, 64), dtype="bfloat16", dim=-1, timings=timings, floor=floor)


def timing(forward, both, peak=None):
    return Timing(forward_us=forward, both_us=both, peak_bytes=peak)


def test_page_has_a_place_for_each_table_and_no_other():
    assert set(re.findall(r"<!-- \w+: (\S+) -->", PAGE.read_text("utf-8"))) == set(TABLES)


def test_times_are_held_against_each_rows_fastest_peer_and_the_floor():
    floor = timing(5, 30)
    rows = [
        row("softmax", floor, kernport=timing(10, 40), eager=timing(40, 80), liger=timing(20, 160)),
        row("rms_norm", floor, kernport=timing(20, 60), eager=timing(10, 480)),
    ]
    assert rewritten("<!-- times: a -->\n| old |\n", {"a": rows}).splitlines()[1:] == [
        "| call | Kernport | eager | Liger | share of floor | speed-up |",
        "| --- | --- | --- | --- | --- | --- |",
        "| softmax 8x64 | 10.0 / 40.0 | 40.0 / 80.0 | 20.0 / 160 | 50% / 75% | 2.00x / 2.00x |",
        "| rms_norm 8x64 | 20.0 / 60.0 | 10.0 / 480 |  | 25% / 50% | 0.50x / 8.00x |",
        "| geometric mean |  |  |  |  | **1.00x** / **4.00x** |",
    ]


def test_only_the_measured_tables_change():
    rows = [row("jsd", kernport=timing(1, 2000, 3 * MIB), eager=timing(1, 5000, 7 * MIB))]
    kept = "\nProse.\n\n<!-- times: b -->\n| kept |\n\n| also kept |\n"
    page = f"<!-- memory: a -->\n| old |\n| older |\n\n<!-- both: a -->\n{kept}"
    assert rewritten(page, {"a": rows}) == (
        "<!-- memory: a -->\n| call | Kernport | eager |\n| --- | --- | --- |\n| jsd 8x64 | 3 | 7 |\n\n"
        "<!-- both: a -->\n| call | Kernport | eager | speed-up |\n| --- | --- | --- | --- |\n"
        f"| jsd 8x64 | 2.0 ms, 3 MiB | 5.0 ms, 7 MiB | 2.50x |\n{kept}"
    )


@pytest.mark.parametrize("name", aten_calls.TABLES)
def test_page_has_a_row_for_each_call_that_is_timed_with_no_library(name):
    (table,) = re.findall(rf"<!-- no library: {name} -->\n((?:\|.*\n)*)", PAGE.read_text("utf-8"))
    assert re.findall(r"^\| (.*?) \|", table, re.MULTILINE)[2:] == [
        case.label for case in aten_calls.TABLES[name]
    ]
