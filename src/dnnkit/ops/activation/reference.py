"""Activations and their gradients in plain NumPy, and what they should give on a sample of a large array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, expect_on_slices
from dnnkit.ops.activation.problem import ActivationProblem


def activate(problem: ActivationProblem, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    x = x.astype(np.float64)
    return problem.epilogue.reference(x if problem.propagate_nan else np.where(np.isnan(x), 0, x), out)


def activate_backward(problem: ActivationProblem, dy: np.ndarray, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    activation, x = problem.activation, x.astype(np.float64)
    if problem.from_output:
        slope = activation.slope_from_output(x)
    else:
        slope = activation.slope(x, power_floor=problem.epilogue.power_floor)
    with np.errstate(invalid="ignore"):
        dx = np.where((slope == 0) & activation.has_flats, 0, dy.astype(np.float64) * slope)
    return problem.epilogue.blend(dx, out)


def expect(problem: ActivationProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    solve = activate_backward if problem.dy else activate
    return expect_on_slices(solve, problem, arrays, range(len(problem.x.shape)), 20 * COST_OF_A_MOVE, effort)
