"""A slice of `make soak`, and proof that it notices what it is meant to."""

import ctypes
import dataclasses

import pytest

import dnnkit as dk
from dnnkit.backends.cpu import memory, targets
from dnnkit.core.spec import CPU
from dnnkit.dispatch.algorithm import Kernel
from dnnkit.dispatch.primitive import PRIMITIVES, Primitive
from tests.effort import THOROUGH
from tests.guarded import guard_workspaces
from tests.soak.__main__ import main
from tests.soak.calls import Call, dense
from tests.soak.draw import FAMILY, Draw
from tests.soak.problems import DRAWERS
from tests.soak.seeds import run_drawn
from tests.soak.trial import Trial

ISAS = [target.name for target in targets.available()]


def test_every_primitive_is_drawn():
    assert {function for function in PRIMITIVES if function.__module__.startswith("dnnkit.")} == set(DRAWERS)


@pytest.mark.parametrize("function", DRAWERS, ids=lambda function: function.__name__)
def test_random_problems(function, monkeypatch):
    guard_workspaces(monkeypatch)
    first = list(DRAWERS).index(function) * 10 * FAMILY
    for seed in range(first, first + (10 * FAMILY if THOROUGH else 4)):
        assert run_drawn(Draw(seed, CPU), [function], ISAS).fault is None, f"--only {function.__name__} --first {seed}"


def test_variants_can_be_singled_out():
    drawn = (run_drawn(Draw(seed * FAMILY, CPU), [dk.conv], ISAS, variants=["unpacked"]) for seed in range(2))
    assert {(outcome.kernel[-1], outcome.fault) for outcome in drawn} == {("unpacked", None)}
    assert run_drawn(Draw(0, CPU), [dk.activate], ISAS, variants=["unpacked"]) == (0, (), None)


def test_a_long_row_whose_total_cancels_is_no_fault():
    row = dense((18211,), "float32")
    call = Call(dk.softmax_backward, row, row, 0, out=row)
    assert Trial(call, 927380).fault_of(call.offers()[0].candidate) is None


def one_wrong_value(x, out):
    out[1, 2, 3] += 1


def a_missed_store(x, out):
    out[-1, -1, -1] = float("nan")


def a_store_in_a_gap(x, out):
    ctypes.memset(out.ctypes.data + out.itemsize, 0, 1)


def a_changed_input(x, out):
    x[0, 0, 0] += 1


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (one_wrong_value, "one value is off"),
        (a_missed_store, "holds NaN"),
        (a_store_in_a_gap, "between the elements of out"),
        (a_changed_input, "input x was changed"),
    ],
)
def test_a_mistake_is_found(mistake, fault):
    x = dense((8, 64, 100), "bfloat16")
    call = Call(dk.activate, x, "relu", out=dataclasses.replace(x, strides=tuple(2 * each for each in x.strides)))
    candidate = call.offers()[0].candidate

    def run(arrays, addresses):
        candidate.build().run(arrays, addresses)
        mistake(*arrays)

    assert fault in Trial(call, 0).fault_of(dataclasses.replace(candidate, build=lambda: Kernel(run, 0)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_names_its_seed_and_the_rest_still_run(monkeypatch, capfd):
    build, calls = Primitive.build, []

    def overrun_on_the_second_call(*arguments):
        calls.append(block := memory.borrow(64))
        ctypes.memset(block.address, 0, 64 + (len(calls) == 2))
        return build(*arguments)

    monkeypatch.setattr(Primitive, "build", overrun_on_the_second_call)
    assert main(["--count", "3", "--first", "7", "--processes", "1", "--only", "activate"]) == 1
    printed = capfd.readouterr().out
    assert "seed 8: the process ended with SIG" in printed
    assert "--count 1 --processes 1 --verbose --only activate --first 8" in printed
    assert printed.splitlines()[-1].startswith("3 problems") and printed.endswith(" 1 faults\n")
