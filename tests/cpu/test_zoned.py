"""The kernels that skip the taps which lie in the padding."""

import itertools

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.core.geometry import Axis
from tests.conv_cases import BASE, check
from tests.conv_gradient_cases import check_data, check_weights
from tests.cpu.variants import check_beside_a_guard_page, check_variants, ending_in, results_of_variants

DILATED = BASE.but(x=(2, 19, 17, 14), w=(23, 19, 3, 3), dilation=(6, 9), padding=(6, 9))
CASES = {
    "three_zones_along_each_axis": DILATED,
    "many_boxes_and_segments": DILATED.but(x=(3, 300, 45, 40), w=(17, 300, 3, 3), dilation=20, padding=20, packed=True),
    "zones_without_taps": DILATED.but(w=(23, 19, 1, 1), stride=2, padding=7, residual="out", blend=(2.0, 0.5)),
    "no_taps_at_all": DILATED.but(x=(1, 19, 1, 1), w=(23, 19, 2, 2), dilation=4, padding=2),
    "taps_side_by_side": BASE.but(x=(5, 8, 3, 2), w=(16, 8, 5, 5), padding=2),
    "one_padded_axis_and_a_cropped_one": DILATED.but(dilation=(1, 9), padding=[(-1, 0), (11, 9)], stride=(2, 3)),
    "staged_volume": DILATED.but(x=(2, 5, 2, 3, 9), w=(7, 5, 3, 3, 2), dilation=(1, 2, 5), padding=3, dtype="float16"),
    "contiguous": DILATED.but(layout="contiguous", residual="contiguous"),
    "depthwise": DILATED.but(w=(19, 1, 3, 3)),
}
zoned_only = ending_in("zoned")


def test_the_outputs_whose_tap_is_inside():
    for size, stride, dilation, before, tap in itertools.product((1, 7), (1, 3), (1, 4), (-1, 0, 2, 9), range(3)):
        axis = Axis(size, 3, stride, dilation, before, 10)
        inside = [output for output in range(axis.output) if 0 <= output * stride + tap * dilation - before < size]
        assert list(axis.outputs_inside(tap)) == inside


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], zoned_only, check, at_end)


def test_the_data_gradient():
    assert check_variants(DILATED, zoned_only, check_data)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_of_the_weights(name):
    with dk.config(threads=3):
        assert check_variants(CASES[name].but(residual=None), zoned_only, check_weights)


def test_the_same_bits_at_every_thread_count():
    random, case, results = np.random.default_rng(0), CASES["many_boxes_and_segments"], set()
    x, w = (dk.channels_last(random.standard_normal(shape, np.float32)) for shape in (case.x, case.w))
    for threads in (1, 2, 8):
        with dk.config(threads=threads):
            (y,) = results_of_variants(x, w, pick=lambda names: zoned_only(names)[-1:], **case.options).values()
        results.add(y.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("dilation", "zoned"), [(1, False), (24, True), (36, True)])
def test_auto_takes_it_under_a_wide_dilation(dilation, zoned):
    x, w = dk.channels_last(np.zeros((1, 300, 33, 33), np.float32)), np.zeros((17, 300, 3, 3), np.float32)
    assert dk.plan(dk.conv, x, w, dilation=dilation, padding=dilation).variant.endswith("zoned") == zoned
