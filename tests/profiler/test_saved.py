"""Reading saved rows. The two sample files are as releases wrote them: never regenerate them, only add more."""

import io
import json
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnkit import InvalidArgument
from dnnkit.profiler import comparison
from dnnkit.profiler.reports.cautions import cautions
from dnnkit.profiler.reports.changes import print_changes
from dnnkit.profiler.reports.page.document import document
from dnnkit.profiler.reports.records import JsonReport
from dnnkit.profiler.saved import read_rows
from tests.profiler.common import SMALL, right
from tests.profiler.made_up import HOSTILE, mixed, save, timed

UNVERSIONED, FORMAT_1 = (Path(__file__).with_name(f"rows-{name}.jsonl") for name in ("unversioned", "format-1"))
RECORD = asdict(timed(ratio=2))
LINE = json.dumps(RECORD)


def changed(**fields):
    return json.dumps(RECORD | fields)


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content):
        Path("rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows("rows.jsonl")

    monkeypatch.chdir(tmp_path)
    return read


@pytest.mark.parametrize("sample", [UNVERSIONED, FORMAT_1], ids=lambda path: path.stem)
def test_a_sample_opens_with_every_value_that_it_holds(sample):
    def holds(ours, saved):
        if isinstance(saved, dict):
            return all(holds(ours[key], value) for key, value in saved.items())
        return len(ours) == len(saved) and all(map(holds, ours, saved)) if isinstance(saved, list) else ours == saved

    rows = read_rows(str(sample))

    assert holds(list(map(asdict, rows)), list(map(json.loads, sample.read_text().splitlines())))
    assert document(rows).count("<circle") == 5


def test_unversioned_rows_get_the_work_that_format_1_states():
    old, new = (
        [(row.compute_dtype, row.operations, row.bytes_moved) for row in read_rows(str(sample)) if row.seconds]
        for sample in (UNVERSIONED, FORMAT_1)
    )

    assert old == new
    assert [dtype for dtype, *_ in old] == ["float32", "float32", "int8", "bfloat16", None]


def test_rows_come_back_as_they_were_written(read, capsys):
    rows = [*mixed(40), timed(HOSTILE + "\u2028é\udcff", original="a\nb", breakdown={"kernel": 1e-3})]
    JsonReport().add(rows)

    assert read(capsys.readouterr().out) == rows


def test_a_row_says_what_made_it(dnnkit, algorithms, read):
    algorithms(direct=right)

    (row,) = read(dnnkit(f"{SMALL} --no-time --threads 1 --json").out)

    assert (row.format, row.shape, row.unit, row.operations) == (1, "8>8 @6x6", "GFLOP/s", 2 * 36 * 8 * 8 * 9)
    assert row.run.machine.endswith(", 1 thread")
    assert {"dnnkit", "python", "numpy", "llvmlite"} <= set(row.run.versions)
    assert not row.run.timed


SAVED_BY_PEOPLE = {
    "crlf": f"{LINE}\r\n{LINE}\r\n",
    "byte_order_mark": f"\ufeff{LINE}\n{LINE}\n",
    "blank_lines": f"\n{LINE}\n \t\n\n  {LINE}  \n\n",
    "no_last_newline": f"{LINE}\n{LINE}",
    "a_later_field": f"{LINE}\n{changed(joules=3)}\n",
    "integers_with_points": f"{LINE}\n{changed(repeats=1.0, format=1.0)}\n",
}


@pytest.mark.parametrize("text", SAVED_BY_PEOPLE.values(), ids=SAVED_BY_PEOPLE)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == [timed(ratio=2)] * 2


BAD_LINES = {
    changed(format=2, seconds="new meaning"): "the row has format 2, and this dnnkit reads up to 1; upgrade it",
    changed(format="1"): 'format must be a finite number, 0 or more; got "1"',
    changed(seconds="0.1"): 'seconds must be a finite number, 0 or more; got "0.1"',
    changed(seconds=True): "seconds must be a finite number, 0 or more; got true",
    changed(seconds=-1): "seconds must be a finite number, 0 or more; got -1",
    changed(seconds=float("nan")): "seconds must be a finite number, 0 or more; got NaN",
    changed(error=float("inf")): "error must be a finite number, 0 or more; got Infinity",
    changed(seconds=1e-300): "seconds must be 0 or from 1e-50 to 1e+50, got 1e-300",
    changed(repeats=1.5): "repeats must be a whole number, got 1.5",
    changed(repeats=0): "repeats must be from 1",
    changed(name=None): "name must be text, got null",
    changed(status="ok"): 'status must be one of passed, failed, unsupported, listed; got "ok"',
    changed(peers=[{"peer": 3, "status": "passed"}]): "peers[0].peer must be text, got 3",
    changed(run={"versions": []}): "run.versions must be an object, got []",
    '{"problem": "conv"}': "the row lacks status, primitive, algorithm",
    "[1, 2]": "a row must be a JSON object, one a line; got [1, 2]",
    "primitive,problem,name": 'not a row of --json: "primitive,problem,name"',
    LINE[:30]: "not one whole JSON object",
    LINE + LINE: f"not one whole JSON object: Extra data at column {len(LINE) + 1}",
    "[" * 100_000: "",
}


@pytest.mark.parametrize(("line", "cause"), BAD_LINES.items(), ids=range(len(BAD_LINES)))
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(InvalidArgument) as refusal:
        read(f"{LINE}\n\n{line}\n{LINE}\n")

    assert str(refusal.value).startswith(f"rows.jsonl:3: {cause}")


@pytest.mark.parametrize(
    ("content", "message"), [(LINE.encode("utf-16"), "rows.jsonl:1: not UTF-8"), ("\n\n", "rows.jsonl has no rows")]
)
def test_a_file_without_readable_rows_is_refused(read, content, message):
    with pytest.raises(InvalidArgument, match=message):
        read(content)


def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(read):
    for length in range(1, len(LINE), 7):
        with pytest.warns(UserWarning, match="rows.jsonl:2: the last line is cut short"):
            assert len(read(f"{LINE}\n{LINE[:length]}")) == 1


VALUES = st.sampled_from([None, 0, 1, 1e-50, 1e50, 10**300, "", "failed", "listed", [], {}, False]) | st.floats(0, 1e9)


@given(st.lists(st.dictionaries(st.sampled_from(sorted(RECORD)), VALUES, max_size=3), min_size=1, max_size=3))
def test_any_row_that_is_read_can_be_drawn_and_compared(tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "edited.jsonl"
    path.write_text("".join(changed(**edit) + "\n" for edit in edits))
    try:
        rows = read_rows(str(path))
    except InvalidArgument as refusal:
        assert str(refusal).startswith(f"{path}:")
        return

    changes = comparison.compare(rows[:1], rows[1:], 0.1)
    print_changes(changes, 0.1, everything=True)
    assert all(caution.endswith(".") for caution in cautions(changes))
    assert document(rows).count('<tr id="row-') == len(rows)


def test_report_joins_files_and_standard_input(dnnkit, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINE.encode())))
    first = save(tmp_path / "first.jsonl", mixed(3))

    run = dnnkit(f"report {first} - {UNVERSIONED}")

    assert (run.status, run.err) == (0, f"wrote {tmp_path / 'first.html'}\n")
    assert (tmp_path / "first.html").read_text("utf-8").count('<tr id="row-') == 3 + 1 + 6


def test_report_reads_standard_input_by_default_and_says_what_was_cut(dnnkit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{LINE}\n{LINE[:99]}".encode())))

    run = dnnkit("report")

    assert run.err == "dnnkit: standard input:2: the last line is cut short, and is left out\nwrote report.html\n"
    assert (run.status, Path("report.html").exists()) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good.jsonl bad.jsonl", "bad.jsonl:1: the row lacks"),
        ("good.jsonl absent.jsonl", "cannot read absent.jsonl: No such file"),
        ("good.jsonl --html ./good.jsonl", "the page would replace the rows in good.jsonl"),
    ],
)
def test_report_writes_nothing_for_bad_input(dnnkit, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    files = {"good.jsonl": LINE, "bad.jsonl": "{}"}
    for name, text in files.items():
        Path(name).write_text(text)

    run = dnnkit(f"report {arguments}")

    assert (run.status, message in run.err) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
