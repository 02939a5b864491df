"""LRN and its gradient in plain NumPy, and what they should give on slices of a large array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, expect_on_slices
from dnnkit.ops.lrn.problem import LrnProblem


def lrn(problem: LrnProblem, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    x = x.astype(np.float64)
    with np.errstate(all="ignore"):
        return problem.epilogue.blend(x * _base(problem, x) ** -problem.beta, out)


def lrn_backward(problem: LrnProblem, dy: np.ndarray, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    dy, x = dy.astype(np.float64), x.astype(np.float64)
    with np.errstate(all="ignore"):
        base = _base(problem, x)
        direct = dy * base**-problem.beta
        through_bases = _window_sums(problem, direct * x / base, mirrored=True)
        return problem.epilogue.blend(direct - 2 * problem.scale * problem.beta * x * through_bases, out)


def _base(problem: LrnProblem, x: np.ndarray) -> np.ndarray:
    return problem.k + problem.scale * _window_sums(problem, x * x)


def _window_sums(problem: LrnProblem, terms: np.ndarray, *, mirrored: bool = False) -> np.ndarray:
    """Mirrored, a cell sums over the cells whose windows hold it."""
    for axis in problem.axes if terms.size else ():
        before, after = problem.reach(axis)[:: -1 if mirrored else 1]
        padded = np.pad(terms, [(before, after) if d == axis else (0, 0) for d in range(terms.ndim)])
        terms = np.lib.stride_tricks.sliding_window_view(padded, before + 1 + after, axis).sum(-1)
    return terms


def expect(problem: LrnProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    independent = set(range(len(problem.x.shape))) - set(problem.axes)
    solve = lrn_backward if problem.dy else lrn
    return expect_on_slices(solve, problem, arrays, independent, 20 * COST_OF_A_MOVE, effort)
