import itertools
import time

import numpy as np
import pytest

from dnnkit.dispatch.verify import Expectation, sample_positions
from dnnkit.profiler import race
from dnnkit.profiler.benches import cpu
from dnnkit.profiler.primitives.conv import ConvWorkload
from tests.profiler.common import SMALL, misses_a_store, right, slightly_off


def outcomes(run):
    return [(row["algorithm"], row["status"]) for row in run.rows]


@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm all --bias --activation relu",
        "--cold --threads 2",
        "--layout contiguous --no-pack --residual --blend 2,0.5 --dtype bfloat16",
    ],
)
def test_the_generated_kernels_pass_and_are_timed(dnnkit, flags):
    run = dnnkit(f"{SMALL} {flags} --json")

    assert run.status == 0
    assert {row["status"] for row in run.rows} == {"passed"}
    assert [row["seconds"] for row in run.rows if row["best"]] == [min(row["seconds"] for row in run.rows)]
    assert sum(row["auto"] for row in run.rows) == 1


def test_rates_follow_from_the_time_and_the_ceilings(dnnkit, algorithms):
    algorithms(direct=right)
    operations, bytes_moved = 2 * 36 * 8 * 8 * 9, 4 * (2 * 8 * 36 + 8 * 8 * 9)

    (row,) = dnnkit(f"{SMALL} --json").rows

    assert row["gflops"] * 1e9 * row["seconds"] == pytest.approx(operations)
    assert row["gbytes_per_second"] * 1e9 * row["seconds"] == pytest.approx(bytes_moved)
    shares = row["gflops"] / row["peak_gflops"], row["gbytes_per_second"] / row["peak_gbytes_per_second"]
    assert row["roofline"] == pytest.approx(max(shares))


@pytest.mark.parametrize("wrong", [slightly_off, misses_a_store, lambda out, y: out.fill(np.inf), lambda out, y: None])
def test_a_wrong_result_is_not_timed_even_after_a_right_one(dnnkit, algorithms, wrong):
    algorithms(direct=right, winograd=wrong)

    run = dnnkit(f"{SMALL} --algorithm all --json")

    assert run.status == 1
    assert outcomes(run) == [("direct", "passed"), ("winograd", "failed")]
    assert (run.rows[1]["seconds"], run.rows[1]["best"]) == (None, False)
    assert run.rows[1]["reason"]


def test_a_blend_that_ignores_the_old_output_fails(dnnkit, algorithms):
    algorithms(direct=right, winograd=lambda out, y: right(out, y - out))

    assert outcomes(dnnkit(f"{SMALL} --blend 1,1 --algorithm all --json")) == [
        ("direct", "passed"),
        ("winograd", "failed"),
    ]


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("auto", [("direct", "passed")]),
        ("all", [("direct", "passed")]),
        ("auto,direct,all", [("direct", "passed")]),
        ("winograd", [("winograd", "unsupported")]),
        ("all,winograd", [("winograd", "unsupported"), ("direct", "passed")]),
        ("fft", [("fft", "unsupported")]),
    ],
)
def test_an_algorithm_that_declines_has_a_row_only_if_named(dnnkit, algorithms, requested, expected):
    algorithms(winograd="needs more", direct=right)

    run = dnnkit(f"{SMALL} --algorithm {requested} --no-time --json")

    assert (run.status, outcomes(run)) == (0, expected)
    assert all(row["seconds"] is None for row in run.rows)


@pytest.mark.parametrize("requested", ["auto", "all"])
def test_when_none_is_left_the_reason_is_given(dnnkit, algorithms, requested):
    algorithms(winograd="needs more")

    (row,) = dnnkit(f"{SMALL} --algorithm {requested} --json").rows

    assert (row["status"], row["reason"]) == ("unsupported", "winograd needs more")


def test_an_empty_batch_passes(dnnkit):
    assert dnnkit("profile conv --input 0,8,6 --weight 8,8,3").status == 0


def test_an_interruption_keeps_what_was_measured(dnnkit, algorithms):
    def interrupted_on_the_second_layer(out, y):
        if out.shape[1] == 960:
            raise KeyboardInterrupt
        right(out, y)

    algorithms(direct=interrupted_on_the_second_layer)

    run = dnnkit("profile mobilenet_v2 --match 'b1[45].depthwise' --no-time")

    assert run.status == 130
    assert "b14.depthwise" in run.out
    assert "[2/2] b15.depthwise" in run.err


def test_samples_hold_every_corner_and_edge_and_the_inside():
    extents = (50, 40, 300, 200)
    positions = sample_positions(extents, affordable=1000)
    last = np.array(extents)[:, None] - 1
    sides = {tuple(side) for side in np.where(positions == 0, 0, np.where(positions == last, 2, 1)).T}

    assert positions.shape[1] <= 1000 + 4**4
    assert ((positions >= 0) & (positions <= last)).all()
    assert {side[1:] for side in sides} == set(itertools.product(range(3), repeat=3))
    assert sides >= set(itertools.product((0, 2), repeat=4))


def test_a_float16_result_that_underflows_is_held_to_the_steps_of_its_type():
    exact = np.random.default_rng(0).uniform(0, 4e-6, 1000)
    expectation, rounded = Expectation((...,), exact), exact.astype(np.float16)

    assert expectation.judge(rounded, 2e-3).fault is None
    assert expectation.judge(rounded * np.float16(1.1), 2e-3).fault
    assert expectation.judge(rounded.astype(np.float32), 2e-3).fault


def test_a_small_result_is_checked_everywhere():
    assert {*map(tuple, sample_positions((2, 3, 4), affordable=0).T)} == set(np.ndindex(2, 3, 4))


@pytest.mark.parametrize(
    ("spoiled", "value"),
    [((-1, -1, -1, -1), 50), ((1, slice(None), 0, slice(5, -5)), 0), ((1, 0, 321, 123), np.nan)],
    ids=["corner", "edge", "missed_store_between_samples"],
)
def test_sampling_finds_faults_in_a_large_result(spoiled, value):
    workload = ConvWorkload((2, 8, 600, 600), (4, 8, 1, 1))
    values = workload.draw(np.random.default_rng(0))
    result = np.einsum("nchw,kc->nkhw", values["x"], values["w"][..., 0, 0], optimize=True)
    expectation = workload.expect(values)
    assert expectation.values.size < result.size
    assert expectation.judge(result, 2e-5).fault is None

    result[spoiled] = value

    assert expectation.judge(result, 2e-5).fault


class ScriptedBench:
    """A call returns the times of its turn."""

    def __init__(self):
        self.turns = []

    def settle(self):
        pass

    def time_turn(self, call, *, cold):
        self.turns.append(call)
        return call()

    def launch_seconds(self, call):
        return None


def test_sides_take_turns_in_a_rotating_order(monkeypatch):
    monkeypatch.setattr(race, "SECONDS_A_SIDE", -1)
    bench = ScriptedBench()
    a, b, c = calls = [lambda: [1.0, 2.0, 3.0], lambda: [4.0, 4.0, 4.0, 4.0, 100.0], lambda: [5.0]]

    timings = race.race(calls, bench, cold=False)

    assert bench.turns == [a, b, c, b, c, a, c, a, b]
    assert [(each.seconds, each.fastest, each.spread) for each in timings] == [(2, 1, 0.5), (4, 4, 0), (5, 5, 0)]


def test_settling_lasts_until_other_threads_stop_using_time(monkeypatch):
    process_times = iter([0, 1, 1, 2, 2, 2, "left over"])
    monkeypatch.setattr(cpu, "LONGEST_SETTLING", np.inf)
    monkeypatch.setattr(time, "process_time", process_times.__next__)

    cpu.CpuBench().settle()

    assert list(process_times) == ["left over"]
