"""Resampling in plain NumPy, and what it should give on a sample of a large array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_slices
from dnnkit.ops.resample.problem import ResampleProblem


def resample(
    problem: ResampleProblem, x: np.ndarray, indices: np.ndarray, weights: np.ndarray | None, out: np.ndarray | None
) -> np.ndarray:
    axis, indices = problem.axis, indices.astype(np.int64)
    if not problem.out.size:
        return np.empty(problem.out.shape, x.dtype)
    cells = np.where(indices < 0, indices + x.shape[axis], indices)
    if weights is None:
        return np.take(x, cells, axis, mode="clip")
    total = np.zeros((*x.shape[:axis], len(cells), *x.shape[axis + 1 :]))
    with np.errstate(all="ignore"):
        for tap, factors in zip(cells.T, weights.T.astype(np.float64)):
            total += np.take(x, tap, axis, mode="clip") * factors.reshape(-1, *[1] * (x.ndim - axis - 1))
    return total


def draw_indices(problem: ResampleProblem, random: np.random.Generator) -> np.ndarray:
    """Those of a resize: each output's taps are neighbours, and the outputs pass evenly over the axis."""
    outputs, size = problem.indices.shape[0], problem.x.shape[problem.axis]
    first = np.arange(outputs) * size // max(outputs, 1)
    return np.add.outer(first, np.arange(problem.taps)).reshape(problem.indices.shape)


def expect(problem: ResampleProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    """Whole lines along the axis."""
    x, indices, weights, _ = arrays
    others = [dimension for dimension in range(x.ndim) if dimension != problem.axis]
    index = sample_slices(problem.out.shape, others, affordable(COST_OF_A_MOVE * problem.taps, effort))
    for dimension in others:
        if index[0] is not ... and dimension < len(index):
            x = np.take(x, index[dimension].ravel(), dimension)
    values = resample(problem, x, indices, weights, None)
    return Expectation(index, values, tolerance=0 if weights is None else None)
