"""The data gradient as a product that gives whole windows, which are then added up."""

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import BASE
from tests.conv_gradient_cases import check_data, check_transposed
from tests.cpu.variants import check_beside_a_guard_page, check_variants, ending_in

STEM = BASE.but(x=(2, 3, 22, 19), w=(19, 3, 7, 7), stride=2, padding=3, layout="contiguous")
DECODER = STEM.but(x=(3, 1, 1300), w=(19, 1, 50), stride=16, padding=[(-3, 20)])
CASES = {
    "stem": STEM,
    "several_pieces_of_a_row": DECODER,
    "cells_that_no_window_covers": DECODER.but(stride=70, blend=(2.0, 0.5), packed=True),
    "channels_last_groups": STEM.but(x=(1, 18, 6, 9), w=(4, 9, 2, 3), dilation=(2, 1), layout="channels_last"),
    "volume": STEM.but(x=(1, 2, 5, 4, 6), w=(5, 2, 3, 2, 1), padding=1, padding_mode="reflect", dtype="bfloat16"),
}
overlap_add = ending_in("overlap-add")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], overlap_add, check_data, at_end)


def test_a_transposed_layer_with_its_epilogue_an_image_at_a_time():
    with dk.config(workspace_limit=150_000):
        assert check_variants(STEM.but(activation="tanh", blend=(2.0, 0.5)), overlap_add, check_transposed)


def test_auto_takes_it_for_a_decoder_and_keeps_a_nan_to_its_window():
    x, w = np.ones((1, 514, 300), np.float32), np.ones((514, 1, 500), np.float32)
    x[0, 0, 100] = np.nan
    plan = dk.plan(dk.conv_transpose, x, w, stride=160)
    assert plan.variant == "overlap-add"
    assert np.flatnonzero(np.isnan(plan(x, w))).tolist() == list(range(16_000, 16_500))
