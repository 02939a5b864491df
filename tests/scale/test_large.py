"""Every primitive on arrays of more than 2^31 elements. Each test takes seconds, and on the host up to 10 GB."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.arrays import to_numpy
from dnnkit.dispatch.composite import Outcome
from dnnkit.dispatch.verify import Expectation, tolerance_of
from tests.effort import THOROUGH
from tests.scale import large
from tests.soak.calls import dense
from tests.soak.trial import fault_in
from tests.soak.usual import CHANNELS, usual_calls

pytestmark = pytest.mark.skipif(not THOROUGH, reason="takes minutes and gigabytes")

SIDE, PERIOD = 16, 13  # images
BATCH = PERIOD * math.ceil(large.ELEMENTS / (CHANNELS * SIDE * SIDE) / PERIOD)
NAMES = [name for name in usual_calls(1, SIDE) if name != "rnn_backward"]
TRANSFORMS = [
    (f"{function}-dense", algorithm)
    for function in ("conv", "conv_backward_data", "conv_backward_weights")
    for algorithm in ("gemm", "winograd", "fft")
]


def needs_memory(device, nbytes):
    if device.kind == "cpu" and nbytes > 0.45 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
        pytest.skip(f"needs {nbytes / 1e9:.0f} GB to spare")


def calls_of(name, device):
    """On one period of the batch, and on all of it. A CPU would take minutes over dense layers of full width."""
    outputs = CHANNELS if device.kind == "gpu" else 8
    return (usual_calls(batch, SIDE, device=device, outputs=outputs)[name] for batch in (PERIOD, BATCH))


@pytest.mark.parametrize(("name", "algorithm"), [*((name, "auto") for name in NAMES), *TRANSFORMS])
def test_a_batch(name, algorithm, device):
    small, call = calls_of(name, device)
    (inputs, results), periods = call.operands, large.periods(small)
    assert max(spec.size for _, spec in (*inputs, *results) if spec) > 2**31
    needs_memory(device, sum(spec.nbytes for _, spec in results))
    arrays = on_host = [spec and large.repeating(period, spec) for period, (_, spec) in zip(periods, inputs)]
    if device.kind == "gpu":
        arrays = [spec and large.tiled(period, spec) for period, (_, spec) in zip(periods, inputs)]
    out = large.empty(spec := call.problem.out)
    for chunk in large.words(out, spec):
        chunk[...] = -1

    found = call.primitive.call((*arrays, out), (*call.options[:-1], algorithm), call.values)

    assert spec.dtype.is_integer or not any((chunk == -1).any() for chunk in large.words(out, spec)), "not all written"
    found = found.results if isinstance(found, Outcome) else {"out": found}
    expectation = call.primitive.expect(call.problem, [*on_host, None], call.parameters, 1)
    for role, each in {"out": expectation, **expectation.others}.items():
        tolerance = tolerance_of(each, dict(results)[role], settings.current())
        assert fault_in(to_numpy(found[role][each.index]), replace(each, index=(...,)), tolerance) is None, role


def normal(*shape, dtype=np.float16, deviation=1.0):
    return np.random.default_rng(shape).normal(0, deviation, shape).astype(dtype)


def placed(values, device, shape=None):
    return large.placed(values, dense(shape or values.shape, values.dtype.name, device=device))


def assert_right(found, expected):
    found = to_numpy(found)
    tolerance = dense((), found.dtype.name).dtype.tolerance
    assert fault_in(found, Expectation((...,), np.broadcast_to(expected, found.shape)), tolerance) is None


def test_the_gradients_of_a_recurrent_network(device):
    """Every sequence repeats one of a few, so the weights' gradients are a multiple of theirs."""
    needs_memory(device, 12 * large.ELEMENTS)
    steps, hidden, repeats = 4, 16, math.ceil(large.ELEMENTS / (4 * PERIOD * 512))
    x, dy = normal(PERIOD, steps, 512), normal(PERIOD, steps, hidden, deviation=0.003)
    weights = normal(3 * hidden, 512, deviation=0.03), normal(3 * hidden, hidden, deviation=0.2)

    def gradients(x, dy, weights, **algorithm):
        saved = dk.rnn(x, [weights], cell="gru", batch_first=True, training=True, **algorithm).saved
        return dk.rnn_backward(dy, saved, **algorithm)

    x64, dy64, *weights64 = (each.astype(np.float64) for each in (x, dy, *weights))
    expected = gradients(x64, dy64, weights64, algorithm="reference")
    batches = (placed(each, device, (PERIOD * repeats, *each.shape[1:])) for each in (x, dy))
    found = gradients(*batches, [placed(each, device) for each in weights])
    for part in (slice(PERIOD), slice(-PERIOD, None)):
        assert_right(found.dx[part], expected.dx)
    for ours, theirs in zip(found.dweights[0], expected.dweights[0]):
        assert_right(ours, theirs * repeats)


# One row, plane or sum that is itself so long. It repeats ROW, which gives each result a closed form.

ROW = normal(3 * 4096) + np.float16(0.25)
EXACT = ROW.astype(np.float64)
REPEATS = math.ceil(large.ELEMENTS / len(ROW))


@pytest.fixture
def row(device):
    return placed(ROW, device, (1, 1, REPEATS * len(ROW)))


def assert_repeats(found, expected):
    """In the second period, and the one before the last, which no border reaches."""
    for start in (len(ROW), -2 * len(ROW)):
        assert_right(found.reshape(-1)[start : start + len(ROW)], expected)


def test_the_statistics_of_one_channel(row):
    y, saved = dk.batch_norm_training(row, activation="relu")
    assert_right(saved.mean, EXACT.mean())
    assert_right(saved.variance, EXACT.var())
    assert_repeats(y, np.maximum(EXACT - EXACT.mean(), 0) / np.sqrt(EXACT.var() + 1e-5))


def test_softmax_of_one_row(row):
    assert_repeats(dk.log_softmax(row, 2), EXACT - np.log(np.exp(EXACT).sum() * REPEATS))


def test_pooling_along_one_axis(row):
    y, indices = dk.max_pool(row, 64, return_indices=True)
    windows = EXACT.reshape(-1, 64)
    assert_right(y[0, 0, -len(windows) :], windows.max(1))
    cells = row.shape[2] - len(ROW) + 64 * np.arange(len(windows)) + windows.argmax(1)
    np.testing.assert_array_equal(to_numpy(indices[0, 0, -len(windows) :]), cells)
    dx = dk.max_pool_backward(y, indices, row.shape, 64)
    assert_repeats(dx, (windows * (np.arange(64) == windows.argmax(1, keepdims=True))).reshape(-1))


def test_a_convolution_along_one_axis(row, device):
    y = dk.conv(row, placed(np.float16([[[1, 2, -1]]]), device), padding=1)
    assert_repeats(y, np.roll(EXACT, 1) + 2 * EXACT - np.roll(EXACT, -1))


def test_a_window_along_one_axis(row):
    squares = sum(np.roll(EXACT, shift) ** 2 for shift in (-1, 0, 1))
    assert_repeats(dk.lrn(row, 3, alpha=3, beta=1, region="within"), EXACT / (1 + squares))


def test_patches_along_one_axis(row, device):
    needs_memory(device, 4 * large.ELEMENTS)
    columns = dk.im2col(row, 1, padding=1, order="unfold")
    assert_repeats(columns[0, 0, 1:-1], EXACT)
    assert_repeats(dk.col2im(columns, row.shape, 1, padding=1, order="unfold"), EXACT)


SUMS = {  # each with the dimensions of its result, and the power of the row that it adds up
    "bias gradient": (lambda row, **into: dk.conv_backward_bias(row, **into), 1, 1),
    "weight gradient": (lambda row, **into: dk.conv_backward_weights(row, row, (1, 1, 1), **into), 3, 2),
    "dot product": (lambda row, **into: dk.matmul(row[0], row[0, 0], **into), 1, 2),
    "global average": (lambda row, out, blend: dk.adaptive_avg_pool(row, out=out), 3, 1),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", SUMS)
def test_one_sum(name, dtype, device):
    """As a mean, which float16 can hold. Its parts are all alike, so their roundings add up."""
    (function, rank, power), terms = SUMS[name], REPEATS * len(ROW)
    row, out = placed(ROW.astype(dtype), device, (1, 1, terms)), large.empty(dense((1,) * rank, dtype, device=device))
    assert_right(function(row, out=out, blend=(1 / terms, 0)), np.mean(EXACT**power))
