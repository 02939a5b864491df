"""Pooling and its gradients in plain NumPy. A window is a box, so each works on one axis after the other."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.ops.pool.problem import PoolProblem


def max_pool(problem: PoolProblem, arrays: Sequence[Any]) -> dict[int, np.ndarray]:
    """The values to write, by their places among x, out and any indices."""
    return dict(zip(range(1, len(arrays)), maxima(problem, *arrays[:2])))


def maxima(problem: PoolProblem, x: np.ndarray, out: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """With their indices."""
    plane = x.shape[2:]
    values: np.ndarray = x.astype(np.float64)
    if not problem.propagate_nan:
        values = np.where(np.isnan(values), -np.inf, values)
    indices: np.ndarray = np.broadcast_to(np.arange(math.prod(plane)).reshape(plane), x.shape)
    for axis, windows in reversed(list(enumerate(problem.axes, 2))):
        cells = windows.cells()
        values, indices = _taps(values, axis, cells, -np.inf), _taps(indices, axis, cells, -1)
        nans = np.isnan(values)
        last_nan = nans.shape[axis + 1] - 1 - np.flip(nans, axis + 1).argmax(axis + 1, keepdims=True)
        best = np.where(nans.any(axis + 1, keepdims=True), last_nan, values.argmax(axis + 1, keepdims=True))
        values, indices = (np.take_along_axis(each, best, axis + 1).squeeze(axis + 1) for each in (values, indices))
    return problem.epilogue.blend(np.where(indices < 0, problem.pooled.dtype.lowest, values), out), indices


def avg_pool(problem: PoolProblem, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    sums = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        for axis, windows in enumerate(problem.axes, 2):
            sums = _taps(sums, axis, windows.cells(), 0).sum(axis + 1)
    return problem.epilogue.blend(sums / _divisors(problem), out)


def max_pool_backward(problem: PoolProblem, dy: np.ndarray, indices: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    plane = problem.image.shape[2:]
    valid = (indices >= 0) & (indices < math.prod(plane))
    # Not np.unravel_index, which in NumPy 2.4 goes wrong past 8,192 elements if the last dimensions have size 1.
    cells = [indices // math.prod(plane[axis + 1 :]) % size for axis, size in enumerate(plane)]
    for axis, (windows, cell) in enumerate(zip(problem.axes, cells), 2):
        first, count = (each.reshape(-1, *[1] * (dy.ndim - 1 - axis)) for each in windows.spans())
        tap, between = np.divmod(cell - first, windows.axis.dilation)
        valid &= (between == 0) & (tap >= 0) & (tap < count)
    dx = np.zeros((*dy.shape[:2], *plane))
    with np.errstate(invalid="ignore"):
        np.add.at(dx, (*np.nonzero(valid)[:2], *(cell[valid] for cell in cells)), dy[valid].astype(np.float64))
    return problem.epilogue.blend(dx, out)


def avg_pool_backward(problem: PoolProblem, dy: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    shares = dy.astype(np.float64) / _divisors(problem)
    for axis, windows in enumerate(problem.axes, 2):
        cells, along = windows.cells(), np.moveaxis(shares, axis, 0)
        spread = np.zeros((windows.size, *along.shape[1:]))
        with np.errstate(invalid="ignore"):
            np.add.at(spread, cells[cells >= 0], along[np.nonzero(cells >= 0)[0]])
        shares = np.moveaxis(spread, 0, axis)
    return problem.epilogue.blend(shares, out)


def _taps(array: np.ndarray, axis: int, cells: np.ndarray, outside: float) -> np.ndarray:
    """That axis becomes two: the windows, and their taps."""
    return np.where(
        (cells >= 0).reshape(*cells.shape, *[1] * (array.ndim - 1 - axis)), array.take(cells, axis), outside
    )


def _divisors(problem: PoolProblem) -> np.ndarray:
    along_axes = (each.divisors(count_padding=problem.count_padding).astype(np.float64) for each in problem.axes)
    return np.maximum(functools.reduce(np.multiply.outer, along_axes), 1)
