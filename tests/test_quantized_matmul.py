"""dk.quantized_matmul on the CPU: NumPy's shapes, with the arithmetic of dk.quantized_conv."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from tests.conv_cases import LAYOUTS, on_cpu

SHAPES = {
    "matrices": ((7, 20), (20, 19)),
    "one_row": ((20,), (20, 19)),
    "one_column": ((7, 20), (20,)),
    "two_vectors": ((20,), (20,)),
    "batch_of_a": ((2, 3, 7, 20), (20, 19)),
    "batch_of_b": ((7, 20), (3, 20, 19)),
    "batch_of_both": ((2, 3, 7, 20), (2, 3, 20, 19)),
    "broadcast_batches": ((4, 1, 2, 7, 20), (3, 1, 20, 19)),
    "row_and_batch": ((20,), (3, 20, 19)),
    "batch_and_column": ((3, 7, 20), (20,)),
    "no_rows": ((0, 20), (20, 19)),
    "no_columns": ((7, 20), (20, 0)),
    "no_batch": ((7, 20), (0, 20, 19)),
    "no_terms": ((2, 7, 0), (2, 0, 19)),
}
SUMS = {"a_scale": 1, "a_zero_point": 119, "b_scale": 1, "y_scale": 1, "y_dtype": "int32"}


def operands(a_shape, b_shape, a_dtype=np.uint8, b_dtype=np.int8):
    random = np.random.default_rng(0)
    return (random.integers(0, 256, shape).astype(dtype) for shape, dtype in ((a_shape, a_dtype), (b_shape, b_dtype)))


def exact(a, b, b_zero_point=0):
    return np.matmul(a.astype(int) - 119, b.astype(int) - b_zero_point)


@pytest.mark.parametrize("algorithm", ["auto", "reference"])
@pytest.mark.parametrize("weights", [np.asarray, dk.pack])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes_are_numpys(shapes, weights, algorithm):
    a, b = operands(*shapes)
    columns = b.shape[-1] if b.ndim > 1 else 1
    bias, b_zero_point = np.arange(columns, dtype=np.int32), np.arange(columns) - 5 if columns else 0
    want = exact(a, b, b_zero_point) + (bias if b.ndim > 1 else 0)
    residual = np.arange(want.size, dtype=np.float32).reshape(want.shape)
    y = dk.quantized_matmul(
        a, weights(b), bias, **SUMS, b_zero_point=b_zero_point, residual=residual, algorithm=algorithm
    )
    assert_array_equal(y, np.asarray(want + residual, np.int32), strict=True)
    assert y.flags.c_contiguous


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shapes", [((2, 3, 2, 2, 3, 2, 8), (8, 5)), ((2, 3, 4, 8), (3, 8, 5))], ids=["rows", "loops"])
def test_any_view_between_guard_pages(shapes, layout):
    a, b = operands(*shapes)
    want = exact(a, b)
    out, storage = on_cpu(np.zeros(want.shape, np.int32), layout)
    dk.quantized_matmul(on_cpu(a, layout)[0], on_cpu(b, layout)[0], **SUMS, out=out)
    assert_array_equal(out, want)
    assert np.count_nonzero(storage != -1) == np.count_nonzero(want != -1)


@pytest.mark.parametrize("weights", [np.asarray, dk.pack])
def test_reversed_and_broadcast_views(weights):
    a, b = operands((3, 7, 20), (3, 20, 19))
    for left, right in (
        (a[::-1, ::-1], b[::-1, :, ::-1]),
        (np.broadcast_to(a[0], a.shape), np.broadcast_to(b[0], b.shape)),
    ):
        assert_array_equal(dk.quantized_matmul(left, weights(right), **SUMS), exact(left, right))


@pytest.mark.parametrize("algorithm", ["direct", "implicit_gemm", "gemm"])
@pytest.mark.parametrize("weights", [torch.clone, dk.pack])
def test_tensors_give_a_contiguous_tensor_by_every_algorithm(weights, algorithm):
    a, b = operands((3, 20, 7), (4, 20, 19), np.int8, np.uint8)
    left, right = torch.tensor(a).mT, torch.tensor(b)[1:]
    plan = dk.plan(dk.quantized_matmul, left, weights(right), **SUMS, algorithm=algorithm)
    y = plan(left, weights(right))
    assert y.is_contiguous() and (plan.algorithm, plan.output_shape) == (algorithm, (3, 7, 19))
    assert_array_equal(y, exact(a.mT, b[1:]))


@pytest.mark.parametrize("outlier_bits", [None, 6])
@pytest.mark.parametrize("accumulate", ["int32", "int16"])
def test_it_is_the_convolution_of_one_tap(accumulate, outlier_bits):
    a, b = operands((9, 300), (300, 19))
    bias, residual = np.linspace(-3, 3, 19, dtype=np.float32), a[:, :19].copy()
    named = {"x_scale": 0.02, "x_zero_point": 119, "w_scale": np.linspace(1e-3, 2e-3, 19), "w_zero_point": 3}
    named |= {
        "y_scale": 0.05,
        "y_zero_point": 9,
        "residual_scale": 0.03,
        "activation": "relu",
        "accumulate": accumulate,
    }
    w = dk.pack(b.T[..., None], outlier_bits=outlier_bits)
    want = dk.quantized_conv(a[..., None], w, bias, **named, residual=residual[..., None], algorithm="reference")
    dk.quantized_matmul(a, dk.pack(b, outlier_bits=outlier_bits), bias, **named, residual=residual, out=residual)
    assert_array_equal(residual, want[..., 0])


def test_a_packed_b_is_a_snapshot_whose_forms_are_made_once():
    a, b = operands((7, 20), (2, 20, 19))
    packed, want = dk.pack(b), exact(a, b)
    b[...] = 0
    assert_array_equal(dk.quantized_matmul(a, packed, **SUMS), want)
    forms = dict(packed._forms)
    assert_array_equal(dk.quantized_matmul(a[:3], packed, **SUMS), want[:, :3])
    assert packed._forms == forms


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.zeros((), np.uint8)}, "a must have at least one dimension"),
        ({"b": np.zeros((21, 19), np.int8)}, r"a of shape \(2, 7, 20\) has 20 columns, but b .* has 21 rows"),
        ({"b": np.zeros((3, 20, 19), np.int8)}, r"batch dimensions of a, \(2,\), and of b, \(3,\)"),
        ({"a": dk.pack(np.zeros((7, 20), np.uint8))}, "a comes from dk.pack, which is for b alone"),
        ({"bias": np.zeros(7, np.int32)}, r"bias must have shape \(19,\), got \(7,\)"),
        ({"residual": np.zeros((7, 19), np.float32)}, r"residual must have shape \(2, 7, 19\)"),
        ({"b": np.zeros((20, 19), np.uint8), "accumulate": "int16"}, "uint8 a and int8 b"),
        ({"b_scale": np.ones(20)}, "b_scale must be one value, or one for each of 19 columns"),
        ({"b_scale": None, "w_scale": -1}, "w_scale must be positive"),
        ({"a_scale": None}, "a_scale must be given"),
        ({"a_zero_point": None}, "a_zero_point must be given"),
        ({"x_scale": 1}, "a_scale and x_scale are two names of one argument"),
        ({"b_zero_point": 0, "w_zero_point": 0}, "b_zero_point and w_zero_point are two names of one argument"),
    ],
)
def test_errors_are_in_the_callers_terms(changes, message):
    a, b = operands((2, 7, 20), (20, 19))
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.quantized_matmul(**{"a": a, "b": b} | SUMS | changes)
