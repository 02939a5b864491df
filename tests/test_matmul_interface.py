"""What the matrix product does on every device: its shapes, its reference and its refusals."""

import numpy as np
import pytest
from hypothesis import given

import dnnkit as dk
from dnnkit.ops.matmul import sampling
from dnnkit.ops.matmul.problem import OUT, A, B
from tests.matmul_cases import CASES, check, random_cases


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def problem_of(*arrays, **options):
    return dk.plan(dk.matmul, *arrays, **options, algorithm="reference").problem


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    check(CASES[name], algorithm="reference")


def by_loops(a, b, bias, *, out, **options):
    """The reference, on the views that a problem's loops describe."""
    matrices = problem_of(a, b, bias, out=out, **options).matrices

    def view(array, place, *inner):
        loops = (*matrices.batch, *inner)
        sizes, strides = [loop.size for loop in loops], [loop.strides[place] for loop in loops]
        return np.ndarray(sizes, array.dtype, bytes_behind(array), 0, strides)

    def bytes_behind(array):
        reach = array.itemsize + sum((size - 1) * stride for size, stride in zip(array.shape, array.strides))
        return np.lib.stride_tricks.as_strided(array[..., None].view(np.uint8), (reach,), (1,))

    rows, columns, terms = matrices.rows, matrices.columns, matrices.terms
    operands = view(a, A, rows, terms), view(b, B, terms, columns), bias
    dk.matmul(*operands, out=view(out, OUT, rows, columns), **options, algorithm="reference")
    return out


@given(random_cases())
def test_the_loops_cover_the_product(case):
    check(case.but(packed=False), by_loops)


def test_a_batch_that_shares_its_weights_is_one_matrix():
    matrices = problem_of(ones(3, 4, 5, 6), ones(6, 7)).matrices
    assert (matrices.batch, matrices.rows.size, matrices.products) == ((), 60, 1)


def test_the_result_is_in_c_order_whatever_the_operands_are():
    assert dk.matmul(ones(4, 3, 2).T, ones(5, 4).T, algorithm="reference").flags.c_contiguous


def test_samples_are_rows_of_the_result():
    a, b = np.random.default_rng(0).random((2, 2, 300, 300))
    expectation = sampling.matmul(problem_of(a, b), (a, b, None, None), None, 0.001)
    assert expectation.values.shape == (2, sampling.FEWEST_ROWS, 300)
    assert expectation.judge(a @ b, 1e-12).fault is None


def test_command_line():
    problem = problem_of(ones(2, 3), ones(4, 3).T, ones(4), activation="relu")
    assert problem.command_line() == "matmul --input 2,3 --weight 3,4 --activation relu --transposed-weight --bias"


SQUARE = ones(3, 3)
REFUSED = {
    "a must have at least one dimension": {"a": ones()},
    "has 3 columns, but b of shape .* has 4 rows": {"b": ones(4, 3)},
    "do not broadcast": {"a": ones(2, 3, 3), "b": ones(4, 3, 3)},
    "a has type int8": {"a": ones(3, 3, dtype=np.int8)},
    "b has type float64, but a has type float32": {"b": ones(3, 3, dtype=np.float64)},
    "bias has type float16": {"bias": ones(3, dtype=np.float16)},
    r"bias must have shape \(3,\)": {"bias": ones(3, 3)},
    r"out must have shape \(3, 3\)": {"out": ones(3)},
    "a comes from dk.pack": {"a": dk.pack(SQUARE)},
    "b must be an array": {"b": None},
    "out overlaps a": {"out": SQUARE},
    "needs out=": {"blend": (1, 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(message):
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.matmul(**{"a": SQUARE, "b": ones(3, 3)} | REFUSED[message], algorithm="reference")
