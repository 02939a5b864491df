import csv
import io
from dataclasses import replace

import pytest

from dnnkit.profiler.reports.records import CsvReport
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.rows import PeerRow, Row
from dnnkit.profiler.suites import SUITES
from dnnkit.profiler.summary import Summary, summarise
from tests.profiler.common import SMALL, right, slightly_off
from tests.profiler.made_up import timed

LAYERS = SUITES["resnext101"].layers()
PEERS = [
    PeerRow(peer=peer, variant="unpinned", status="passed", seconds=seconds)
    for peer, seconds in (("torch", 9e-3), ("torch", 8e-3), ("onnxruntime", 7e-3), ("openvino", 6e-3))
]
WIDE_ROW = Row(
    primitive="conv",
    problem="",
    name="",
    repeats=22,
    algorithm="implicit_gemm",
    variant="128x128 in 5 stages",
    status="passed",
    best=True,
    auto=True,
    error=1e-6,
    seconds=3e-3,
    spread=0.12,
    launch_seconds=12e-6,
    compute_dtype="float16",
    gflops=654_321,
    gbytes_per_second=2_345,
    roofline=0.86,
    peer="openvino",
    peer_seconds=6e-3,
    ratio=2,
    peers=PEERS,
)


def print_tables(rows_of):
    report = TableReport(["heading"])
    for layer in LAYERS:
        report.add(rows_of(replace(WIDE_ROW, name=layer.name, shape=layer.workload.sketch)))
    report.finish()


@pytest.mark.parametrize("width", [80, 100, 120])
def test_tables_fit_without_cutting_a_figure(capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))

    print_tables(lambda row: [row, replace(row, algorithm="direct", best=False, auto=False)])

    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= width
    ours, race = (line.split() for line in lines if line.startswith("res4b.grouped.3x3s1"))
    assert {"implicit_gemm*^", "3,000.0", "12%", "12.0", "654,321", "2,345", "86%"} <= set(ours)
    assert {"3,000.0", "8,000.0", "7,000.0", "6,000.0", "2.00x"} <= set(race)


def test_a_name_is_never_markup_or_an_escape_sequence(capsys):
    print_tables(lambda row: [replace(row, name="[/red]:smile:\x1b[2J\n")])

    out = capsys.readouterr().out
    assert "[/red]:smile:\\x1b[2J\\n" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("name", "cell"), [("=1+1", "'=1+1"), ("@SUM(A1)", "'@SUM(A1)"), ("-2", "'-2"), ('a,"b"\nc', 'a,"b"\nc')]
)
def test_a_name_is_never_a_formula(capsys, name, cell):
    CsvReport().add([replace(WIDE_ROW, name=name)])

    (record,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (record["name"], record["torch_seconds"]) == (cell, "0.008")


def test_a_name_neither_ends_a_csv_record_nor_drives_the_terminal(capsys):
    CsvReport().add([replace(WIDE_ROW, name="a\r=1+1\x1b[2J\udcff")])

    (record,) = csv.DictReader(io.StringIO(capsys.readouterr().out, newline=""))
    assert record["name"] == r"a\r=1+1\x1b[2J\udcff"


def test_csv_columns_keep_their_places(capsys):
    CsvReport()

    assert capsys.readouterr().out.startswith(
        "primitive,problem,name,algorithm,status,variant,reason,error,seconds,spread,launch_seconds,repeats,auto,best,"
        "workspace_bytes,threads,max_isa,cold,m,n,k,gflops,gbytes_per_second,roofline,peak_gflops,"
        "peak_gbytes_per_second,peer,peer_seconds,ratio,fbgemm_ratio,torch_seconds,inductor_seconds,fbgemm_seconds,"
        "onednn_seconds,onnxruntime_seconds,numpy_seconds,openvino_seconds,im2col_seconds,packing_seconds,"
        "kernel_seconds,postprocessing_seconds,shape,compute_dtype,operations,bytes_moved,source,original,format,"
        "date,machine,versions"
    )


def test_csv_and_json_agree(dnnkit, algorithms):
    algorithms(direct=right)

    (record,) = csv.DictReader(io.StringIO(dnnkit(f"{SMALL} --no-time --csv").out))
    (row,) = dnnkit(f"{SMALL} --no-time --json").rows

    for field in ("primitive", "problem", "algorithm", "status", "reason", "error", "seconds"):
        assert record[field] == ("" if row[field] is None else str(row[field]))


def test_the_table_says_what_failed_and_why(dnnkit, algorithms):
    algorithms(direct=right, winograd=slightly_off)

    run = dnnkit(f"{SMALL} --algorithm all")

    assert run.status == 1
    assert "winograd failed: the error of 1.0e-04 is over the limit of 2.0e-05" in run.out


def test_the_total_is_weighted_by_repeats_and_the_mean_is_not():
    rows = [
        replace(WIDE_ROW, name="often", repeats=3, seconds=1.0, ratio=8.0),
        replace(WIDE_ROW, name="often", repeats=3, seconds=80.0, ratio=0.1, best=False),
        replace(WIDE_ROW, name="once", repeats=1, seconds=2.0, ratio=0.5),
        replace(WIDE_ROW, name="unraced", ratio=None),
    ]

    assert summarise(rows, "ratio") == Summary(2, 5.0, (3 * 8 + 1) / 5, pytest.approx(2), 0.5, "once")


def test_each_row_of_a_mixed_table_has_its_own_unit_and_peak(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    row = replace(WIDE_ROW, name="same", ratio=None, peak_gbytes_per_second=50)
    refusal = {"status": "unsupported", "reason": "fp8 is not a type", "source": "log:7"}
    report = TableReport(["heading"])

    report.add([Row(primitive="conv", problem="convfp8 -n 1", name="same", repeats=1, algorithm="auto", **refusal)])
    report.add([replace(row, compute_dtype=None, gflops=None)])
    report.add([replace(row, compute_dtype="float32", gflops=111, peak_gflops=200)])
    report.add([replace(row, compute_dtype="int8", gflops=777, peak_gflops=800)])
    report.finish()

    out = capsys.readouterr().out
    ends = {word: line.index(word) + len(word) for line in out.splitlines() for word in line.split()}
    assert (ends["111"], ends["777"]) == (ends["GFLOP/s"], ends["GOP/s"])
    assert "measured ceilings: float32 200 GFLOP/s, int8 800 GOP/s, copy 50 GB/s\n" in out
    assert "3 of 4 layers, weighted by n: 198.000 ms\n" in out
    assert "log:7: same: auto unsupported: fp8 is not a type" in out
    assert "varied" not in out


@pytest.mark.parametrize(("threads", "warns"), [(1, True), (2, False)])
def test_a_peak_that_follows_the_threads_is_no_sign_of_other_work(capsys, threads, warns):
    report = TableReport(["heading"])

    for row in (timed(threads=1, peak_gflops=100), timed(threads=threads, peak_gflops=200)):
        report.add([row])
    report.finish()

    assert ("varied" in capsys.readouterr().out) == warns
