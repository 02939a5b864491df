"""What a pooling should give on some planes of a large array, and indices to test a gradient with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, expect_on_slices, sample_slices
from dnnkit.ops.pool import reference
from dnnkit.ops.pool.problem import PoolProblem

_COST_OF_A_CELL = 20 * COST_OF_A_MOVE
_DISTINCT_PLANES = 67  # of indices; a prime, so that no stride is a multiple of it


def expect(problem: PoolProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    if problem.backward or problem.mode == "avg":
        solve = getattr(reference, problem.name.removeprefix("adaptive_"))
        growth = max(problem.out.size // max(arrays[0].size, 1), 1)
        return expect_on_slices(solve, problem, arrays, (0, 1), _COST_OF_A_CELL * growth, effort)
    index = sample_slices(problem.image.shape, (0, 1), affordable(_COST_OF_A_CELL, effort))
    x, out = arrays
    values, indices = reference.maxima(problem, x[index], None if out is None else out[index])
    return Expectation(index, values, {name: Expectation(index, indices) for name in problem.results})


def indices(problem: PoolProblem, random: Any) -> np.ndarray:
    """A random cell of each window."""
    batch, channels, *outputs = problem.pooled.shape
    shape = (min(batch * channels, _DISTINCT_PLANES), *outputs)
    flat, empty = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for axis, windows in enumerate(problem.axes, 1):
        first, count = (each.reshape(-1, *[1] * (len(shape) - 1 - axis)) for each in windows.spans())
        flat = flat * windows.size + first + random.integers(np.maximum(count, 1), size=shape) * windows.axis.dilation
        empty |= count == 0
    planes = np.arange(batch * channels).reshape(batch, channels) % _DISTINCT_PLANES
    return np.where(empty, -1, flat)[planes]
