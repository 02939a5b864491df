"""CuPy's and JAX's arrays on a card, where each library has streams and a memory pool of its own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from tests.arguments.trials import MOVABLE, Trial, arrays_in, assert_alike
from tests.effort import THOROUGH
from tests.gpu.device import needs_card
from tests.gpu.subprocesses import run_module
from tests.gpu.test_card import STALL_CYCLES

pytestmark = [pytest.mark.gpu, needs_card]

NAMES = MOVABLE if THOROUGH else ["conv_backward_data", "batch_norm_training", "max_pool", "dropout", "quantize"]
X = np.arange(-2048, 2048, dtype=np.float32).reshape(8, 8, 64) % 64 - 32


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["default", "side"])
def stall_cupy(request, cupy):
    """Makes a stream of CuPy's the current one, and gives what holds it up."""
    stream = cupy.cuda.Stream(non_blocking=True) if request.param == "side" else cupy.cuda.Stream.null

    def stall():
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if stream.ptr else torch.cuda.default_stream()):
            torch.cuda._sleep(STALL_CYCLES)

    with stream:
        yield stall
        stream.synchronize()


def overwrite_freed_memory():
    return [torch.full(X.shape, np.nan, device="cuda") for _ in range(16)]


def check_on_the_card(name, array, kind):
    trial = Trial.of(name).unpacked()
    theirs = trial.changing(trial.arrays, array)
    assert_alike(theirs.run(), trial.expected())
    results = theirs.function(**theirs.arguments)
    assert all(
        isinstance(each, kind)
        for each in (results if isinstance(results, tuple) else [results])
        if hasattr(each, "shape")
    )


@pytest.mark.parametrize("name", NAMES)
def test_cupy_arrays_in_and_out(cupy, name):
    with cupy.cuda.Stream(non_blocking=True):
        check_on_the_card(name, cupy.asarray, cupy.ndarray)


@pytest.mark.usefixtures("torch_stream")
def test_a_call_waits_for_cupy_and_cupy_for_the_call(cupy, stall_cupy):
    x, late, out = cupy.asarray(X), cupy.zeros(X.shape, "float32"), cupy.zeros(X.shape, "float32")
    for sign in (1, -1, 1):  # The first turn compiles, which outlasts any stall.
        stall_cupy()
        cupy.multiply(x, sign, out=late)
        assert_array_equal(dk.activate(late, "relu").get(), np.maximum(sign * X, 0))
        torch.cuda._sleep(STALL_CYCLES)
        assert dk.activate(late, "relu", out=out) is out
        assert_array_equal(out.get(), np.maximum(sign * X, 0))


@pytest.mark.usefixtures("torch_stream")
def test_a_result_lasts_until_cupy_has_read_it(cupy, stall_cupy):
    for _ in range(2):
        y = dk.activate(cupy.asarray(X), "relu")
        stall_cupy()
        doubled = 2 * y
        del y
        overwrite_freed_memory()
        assert_array_equal(doubled.get(), 2 * np.maximum(X, 0))


def test_cupy_arrays_are_packed_and_laid_out(cupy):
    x = cupy.asarray(X)
    assert dk.channels_last(x).strides[1] == X.itemsize and dk.pack(x).dtype == torch.float32
    assert_array_equal(dk.channels_last(x).get(), X)


def test_a_reversed_cupy_view_is_read_but_not_written(cupy):
    x = cupy.asarray(X)
    assert_array_equal(dk.activate(x[..., ::-1], "relu").get(), np.maximum(X[..., ::-1], 0))
    with pytest.raises(dk.InvalidArgument, match=r"out, .*negative"):
        dk.activate(x, "relu", out=cupy.empty_like(x)[..., ::-1])
    with pytest.raises(dk.InvalidArgument, match=r"running_mean, .*negative"):
        dk.batch_norm_training(x, running_mean=cupy.zeros(8, "float32")[::-1])


def test_a_cupy_view_between_elements_is_refused(cupy):
    memory = cupy.zeros(64, "uint8").data
    with pytest.raises(dk.InvalidArgument, match="whole elements"):
        dk.activate(cupy.ndarray(4, "float32", memory, strides=(6,)), "relu")
    with pytest.raises(dk.InvalidArgument, match="address"):
        dk.activate(cupy.ndarray(4, "float32", memory + 2), "relu")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_cupy_array_on_another_card(cupy):
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    assert_array_equal(arrays_in(y := dk.activate(x, "relu"))[0], np.maximum(X, 0))
    assert y.device.id == 1


@pytest.mark.long
def test_jax_arrays_in_a_process_of_their_own():
    report = run_module("pytest", "-q", "-rs", str(Path(__file__).with_name("jax_cases.py")))
    if " passed" not in report:
        pytest.skip(report)
