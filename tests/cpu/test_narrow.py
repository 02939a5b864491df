"""The kernel for a window of one cell over a few interleaved channels."""

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import BASE, check
from tests.conv_gradient_cases import check_data
from tests.cpu.variants import check_beside_a_guard_page, check_variants, each_isa, ending_in

COLOURS = BASE.but(x=(2, 3, 5, 7), w=(3, 3, 1, 1), padding=0)
CASES = {
    "one_pixel": COLOURS.but(x=(1, 3, 1, 1)),
    "one_pixel_past_a_task": COLOURS.but(x=(17, 3, 241, 1)),
    "one_channel": COLOURS.but(x=(2, 1, 37), w=(1, 1, 1), bias=False),
    "narrowing": COLOURS.but(x=(2, 8, 3, 5, 7), w=(1, 8, 1, 1, 1), dtype="float64", packed=True),
    "whole_epilogue": COLOURS.but(w=(2, 3, 1, 1), residual="out", activation="gelu", blend=(2.0, 0.5), dtype="float16"),
}
narrow_only = ending_in("narrow")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], narrow_only, check, at_end)


@each_isa
def test_the_data_gradient(isa):
    with dk.config(max_isa=isa):
        assert check_variants(COLOURS.but(w=(5, 3, 1, 1)), narrow_only, check_data)


def test_a_nan_stays_in_its_own_pixel():
    x, w = dk.channels_last(np.ones((1, 3, 50), np.float32)), np.ones((3, 3, 1), np.float32)
    x[0, 1, 10] = np.nan
    plan = dk.plan(dk.conv, x, w)
    assert plan.variant == "narrow"
    assert (np.isnan(plan(x, w)) == (np.arange(50) == 10)).all()
