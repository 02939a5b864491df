"""The depthwise tile on copies of planar images."""

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import DEPTHWISE, check
from tests.conv_gradient_cases import check_data
from tests.cpu.variants import check_beside_a_guard_page, check_variants, each_isa, ending_in, results_of_variants

PLANAR = DEPTHWISE.but(x=(2, 19, 9, 22), w=(19, 1, 3, 3), layout="contiguous")
CASES = {
    "overhanging_tiles_and_a_short_vector": PLANAR,
    "boxes_of_parts_of_rows": PLANAR.but(x=(1, 19, 6, 1500), residual="out", blend=(2.0, 0.5), packed=True),
    "only_the_result_is_planar": PLANAR.but(layout="channels_last", out_layout="contiguous", dtype="bfloat16"),
    "volume": PLANAR.but(x=(1, 8, 5, 4, 6), w=(8, 1, 3, 1, 2), stride=(2, 1, 2), dilation=2, padding_mode="reflect"),
}
staged_only = ending_in("staged")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, at_end):
    check_beside_a_guard_page(CASES[name], staged_only, check, at_end)


@each_isa
def test_a_strided_data_gradient(isa):
    with dk.config(max_isa=isa):
        assert check_variants(PLANAR.but(x=(2, 16, 9, 21), w=(16, 1, 3, 3), stride=2), staged_only, check_data)


def test_a_nan_reaches_only_its_own_windows():
    x, w = np.ones((1, 16, 5, 17), np.float32), np.ones((16, 1, 3, 3), np.float32)
    x[0, 3, 4, 0] = np.nan
    (y,) = results_of_variants(x, w, groups=16, pick=staged_only).values()
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 3, 2, 0]]
