"""Softmax and its gradient in plain NumPy, and what they should give on some rows of a large array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, expect_on_slices
from dnnkit.ops.softmax.problem import SoftmaxProblem


def softmax(problem: SoftmaxProblem, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """-inf gives 0, even if its whole row is -inf. A row with a NaN or +inf gives NaN throughout."""
    x, axes = x.astype(np.float64), problem.axes
    with np.errstate(all="ignore"):
        highest = np.max(x, axes, keepdims=True, initial=-np.inf)
        shifted = x - np.where(highest == -np.inf, 0, highest)
        # The highest term is 1. Summed with it, the small ones would be lost, and its logarithm would be 0.
        ties = np.maximum(np.sum(shifted == 0, axes, keepdims=True) - 1, 0)
        rest = ties + np.sum(np.where(shifted == 0, 0, np.exp(shifted)), axes, keepdims=True)
        y = shifted - np.log1p(rest) if problem.log else np.exp(shifted) / (1 + rest)
    return problem.epilogue.blend(y, out)


def softmax_backward(problem: SoftmaxProblem, dy: np.ndarray, y: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    dy, y = dy.astype(np.float64), y.astype(np.float64)
    with np.errstate(all="ignore"):
        total = np.sum(dy if problem.log else dy * y, problem.axes, keepdims=True)
        return problem.epilogue.blend(dy - np.exp(y) * total if problem.log else y * (dy - total), out)


def expect(problem: SoftmaxProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    solve = softmax_backward if problem.backward else softmax
    independent = set(range(len(problem.out.shape))) - set(problem.axes)
    return expect_on_slices(solve, problem, arrays, independent, 5 * COST_OF_A_MOVE, effort)


def draw_y(problem: SoftmaxProblem, random: np.random.Generator) -> np.ndarray:
    """Shrunk with the row, as a true result is. A long row's total could otherwise overflow, or cancel to noise."""
    shape = problem.out.shape
    length, y = max(math.prod(shape[axis] for axis in problem.axes), 1), random.standard_normal(shape, np.float32)
    return y - math.log(length) if problem.log else y / math.sqrt(length)
