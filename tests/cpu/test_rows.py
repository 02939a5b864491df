"""The kernels whose lanes run along the rows of a few planes."""

import numpy as np
import pytest

import dnnkit as dk
from tests.conv_cases import BASE, check
from tests.conv_gradient_cases import check_data, check_weights
from tests.cpu.variants import check_beside_a_guard_page, check_variants, ending_in, results_of_variants

FILTERS = BASE.but(x=(2, 3, 9, 21), w=(5, 3, 3, 3), layout="contiguous")
CASES = {
    "a_short_block": FILTERS,
    "boxes_of_parts_of_rows": FILTERS.but(x=(1, 3, 40, 700), residual="out", blend=(2.0, 0.5), packed=True),
    "a_short_chunk": FILTERS.but(x=(2, 7, 30, 67), w=(1, 7, 1, 1), padding=0, dtype="bfloat16"),
    "interleaved_colours": FILTERS.but(w=(3, 1, 2, 9), layout="channels_last", dilation=2, padding_mode="reflect"),
    "volume": FILTERS.but(x=(1, 2, 5, 4, 6), w=(2, 2, 3, 1, 2), stride=(2, 1, 1), dtype="float64"),
}
rows_only = ending_in("rows")


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("direction", [check, check_weights], ids=["forward", "weights"])
@pytest.mark.parametrize("name", CASES)
def test_named_cases(name, direction, at_end):
    check_beside_a_guard_page(CASES[name], rows_only, direction, at_end)


def test_the_data_gradient():
    assert check_variants(FILTERS, rows_only, check_data)


def test_a_nan_reaches_only_the_weights_that_met_it():
    x, dy = np.ones((1, 1, 5, 13), np.float32), np.ones((1, 1, 3, 11), np.float32)
    x[0, 0, 0, -1] = np.nan
    (dw,) = results_of_variants(dy, x, (1, 1, 3, 3), function=dk.conv_backward_weights, pick=rows_only).values()
    assert np.argwhere(np.isnan(dw[0, 0])).tolist() == [[0, 2]]


def test_the_same_bits_at_every_thread_count():
    random, results = np.random.default_rng(0), set()
    x, w = (random.standard_normal(shape, np.float32) for shape in ((1, 3, 200, 300), FILTERS.w))
    for threads in (1, 2, 8):
        with dk.config(threads=threads):
            plan = dk.plan(dk.conv, x, w, padding=1)
            assert plan.variant.endswith("rows")
            results.add(plan(x, w).tobytes())
    assert len(results) == 1
