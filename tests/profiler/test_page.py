"""What the page says, and when it is written. test_page_in_browser.py has how it looks and behaves."""

import re
from dataclasses import replace
from html import unescape

import pytest

from dnnkit.profiler.reports import RunReports, spelling
from dnnkit.profiler.reports.page import PageReport
from dnnkit.profiler.reports.page.document import document
from dnnkit.profiler.reports.page.scale import LogScale, tick_label
from tests.profiler.common import SMALL, right, slightly_off
from tests.profiler.made_up import RUN, mixed, timed, untimed


def words(page, section=None):
    markup = re.search(f'<section id="{section}">.*?</section>' if section else "<body>.*", page, re.DOTALL)[0]
    return " ".join(unescape(re.sub("<[^>]*>", " ", markup)).split())


@pytest.mark.parametrize(
    ("rows", "sections"),
    [
        ([], ""),
        ([untimed(status="listed")], "results method"),
        ([untimed(), untimed("other", "failed", "wrong")], "failed results method"),
        ([timed(dtype=None)], "roofline times results method"),
        ([timed(work=(0, 0))], "times results method"),
        (mixed(50), "failed unsupported roofline times ratios results method"),
    ],
    ids=["nothing", "listed", "only_verified", "bound_by_memory", "empty_arrays", "mixed"],
)
def test_a_page_has_the_sections_that_its_rows_can_fill(rows, sections):
    assert re.findall(r'<section id="(\w+)"', document(rows)) == sections.split()


def test_time_counts_each_layers_fastest_algorithm_as_often_as_it_repeats():
    slower = timed("often", 9e-3, repeats=6, algorithm="gemm")
    page = document([timed("once", 2e-3), slower, timed("often", 1e-3, repeats=6, best=False)])

    assert words(page, "times").endswith("often 64>64 @56x56 6.00 ms 75% once 64>64 @56x56 2.00 ms 25%")
    assert "Time 8.00 ms 7 calls of 2 layers" in words(page)


def test_layers_of_one_name_stay_apart_and_the_shortest_are_summed():
    page = document([timed("same", 1e-3)] * 40)

    assert words(page, "times").endswith("and 10 shorter layers: 10.0 ms, 25% of the time")


def test_ratios_are_summed_up_and_listed_worst_first():
    page = document([timed("won", ratio=8, repeats=3), timed("lost", 2e-3, ratio=0.5), timed("unraced")])

    assert words(page, "ratios").endswith("torch 2 5.00x 2.00x 0.50x lost 64>64 @56x56 0.50x won 64>64 @56x56 8.00x")


def test_each_type_and_machine_has_its_own_roof():
    elsewhere = replace(RUN, machine="Some GPU")
    page = document([timed(), timed(dtype="int8"), timed(dtype=None), timed(run=elsewhere, peak_gflops=5e4)])

    assert [words(f"<body>{caption}") for caption in re.findall("<figcaption>.*?</figcaption>", page)] == [
        f"float32 {RUN.machine}: peak 200 GFLOP/s, copy 50.0 GB/s",
        f"int8 {RUN.machine}: peak 800 GOP/s, copy 50.0 GB/s",
        f"Bound by memory {RUN.machine}: copy 50.0 GB/s",
        "float32 Some GPU: peak 50,000 GFLOP/s, copy 50.0 GB/s",
    ]
    assert "setup 2 Machine Some GPU System Linux x86_64 Date 2026-03-04 05:06:07 UTC" in words(page, "method")


@pytest.mark.parametrize(
    ("values", "labels"),
    [([100], "50 100 200"), ([0.2, 90], "0.3 1 3 10 30 100"), ([1e3, 1e12], "1k 100k 10M 1G 100G")],
)
def test_an_axis_has_a_few_round_ticks(values, labels):
    assert " ".join(map(tick_label, LogScale(values).ticks())) == labels


@pytest.mark.parametrize(
    ("seconds", "text"), [(2.5e-7, "0.250 µs"), (9.9996e-4, "1.00 ms"), (0.09996, "100 ms"), (1234.5, "1,234 s")]
)
def test_a_time_has_three_digits(seconds, text):
    assert spelling.duration(seconds) == text


@pytest.mark.parametrize(("option", "start"), [("", "conv"), ("--json", "{"), ("--csv", "primitive,")])
def test_html_goes_with_any_other_output(dnnkit, algorithms, tmp_path, option, start):
    algorithms(direct=right, winograd=slightly_off)

    run = dnnkit(f"{SMALL} --algorithm all --no-time {option} --html {tmp_path / 'page.html'}")

    assert (run.status, run.out[: len(start)]) == (1, start)
    assert "conv, winograd : the error of 1.0e-04 is over" in words((tmp_path / "page.html").read_text("utf-8"))


def test_the_page_of_a_run_is_that_of_its_saved_rows(dnnkit, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(dnnkit(f"profile resnet50 --list --json --html {tmp_path / 'direct.html'}").out)

    dnnkit(f"report {rows}")

    assert (tmp_path / "rows.html").read_bytes() == (tmp_path / "direct.html").read_bytes()
    assert "23 listed" in words((tmp_path / "rows.html").read_text("utf-8"))


@pytest.mark.parametrize(
    ("primitive", "problem", "is_ours"),
    [
        ("conv", "conv --input 1,4,8", True),
        ("conv_backward_data", "conv --direction data --input 1,4,8", True),
        ("conv_transpose_backward_weights", "conv_transpose --direction weights --input 1,4,8", True),
        ("model", "net.onnx --shape=x=1,3", True),
        ("conv", "MIOpenDriver convfp8 --batchsize 1", False),
        ("conv", "--conv --dt=f8_e5m2 ic4oc4iw5kw3", False),
    ],
)
def test_a_row_opens_its_command_if_it_has_one(primitive, problem, is_ours):
    page = document([untimed(primitive=primitive, problem=problem)])

    assert (f"command dnnkit profile {problem}" if is_ours else f"problem {problem}") in words(page, "results")


@pytest.mark.parametrize(("path", "cause"), [("absent/page.html", "there is no folder"), (".", "it is a folder")])
def test_an_unwritable_page_is_refused_before_anything_runs(dnnkit, algorithms, tmp_path, path, cause):
    algorithms(direct=lambda out, y: pytest.fail("it ran"))

    run = dnnkit(f"{SMALL} --csv --html {tmp_path / path}")

    assert (run.status, run.out, cause in run.err) == (2, "", True)


def test_bad_input_leaves_an_old_page_and_makes_no_new_one(dnnkit, tmp_path):
    (tmp_path / "old.html").write_text("kept")

    statuses = [dnnkit(f"{SMALL} --groups 3 --html {tmp_path / name}").status for name in ("old.html", "new.html")]

    assert statuses == [2, 2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_an_interrupted_run_keeps_its_finished_layers(dnnkit, algorithms, tmp_path):
    def only_the_first_layer(out, y):
        if y.shape[1] != 64:
            raise KeyboardInterrupt
        right(out, y)

    algorithms(direct=only_the_first_layer)

    run = dnnkit(f"profile resnet50 --match res2a.(reduce|expand) --no-time --html {tmp_path / 'page.html'}")

    page = words((tmp_path / "page.html").read_text("utf-8"))
    assert (run.status, "res2a.reduce" in page, "res2a.expand" in page) == (130, True, False)


def test_a_closed_pipe_does_not_lose_the_page(tmp_path):
    class Piped(PageReport):
        def finish(self):
            raise BrokenPipeError

    reports = RunReports(RUN, PageReport(tmp_path / "page.html"), Piped(tmp_path))
    reports.add([timed()])
    with pytest.raises(BrokenPipeError):
        reports.finish()

    assert "1 passed" in words((tmp_path / "page.html").read_text("utf-8"))
