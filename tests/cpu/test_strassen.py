"""Strassen's algorithm, which `winograd` takes for 1x1 layers: its edges, and the values that could spoil it."""

import re

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import BASE, check, relative_error
from tests.conv_gradient_cases import check_data

POINTWISE = BASE.but(x=(3, 128, 5, 7), w=(256, 128, 1, 1), padding=0)
CASES = {
    "many_batches_and_segments": POINTWISE.but(x=(2, 608, 13, 15), w=(256, 608, 1, 1), packed=True),
    "one_pixel": POINTWISE.but(x=(1, 128, 1, 1), residual="out", activation="relu", blend=(2.0, 0.5)),
    "strided_and_cropped": POINTWISE.but(x=(2, 128, 3, 9, 8), w=(128, 128, 1, 1, 1), stride=2, padding=[0, (-1, 0), 0]),
    "channel_slices": POINTWISE.but(layout="channel_slice", residual="channels_last", dtype="float16"),
}


def draw(*shape):
    return dk.channels_last(np.random.default_rng(shape).standard_normal(shape, np.float32))


@pytest.mark.parametrize("name", CASES)
def test_named_cases(name):
    with dk.config(threads=3):
        check(CASES[name], algorithm="winograd")


def test_the_data_gradient():
    check_data(POINTWISE, algorithm="winograd")


def test_an_empty_batch():
    assert dk.conv(draw(2, 128, 5, 7)[:0], draw(256, 128, 1, 1), algorithm="winograd").shape == (0, 256, 5, 7)


def test_a_channel_of_large_values_and_small_weights_drowns_no_other():
    scales = 10.0 ** np.random.default_rng(0).uniform(-15, 15, (128, 1, 1)).astype(np.float32)
    x, w = draw(3, 128, 5, 7) * scales, draw(256, 128, 1, 1) / scales
    x[:, 5], w[:, 5] = 1e30, 0
    expected = dk.conv(x.astype(float), w.astype(float), algorithm="reference")
    assert relative_error(dk.conv(x, w, algorithm="winograd"), expected) < 1e-6


def test_a_nan_stays_in_its_image_and_its_pair_of_pixels():
    x = draw(3, 128, 5, 7)
    x[1, :, -1, -1] = x[2, :, 0, 0] = np.nan
    spoiled = np.isnan(dk.conv(x, draw(256, 128, 1, 1), algorithm="winograd")).any(axis=1)
    assert np.argwhere(spoiled).tolist() == [[1, 4, 6], [2, 0, 0], [2, 0, 1]]


def test_the_same_bits_at_every_thread_count():
    x, w, results = draw(2, 128, 19, 21), draw(256, 128, 1, 1), set()
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            results.add(dk.conv(x, w, algorithm="winograd").tobytes())
    assert len(results) == 1


def test_auto_takes_it_for_a_large_layer_unless_transforms_are_off():
    x, w = draw(4, 512, 28, 28), dk.pack(draw(512, 512, 1, 1))
    assert dk.plan(dk.conv, x, w).variant.startswith("strassen")
    with dk.config(transforms=False):
        assert dk.plan(dk.conv, x, w).algorithm == "direct"


@pytest.mark.parametrize(
    ("w", "options", "reason"),
    [
        ((64, 128, 1, 1), {}, "got (1, 1) and 1 of 128 to 64"),
        ((256, 64, 1, 1), {"groups": 2}, "2 of 64 to 128"),
        ((256, 128, 1, 1), {"padding": (0, 1)}, "no padding, got ((0, 0), (1, 1))"),
        ((130, 128, 1, 1), {}, "to write, got 128 and 130"),
        ((256, 128, 1, 1), {"out": np.empty((3, 256, 5, 7), np.float32)}, "channels-last"),
    ],
)
def test_it_says_why_it_declines(w, options, reason):
    with pytest.raises(dk.Unsupported, match=re.escape(reason)):
        dk.conv(draw(3, 128, 5, 7), draw(*w), algorithm="winograd", **options)
