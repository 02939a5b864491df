"""Dropout in plain NumPy, and what it should give on a sample of a large array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_slices
from dnnkit.ops.dropout.generators import GENERATORS
from dnnkit.ops.dropout.problem import Chances, DropoutProblem

_OUT, _DRAWN_MASK = 2, 3  # places among the arrays
_COSTS = {None: 2, "philox": 30, "xorwow": 1000}  # of a sample, in moves


def dropout(problem: DropoutProblem, arrays: Sequence[Any], chances: Chances) -> dict[int, np.ndarray]:
    x, mask = arrays[:2]
    if not problem.draws:
        return {_OUT: masked(problem, x, mask, None, chances)}
    mask = draw_mask(problem, chances)
    return {_OUT: masked(problem, x, mask, None, chances), _DRAWN_MASK: mask}


def masked(problem: DropoutProblem, x: np.ndarray, mask: np.ndarray, out: Any, chances: Chances) -> np.ndarray:
    """It selects, so a dropped infinity gives 0 and not NaN."""
    with np.errstate(all="ignore"):
        return np.where(mask & bool(chances.scale), x.astype(np.float64) * chances.scale, 0)


def draw_mask(problem: DropoutProblem, chances: Chances, index: tuple[Any, ...] = (...,)) -> np.ndarray:
    shape, positions = problem.x.shape, np.broadcast_to(np.uint64(chances.offset), problem.x.shape)[index]
    for cells, stride in zip(np.indices(shape, np.uint64, sparse=True), problem.draw_strides):
        positions = positions + np.broadcast_to(cells * stride, shape)[index]
    draws = GENERATORS[str(problem.generator)](chances.seed, positions.reshape(-1))
    return ((draws >= chances.least_kept) & bool(chances.scale)).reshape(positions.shape)


def expect(problem: DropoutProblem, arrays: Sequence[Any], chances: Chances, effort: float) -> Expectation:
    shape = problem.x.shape
    index = sample_slices(shape, range(len(shape)), affordable(_COSTS[problem.generator] * COST_OF_A_MOVE, effort))
    mask = draw_mask(problem, chances, index) if problem.draws else arrays[1][index]
    others = {"mask": Expectation(index, mask)} if problem.draws else {}
    return Expectation(index, masked(problem, arrays[0][index], mask, None, chances), others)
