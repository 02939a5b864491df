"""`dk.find` and the log of commands know no primitive by name, so each is tried on all of them."""

import copy

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.dispatch import primitive
from dnnkit.dispatch.algorithm import Kernel, OpenKernel
from dnnkit.dispatch.tuning import search
from tests.profiler.calls import CALLS, call, codes, real

every_call = pytest.mark.parametrize(("function", "args", "kwargs"), CALLS.values(), ids=CALLS)
pytestmark = pytest.mark.filterwarnings("error::dnnkit.TuningWarning")


@pytest.fixture(autouse=True)
def _no_time_for_variants(monkeypatch):
    monkeypatch.setitem(search.TIME_ALLOWED, "cpu", 0)


def test_no_primitive_is_left_out():
    assert {each.function for each in CALLS.values()} == set(primitive.PRIMITIVES)


@every_call
def test_find_stores_a_winner_and_leaves_the_arguments_alone(store, function, args, kwargs):
    arrays = [each for each in (*args, *kwargs.values()) if isinstance(each, np.ndarray)]
    before = copy.deepcopy(arrays)

    found = dk.find(function, *args, **kwargs)

    planned, times = dk.plan(function, *args, **kwargs), [each.seconds for each in found if each.seconds is not None]
    assert (planned.algorithm, planned.variant) == (found[0].algorithm, found[0].variant)
    assert planned.workspace_bytes == found[0].workspace_bytes
    assert [each.seconds for each in found[: len(times)]] == sorted(times)
    assert all((each.seconds is None) != (each.why_not is None) for each in found)
    assert sorted(each.algorithm for each in found) == sorted(primitive.PRIMITIVES[function].algorithm_names)
    assert store.exists()
    assert all(map(np.array_equal, arrays, before))


LARGE = real(6, 16, 96, 96)
SAMPLED = {
    "conv": call(dk.conv, LARGE, real(16, 16, 1, 1)),
    "conv_backward_bias": call(dk.conv_backward_bias, real(6, 64, 96, 96)),
    "quantized_matmul": call(
        dk.quantized_matmul, codes(2, 3000, 256), codes(256, 64), a_scale=1, a_zero_point=0, b_scale=1, y_dtype="f4"
    ),
    "quantize": call(dk.quantize, real(3, 1 << 20), real(1 << 20) / 50, 0, "int8", axis=1),
    "im2col": call(dk.im2col, LARGE, 2),
    "batch_norm_backward": call(
        dk.batch_norm_backward,
        LARGE,
        LARGE,
        None,
        dk.batch_norm_training(LARGE, activation="relu", algorithm="reference")[1],
    ),
}


@pytest.mark.parametrize(("function", "args", "kwargs"), SAMPLED.values(), ids=SAMPLED)
def test_right_kernels_pass_on_samples_of_a_large_result(store, function, args, kwargs):
    assert dk.find(function, *args, **kwargs)[0].seconds > 0


def test_a_result_that_cancels_to_nothing_is_not_taken_for_wrong(store):
    x = real(2, 3, 4, 5)

    assert dk.find(dk.batch_norm_backward, np.broadcast_to(np.float32(1), x.shape), x)[0].seconds > 0


@pytest.mark.parametrize("name", [name for name in CALLS if name != "conv_of_no_images"])
def test_a_kernel_that_does_nothing_never_wins(store, monkeypatch, name):
    function, args, kwargs = CALLS[name]
    idle = Kernel(lambda arrays, at: None, 0)
    kernel = OpenKernel(lambda values: idle.run, 0) if primitive.PRIMITIVES[function].parameters else idle
    monkeypatch.setattr(primitive.Primitive, "build", lambda *_: kernel)

    with pytest.warns(dk.TuningWarning, match="gave a wrong result"):
        found = dk.find(function, *args, **kwargs)

    assert {each.seconds for each in found} == {None}
    assert not store.exists()


@every_call
def test_a_call_is_logged_once_as_a_line_that_runs(store, dnnkit, capsys, monkeypatch, function, args, kwargs):
    monkeypatch.setattr(primitive, "_logged", set())
    for threads in (1, 1, 2):
        with dk.config(log="commands", threads=threads):
            dk.plan(function, *args, **kwargs, algorithm="reference")

    (line,) = capsys.readouterr().err.splitlines()

    run = dnnkit(f"{line.removeprefix('dnnkit ')} --no-time --json")
    assert [(row["status"], row["reason"]) for row in run.rows] == [("passed", None)], run.err
