"""im2col and col2im as callers see them: against PyTorch, as adjoints, and on bad input."""

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES
from tests.im2col_cases import CASES

each_algorithm = pytest.mark.parametrize("algorithm", ["auto", "reference"])
X = np.arange(2 * 4 * 5 * 6, dtype=np.float32).reshape(2, 4, 5, 6)
COLUMNS = np.ones((1, 24, 36), np.float32)


@each_algorithm
@pytest.mark.parametrize("geometry", [{}, {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}])
def test_both_orders_against_pytorch(geometry, algorithm):
    torch = pytest.importorskip("torch")
    x, options = torch.randn(2, 6, 9, 8, dtype=torch.float64), geometry | {"algorithm": algorithm}
    unfolded = torch.nn.functional.unfold(x, (3, 2), **geometry)
    folded = torch.nn.functional.fold(unfolded, (9, 8), (3, 2), **geometry)
    matrices = unfolded.view(2, 2, 3, 6, -1).permute(1, 0, 4, 3, 2).reshape(2, -1, 18)
    for columns, order in ((unfolded, "unfold"), (matrices, "gemm")):
        assert torch.equal(dk.im2col(x, (3, 2), groups=2, order=order, **options), columns)
        image = dk.col2im(columns, x.shape, (3, 2), groups=2, order=order, **options)
        torch.testing.assert_close(image, folded, rtol=1e-13, atol=0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.dtype == "float32"][:24:2])
def test_col2im_is_the_adjoint_of_im2col(name):
    case, random = CASES[name], np.random.default_rng(0)
    x = random.integers(-9, 9, case.shape).astype(np.float32)
    columns = dk.im2col(x, case.window, **case.options)
    y = random.integers(-9, 9, columns.shape).astype(np.float32)
    assert np.vdot(columns, y) == np.vdot(x, dk.col2im(y, x.shape, case.window, **case.options))


def test_a_product_with_the_columns_is_a_convolution():
    w, options = X[:, :2, :3, :2] % 5, {"stride": 2, "padding": [(2, 0), (-1, 1)], "groups": 2}
    want = dk.conv(X, w, **options, algorithm="reference")
    got = dk.im2col(X, (3, 2), **options) @ np.moveaxis(w, 1, -1).reshape(2, -1, 1)
    np.testing.assert_array_equal(got.ravel(), want.swapaxes(0, 1).ravel())


def test_layouts_of_results():
    gemm, unfold = (dk.im2col(dk.channels_last(X), 3, groups=2, order=order) for order in ("gemm", "unfold"))
    assert gemm.flags.c_contiguous and unfold.flags.c_contiguous
    assert dk.col2im(unfold, X.shape, 3, order="unfold").flags.c_contiguous
    assert dk.col2im(gemm, X.shape, 3, groups=2).transpose(0, 2, 3, 1).flags.c_contiguous
    assert dk.col2im(gemm, (2, 2, 2, 5, 6), (3, 3)).transpose(1, 0, 3, 4, 2).flags.c_contiguous
    np.testing.assert_array_equal(dk.im2col(X.reshape(2, 2, 2, 5, 6), (3, 3)), gemm)


@each_algorithm
@pytest.mark.parametrize("order", ["gemm", "unfold"])
@pytest.mark.parametrize(
    ("dtype", "entries", "total"),
    [
        ("float16", [2048, 1, 1, 1], 2052),
        ("bfloat16", [256, 1, 1, 1], 260),
        ("int8", [127, 127, -128, -100], 26),
        ("int8", [-128, -1, 0, 0], -128),
        ("uint8", [200, 100, 0, 0], 255),
    ],
)
def test_sums_are_rounded_or_saturated_once(dtype, entries, total, order, algorithm):
    columns = np.tile(np.array(entries, ALL_DTYPES[dtype].numpy), (1, 4, 1))
    columns = columns.swapaxes(1, 2).copy() if order == "unfold" else columns
    assert dk.col2im(columns, (1, 1, 1), 4, padding=3, order=order, algorithm=algorithm).item() == total


def test_plans_and_pad_values():
    plan = dk.plan(dk.im2col, X, 3, padding=1, pad_value=7)
    assert plan(X).shape == plan.output_shape and plan(X)[0, 0, 0] == 7
    for value in (0.0, -0.0, -np.inf, np.nan, np.float32(2.5)):
        assert plan(X, pad_value=value)[0, 0, 0].tobytes() == np.float32(value).tobytes()
    back = dk.plan(dk.col2im, COLUMNS, X.shape, 3)
    assert back(COLUMNS).max() == 9
    assert back.problem.command_line() == "col2im --input 2,4,5,6 --window 3"


def test_an_empty_batch():
    columns = dk.im2col(X[:0], 3)
    assert columns.shape == (1, 0, 36)
    assert dk.col2im(columns, (0, 4, 5, 6), 3).shape == (0, 4, 5, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dk.im2col(X[0, 0], 3), "x must have dimensions"),
        (lambda: dk.im2col(X, (3, 3, 3)), "x must have dimensions"),
        (lambda: dk.im2col(X, 0), "window must be at least 1"),
        (lambda: dk.im2col(X, 6), "do not fit"),
        (lambda: dk.im2col(X, 3, groups=3), "groups=3 does not divide"),
        (lambda: dk.im2col(X, (3,), groups=2), "has 4 groups"),
        (lambda: dk.im2col(X, 3, order="rows"), "order must be one of"),
        (lambda: dk.im2col(X.astype(np.int32), 3), "x has type int32"),
        (lambda: dk.im2col(dk.pack(X), 3), "x comes from dk.pack"),
        (lambda: dk.im2col(X, 3, pad_value="0"), "pad_value must be a number"),
        (lambda: dk.im2col(X, 3, pad_value=1e39), "pad_value is too large for float32"),
        (lambda: dk.im2col(X.astype(np.uint8), 3, pad_value=-1), "pad_value must be an integer from 0 to 255"),
        (lambda: dk.im2col(X.astype(np.uint8), 3, pad_value=0.5), "pad_value must be an integer"),
        (lambda: dk.im2col(X, 3, out=COLUMNS[:, 1:]), "out must have shape"),
        (lambda: dk.im2col(X, 3, out=COLUMNS.astype(np.float64)), "out has type float64"),
        (lambda: dk.im2col(X, 1, out=X.reshape(1, 60, 4)), "out overlaps x"),
        (lambda: dk.col2im(COLUMNS, X.shape, 2), "columns must have shape"),
        (lambda: dk.col2im(COLUMNS, 5, 3), "x_shape must be a sequence"),
        (lambda: dk.col2im(COLUMNS, (2, 4, 5.5, 6), 3), "x_shape must be an integer"),
        (lambda: dk.col2im(COLUMNS, X.shape, 3, out=X[:1]), "out must have shape"),
        (lambda: dk.col2im(COLUMNS, X.shape, 3, out=X.astype(np.int32)), "out has type int32"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(dk.InvalidArgument, match=message):
        call()
