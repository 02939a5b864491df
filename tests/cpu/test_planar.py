"""The kernel for a window of one cell over planar images."""

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import BASE, check
from tests.conv_gradient_cases import check_data
from tests.cpu.variants import check_beside_a_guard_page, check_variants, ending_in

PLANAR = BASE.but(x=(2, 19, 5, 7), w=(23, 19, 1, 1), padding=0, layout="contiguous")
CASES = {
    "many_stretches_blocks_and_segments": PLANAR.but(x=(2, 300, 23, 25), w=(131, 300, 1, 1), packed=True),
    "a_lone_pixel": PLANAR.but(x=(2, 300, 7, 7), w=(131, 300, 1, 1), packed=True),
    "a_lone_pixel_in_a_stretch_of_its_own": PLANAR.but(x=(1, 300, 1, 193), w=(23, 300, 1, 1)),
    "two_pixels": PLANAR.but(x=(3, 19, 1, 2)),
    "whole_epilogue": PLANAR.but(residual="out", activation="gelu", blend=(2.0, 0.5), dtype="bfloat16"),
    "strided_and_cropped": PLANAR.but(x=(2, 8, 3, 9, 20), w=(5, 8, 1, 1, 1), stride=2, padding=[0, (-1, 0), 0]),
    "one_output": PLANAR.but(w=(1, 19, 1, 1)),
    "from_channels_last": PLANAR.but(layout="channels_last", out_layout="contiguous", dtype="float64"),
}
planar_only = ending_in("planar")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], planar_only, check, at_end)


def test_the_data_gradient():
    assert check_variants(CASES["many_stretches_blocks_and_segments"], planar_only, check_data)


def test_the_same_bits_at_every_thread_count():
    random, results = np.random.default_rng(0), set()
    x, w = (random.standard_normal(shape, np.float32) for shape in ((1, 300, 17, 17), (131, 300, 1, 1)))
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            plan = dk.plan(dk.conv, x, w)
            assert plan.variant.endswith("planar")
            results.add(plan(x, w).tobytes())
    assert len(results) == 1
