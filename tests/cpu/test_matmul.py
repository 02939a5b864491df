"""The matrix product's CPU kernels."""

import numpy as np
import pytest
from hypothesis import given, settings

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import relative_error
from tests.cpu.variants import ISAS, candidates_of, one_of_each_kind, run_variant
from tests.matmul_cases import BASE, CASES, check, random_cases

TAILS = BASE.but(a=(13, 45), b=(45, 83))
LONG = BASE.but(a=(300, 1030), b=(1030, 600), bias=None)


def check_variants(case, pick=list):
    names = []

    def list_them(*args, **kwargs):
        names.extend(pick(list(candidates_of(*args, function=dk.matmul, **kwargs)[0])))
        return dk.matmul(*args, **kwargs)

    check(case, list_them)
    for name in names[1:]:

        def run(*args, name=name, **kwargs):
            run_variant(name, *args, function=dk.matmul, **kwargs)
            return kwargs["out"]

        check(case, run)
    return names


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_named_cases(case):
    check(case)


@pytest.mark.parametrize("case", [TAILS, TAILS.but(a=(1, 45))], ids=["rows", "one_row"])
def test_every_variant(case):
    assert len(check_variants(case)) >= 6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ISAS)
def test_each_type_at_each_instruction_set(isa, dtype):
    with dk.config(max_isa=isa):
        check(TAILS.but(dtype=dtype, b_layout="transposed", packed=True))
        check(TAILS.but(a=(1, 45), dtype=dtype, b_layout="transposed"), algorithm="gemv")


@pytest.mark.parametrize("case", [LONG, LONG.but(dtype="bfloat16", a_layout="transposed")], ids=["in_place", "staged"])
def test_several_blocks_groups_and_segments(case):
    check_variants(case, one_of_each_kind)


def test_inputs_stored_by_columns_are_read_in_place():
    check(BASE.but(a=(101, 530), b=(530, 83), a_layout="transposed", packed=True))


@settings(max_examples=settings.default.max_examples // 10)
@given(random_cases())
def test_random_cases(case):
    check(case)


@pytest.mark.parametrize("layout", ["C", "F"])
def test_reversed_and_broadcast_views(layout):
    random = np.random.default_rng(0)
    a, b = random.random((9, 20), np.float32)[::-1], np.asarray(random.random((20, 30), np.float32), order=layout)
    for x, w in ((a, b[:, ::-1]), (a[0], b[::-1]), (np.broadcast_to(a[:1], a.shape), b), (a, b[::-1, 0])):
        assert relative_error(dk.matmul(x, w), x.astype(np.float64) @ w) < 1e-6


@pytest.mark.parametrize("rows", [1, 5])
def test_a_long_sum_of_equal_terms_stays_accurate(rows):
    a, b = np.full((rows, 200_000), 0.1, np.float32), np.full((200_000, 3), 0.7, np.float32)

    assert relative_error(dk.matmul(a, b), a.astype(np.float64) @ b) <= DTYPES["float32"].tolerance


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 3), (7, 40)])
def test_a_sum_of_fifty_million_terms_stays_accurate(rows, columns):
    """Its partial sums are all alike, so their roundings would add up."""
    terms, a, b = 50_000_001 // rows, np.float32(0.1) + np.arange(rows, dtype=np.float32)[:, None], np.float32(0.7)
    bias = np.arange(columns, dtype=np.float32) * 1e5

    y = dk.matmul(np.broadcast_to(a, (rows, terms)), np.broadcast_to(b, (terms, columns)), bias)

    assert relative_error(y, a.astype(np.float64) * float(b) * terms + bias) <= DTYPES["float32"].tolerance


@pytest.mark.parametrize("shape", [(1, 700, 900), (50, 600, 40), (300, 64, 300)])
def test_the_bits_do_not_depend_on_the_threads(shape):
    random = np.random.default_rng(0)
    a, b, results = random.random(shape[:2], np.float32), random.random(shape[1:], np.float32), set()
    for threads in (1, 2, 7):
        with dk.config(threads=threads):
            results.add(dk.matmul(a, b).tobytes())

    assert len(results) == 1


def test_an_infinity_stays_in_its_own_row_and_column():
    a, b = np.ones((13, 45), np.float32), np.ones((45, 83), np.float32)
    a[12, 44] = b[44, 82] = np.inf

    assert np.array_equal(dk.matmul(a, b), a @ b)


def test_gemv_declines_a_matrix_by_a_matrix():
    with pytest.raises(dk.Unsupported, match="single row or a single column, got 2 by 3"):
        dk.matmul(np.ones((2, 4)), np.ones((4, 3)), algorithm="gemv")
