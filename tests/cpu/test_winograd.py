"""Winograd's tiles for every kind of window, and how far they may err."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnkit as dk
from dnnkit.backends.cpu import code, targets
from dnnkit.backends.cpu.window import Window
from dnnkit.ops.conv.cpu.winograd_passes import _Points
from dnnkit.ops.conv.cpu.winograd_scheme import MOST_POINTS, Scheme
from tests.conv_cases import BASE, check
from tests.conv_gradient_cases import check_data, check_weights
from tests.cpu.variants import check_variants, results_of_variants
from tests.effort import THOROUGH
from tests.shuffled import shuffled_tasks
from tests.soak.calls import Call, dense
from tests.soak.trial import Trial

CASES = {
    "mixed_tiles": BASE.but(x=(1, 150, 27, 28), w=(20, 150, 3, 3), packed=True),
    "one_row_of_7": BASE.but(x=(2, 32, 5, 17), w=(40, 32, 1, 7), padding=(0, 3)),
    "one_column_of_7": BASE.but(x=(2, 32, 17, 5), w=(40, 32, 7, 1), padding=(3, 0), layout="contiguous"),
    "5x5": BASE.but(x=(1, 24, 19, 22), w=(24, 24, 5, 5), padding=2, padding_mode="reflect"),
    "stride_2_with_lone_taps": BASE.but(x=(1, 90, 23, 28), w=(16, 90, 3, 3), stride=2, packed=True),
    "strides_of_3_and_4": BASE.but(x=(1, 3, 40, 51), w=(16, 3, 5, 11), stride=(3, 4)),
    "dilated_with_a_residual": BASE.but(x=(2, 16, 19, 23), w=(16, 16, 3, 3), dilation=(3, 2), residual="out"),
    "strided_and_dilated": BASE.but(x=(1, 16, 29, 33), w=(16, 16, 3, 5), stride=2, dilation=(2, 3)),
    "too_long_to_transform_along": BASE.but(x=(1, 8, 20, 30), w=(16, 8, 5, 20), stride=(2, 1)),
}


def winograd_only(names):
    names = [name for name in names if name[0] == "winograd"]
    return names if THOROUGH else names[:1]


def test_every_scheme_is_a_convolution():
    random, checked = np.random.default_rng(0), 0
    for taps, stride, outputs in itertools.product(range(1, 14), range(1, 5), range(1, MOST_POINTS)):
        scheme = Scheme(Window(taps, stride, 1), outputs)
        if scheme.points <= MOST_POINTS and (outputs == 1 or taps > stride):
            x, w = random.standard_normal(scheme.terms), random.standard_normal(taps)
            products = np.dot(scheme.of_inputs(), x) * np.dot(scheme.of_weights(), w)
            at_points = np.bincount(np.arange(scheme.terms) // scheme.phases, products)
            assert_allclose(np.dot(scheme.of_products(), at_points), np.correlate(x, w)[::stride], atol=1e-12)
            assert len(scheme.kept_terms) == scheme.kept
            checked += 1
    assert checked > 200


@pytest.mark.parametrize("name", CASES)
def test_forward(name):
    check_variants(CASES[name], winograd_only)


@pytest.mark.parametrize("name", CASES if THOROUGH else ["one_column_of_7", "strided_and_dilated"])
def test_gradients(name):
    case = CASES[name].but(residual=None)
    check_variants(case, winograd_only, check_weights)
    if "stride" not in case.options:
        check_variants(case, winograd_only, check_data)


@pytest.mark.parametrize(
    "call",
    [
        Call(dk.conv, dense((1, 300, 9, 13), "float32", "channels_last"), dense((150, 300, 3, 3), "float32"), stride=2),
        Call(dk.conv, *(dense(shape, "float16") for shape in [(1, 70, 3, 6, 7), (203, 70, 3, 3, 3)])),
    ],
    ids=["strided", "planar_volume"],
)
def test_threads_that_share_the_passes_give_the_bits_of_one(call):
    def with_threads(count):
        with dk.config(threads=count), shuffled_tasks(count), mock.patch.object(code, "load", wraps=code.load) as load:
            trial, offers = Trial(call, 0), call.offers()
            candidate = next(each for _, each in offers if re.fullmatch(r"F4 \d+x\d+", each.variant))
            assert trial.fault_of(candidate) is None
        return trial.result().tobytes(), any(isinstance(each.args[0], _Points) for each in load.call_args_list)

    (alone, in_passes_alone), (shared, in_passes) = with_threads(1), with_threads(7)
    assert in_passes and not in_passes_alone
    assert shared == alone


def test_weights_on_the_fly(monkeypatch):
    """It is for AVX-512, but the compiler splits such vectors on any processor."""
    wide = targets.current()._replace(vector_bytes=64, registers=32)
    monkeypatch.setattr(targets, "current", lambda dtype=None: wide)
    case = BASE.but(x=(1, 70, 2, 7, 9), w=(16, 70, 3, 3, 3))
    assert check_variants(case, lambda names: [name for name in names if "on the fly" in name[1]], check)


@pytest.mark.parametrize(("channels", "side", "window", "stride"), [(128, 28, 3, 1), (64, 24, 5, 1), (256, 70, 3, 2)])
def test_a_lone_pixel_under_a_lone_tap_keeps_the_promised_accuracy(channels, side, window, stride):
    """That is the worst case, as the errors of a tile's cells then do not average out."""
    random, places = np.random.default_rng(0), range(4, 12)
    x, w = np.zeros((len(places), channels, side, side), "f4"), np.zeros((16, channels, window, window), "f4")
    x[range(len(places)), :, places, places] = random.standard_normal((len(places), channels))
    w[..., 1, 1] = random.standard_normal(w.shape[:2])
    w[..., 0, 0] = random.standard_normal(w.shape[:2]) * (stride > 1)
    x, options = dk.channels_last(x), {"padding": window // 2, "stride": stride}
    expected = dk.conv(x, w, **options, algorithm="direct")
    for name, y in results_of_variants(x, dk.pack(w), pick=winograd_only, **options).items():
        for image, wanted in zip(y, expected):
            assert np.linalg.norm(image - wanted) <= 2e-5 * np.linalg.norm(wanted), name
