from dataclasses import replace

import pytest

from dnnkit.profiler.comparison import compare
from dnnkit.profiler.reports.cautions import cautions
from tests.profiler.made_up import HOSTILE, RUN, save, timed, untimed

FAILED = untimed(status="failed", reason="the error is over the limit")
DECLINED = untimed(status="unsupported", reason="needs unit stride", algorithm="auto", auto=False)


def taking(milliseconds, algorithm="direct", **changes):
    return timed(seconds=milliseconds / 1e3, algorithm=algorithm, **changes)


CASES = {
    "within_the_floor": ([taking(1)], [taking(1.09)], ["unchanged"]),
    "slower": ([taking(1)], [taking(1.11)], ["slower"]),
    "faster_by_the_same_factor": ([taking(1.11)], [taking(1)], ["faster"]),
    "within_the_spreads": ([taking(1, spread=0.1)], [taking(1.29, spread=0.05)], ["unchanged"]),
    "past_the_spreads": ([taking(1, spread=0.1)], [taking(1.31, spread=0.05)], ["slower"]),
    "renamed": ([taking(1)], [replace(taking(2), name="other")], ["slower"]),
    "same_name": ([taking(1)], [taking(2, problem="conv --input 2")], ["added", "removed"]),
    "another_device": ([taking(2)], [taking(1, problem="conv --input layer --device cuda:0")], ["faster"]),
    "auto_chose_another": ([taking(1)], [taking(2, "gemm")], ["slower"]),
    "auto_chose_worse_among_the_same": (
        [taking(1), taking(2, "gemm", auto=False)],
        [taking(1, auto=False), taking(2, "gemm")],
        ["unchanged", "unchanged", "slower"],
    ),
    "auto_against_all": ([taking(2)], [taking(1, "gemm", auto=False), taking(2)], ["unchanged", "added"]),
    "one_slow_run_of_three": ([taking(1)], [taking(1), taking(3), taking(1.01)], ["unchanged"]),
    "runs_that_disagree": ([taking(1), taking(2)], [taking(2)], ["unchanged"]),
    "a_sweep_of_threads": (
        [taking(4, threads=1), taking(1, threads=4)],
        [taking(2, threads=4), taking(4, threads=1)],
        ["slower", "unchanged"],
    ),
    "broken": ([taking(1)], [FAILED], ["newly failing"]),
    "broken_in_one_run": ([taking(1)], [taking(1), FAILED], ["newly failing"]),
    "added_broken": ([], [FAILED], ["newly failing"]),
    "still_broken": ([FAILED], [FAILED], ["still failing"]),
    "mended": ([FAILED], [taking(1)], ["newly passing"]),
    "declined": ([taking(1)], [DECLINED], ["newly unsupported"]),
    "accepted": ([DECLINED], [taking(1)], ["newly passing"]),
    "only_verified": ([taking(1)], [untimed()], ["not timed"]),
}


@pytest.mark.parametrize(("old", "new", "kinds"), CASES.values(), ids=CASES)
def test_what_counts_as_a_change(old, new, kinds):
    assert [change.kind for change in compare(old, new, floor=0.1)] == kinds


CAUTIONS = {
    "The machines differ: Some CPU, then Other CPU.": {"run": replace(RUN, machine="Other CPU, avx2, 2 threads")},
    "The threads differ: 2, then 8.": {"threads": 8, "run": replace(RUN, machine="Some CPU, avx2, 8 threads")},
    "The caches differ: warm, then cold.": {"cold": True},
    "The instruction sets differ: the best, then portable.": {"max_isa": "portable"},
    "The settings differ: the defaults, then tf32=True.": {"run": replace(RUN, settings={"tf32": "True"})},
    "The algorithms asked for differ: auto, then all.": {"run": replace(RUN, algorithms="all")},
    "Some rows do not record their machine, so it may differ.": {"run": None},
    "The machine's measured peak moved by -25%, which may explain a change.": {"peak_gflops": 150},
    None: {"run": replace(RUN, date="2027-01-01", versions={"dnnkit": "0.2.0"})},
}


@pytest.mark.parametrize(("caution", "changes"), CAUTIONS.items())
def test_other_conditions_get_a_caution(caution, changes):
    assert list(cautions(compare([timed()], [timed(**changes)], floor=0.1))) == ([caution] if caution else [])


@pytest.fixture
def comparing(dnnkit, tmp_path):
    return lambda old, new, options="": dnnkit(
        f"compare {save(tmp_path / 'old', old)} {save(tmp_path / 'new', new)} {options}"
    )


@pytest.mark.parametrize(
    ("new", "options", "status"),
    [
        ([taking(2)], "", 0),
        ([taking(2)], "--fail-on-regression", 1),
        ([taking(2)], "--fail-on-regression --floor 150", 0),
        ([taking(0.5), timed("extra")], "--fail-on-regression", 0),
        ([FAILED], "--fail-on-regression --json", 1),
        ([DECLINED], "--fail-on-regression", 1),
        ([timed("unrelated")], "", 0),
        ([timed("unrelated")], "--fail-on-regression", 2),
        ([taking(1)], "--floor nan", 2),
        ([taking(1)], "--floor -1", 2),
        ([], "", 2),
    ],
)
def test_exit_status(comparing, new, options, status):
    assert comparing([taking(1)], new, options).status == status


def test_the_table_has_the_worst_first_and_leaves_out_the_unchanged(comparing):
    old = [timed(name) for name in ("same", "worse", "worst", "gone", "layer", HOSTILE)]
    new = [timed("same"), timed("worse", 1.5e-3), timed("worst", 3e-3, threads=4), FAILED, timed(HOSTILE, 5e-4)]

    out = comparing(old, new).out

    lines = [" ".join(line.split()) for line in out.splitlines()]
    table = lines[lines.index("") + 2 :]
    assert [line.split()[1] for line in table[:5]] == ["failing", "worst", "worse", "</script><img", "gone"]
    assert table[1].endswith("1.00 ms 3.00 ms +200% 10%")
    assert {"The threads differ: 2, then 4.", "layer: the error is over the limit"} <= set(lines)
    assert "1 newly failing, 2 slower, 1 faster, 1 removed, 1 unchanged" in lines
    assert "\x1b" not in out


def test_json_keeps_cautions_off_standard_output(comparing):
    run = comparing([taking(1)], [taking(2, "gemm", cold=True)], "--json")

    (record,) = run.rows
    expected = {"change": "slower", "old_algorithm": "direct", "new_algorithm": "gemm", "slowdown": 2, "noise": 0.1}
    assert record.items() >= expected.items()
    assert "The caches differ" in run.err
