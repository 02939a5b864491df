"""The definitions of copy, arithmetic, quantized_add and resample, the layouts of their results, and their refusals."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample

REFERENCE = {"algorithm": "reference"}
X, CODES, INTEGERS = np.ones((2, 3, 4, 5), np.float32), np.ones(4, np.uint8), np.ones(4, np.int32)
TABLE, WEIGHTS = np.zeros((4, 2), np.int64), np.ones((4, 2), np.float32)
CODINGS = {f"{name}_{part}": 1 for name in "aby" for part in ("scale", "zero_point")}


@pytest.mark.parametrize(
    ("x", "dtype", "expected"),
    [
        ([math.nan, -1.9, 2.9, 300, -math.inf], "uint8", [0, 0, 2, 255, 0]),
        ([math.nan, -1.9, 2.0**63, -1e300], "int64", [0, -1, 2**63 - 1, -(2**63)]),
        ([1 + 2.0**-8, 1 + 2.0**-8 + 2.0**-40, 1e300], "bfloat16", [1, 1 + 2.0**-7, math.inf]),
        ([1 + 2.0**-11, 1 + 2.0**-11 + 2.0**-40], "float16", [1, 1 + 2.0**-10]),
        ([-129, 256, 200], "int8", [127, 0, -56]),
        ([-0.0, math.nan, 1e-300], "bool", [False, True, True]),
    ],
)
def test_conversions(x, dtype, expected):
    assert copy(np.array(x), dtype=dtype, **REFERENCE).tolist() == expected


def test_integer_division_truncates_and_never_traps():
    a, b = np.int32([-7, 7, 5, -(2**31)]), np.int32([2, -2, 0, -1])
    assert arithmetic(a, b, "divide", **REFERENCE).tolist() == [-3, -3, 0, -(2**31)]


def test_indices_count_from_the_end_and_are_then_clamped():
    x = np.float32([10, 20, 30])
    assert resample(x, np.array([-1, 3, -4, 1]), axis=0, **REFERENCE).tolist() == [30, 30, 10, 20]
    assert_array_equal(resample(x, np.array([[0, -1]]), np.float32([[0.25, 0.5]]), axis=0, **REFERENCE), [17.5])


@pytest.mark.parametrize("x", [X, dk.channels_last(X)], ids=["planar", "channels_last"])
def test_results_are_laid_out_like_the_larger_input(x):
    assert copy(x, dtype="int32", **REFERENCE).strides == x.strides
    assert arithmetic(X[0, :, :1, :1], x, "add", **REFERENCE).strides == x.strides
    assert resample(x, np.arange(4), axis=2, **REFERENCE).strides == x.strides


REFUSALS = {
    "dtype must be one of": lambda: copy(X, dtype="int16"),
    "out has type float32, but the result has type int8": lambda: copy(X, dtype="int8", out=X.copy()),
    "out must have shape": lambda: copy(X, out=X[0].copy()),
    "out overlaps x": lambda: copy(CODES, out=CODES[::-1], **REFERENCE),
    "do not broadcast": lambda: arithmetic(X, X[:, :2], "add"),
    "must have one type": lambda: arithmetic(CODES, INTEGERS, "add"),
    "a has type bool": lambda: arithmetic(X > 0, X > 0, "add"),
    "operation must be one of": lambda: arithmetic(X, X, "modulo"),
    "operation power needs a floating type": lambda: arithmetic(INTEGERS, INTEGERS, "power"),
    "activation relu needs a floating type": lambda: arithmetic(INTEGERS, INTEGERS, "add", activation="relu"),
    "out overlaps b": lambda: arithmetic(X, X[:1], "add", out=X, **REFERENCE),
    "b has type int32": lambda: quantized_add(CODES, INTEGERS, **CODINGS),
    "y_dtype must be one of": lambda: quantized_add(CODES, CODES, **CODINGS, y_dtype="int32"),
    "b_scale must be positive": lambda: quantized_add(CODES, CODES, **CODINGS | {"b_scale": 0}, **REFERENCE),
    "y_zero_point must be from 0": lambda: quantized_add(CODES, CODES, **CODINGS | {"y_zero_point": -1}, **REFERENCE),
    "indices has type uint8": lambda: resample(X, CODES, axis=0),
    "axis must be at most 3": lambda: resample(X, INTEGERS, axis=4),
    "x must have a dimension": lambda: resample(np.ones(()), INTEGERS, axis=0),
    "indices must have the dimensions": lambda: resample(X, TABLE, axis=0),
    "weights must have the shape of indices": lambda: resample(X, TABLE, WEIGHTS[1:], axis=0),
    "weights has type float32": lambda: resample(X.astype(np.float64), TABLE, WEIGHTS, axis=0),
    "weights need x to have a floating type": lambda: resample(CODES, TABLE, WEIGHTS, axis=0),
    "x has nothing to take": lambda: resample(X[:0], INTEGERS, axis=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(message):
    with pytest.raises(dk.InvalidArgument, match=message):
        REFUSALS[message]()
