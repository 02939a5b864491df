"""Conversions in plain NumPy: the definition that every kernel matches bit for bit, but for the payload of a NaN."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.core.dtypes import BOOLEAN, DType
from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, expect_on_slices
from dnnkit.ops.copy.problem import CopyProblem


def copy(problem: CopyProblem, x: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    source, target = problem.x.dtype, problem.out.dtype
    with np.errstate(all="ignore"):
        if source == target:
            return x
        if target == BOOLEAN:
            return np.asarray(x != 0)
        if target.is_integer and not source.is_integer:
            return _saturated(x.astype(np.float64), target)
        return (_rounded_to_odd(x.astype(np.float64)) if target.size == 2 else x).astype(target.numpy)


def _saturated(x: np.ndarray, dtype: DType) -> np.ndarray:
    lowest, highest = dtype.limits
    too_high = x >= float(highest + 1)  # which, unlike the highest int64, is a float
    fitting = np.where(too_high | np.isnan(x), 0, np.maximum(x, lowest))
    return np.where(too_high, highest, fitting.astype(dtype.numpy))


def _rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """A float32 whose last bit says whether anything was cut off, so that rounding it again equals rounding once."""
    nearest = x.astype(np.float32)
    return np.asarray(nearest.view(np.int32) - (np.abs(nearest) > np.abs(x)) | (nearest != x)).view(np.float32)


def expect(problem: CopyProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    every_dimension = range(len(problem.x.shape))
    return replace(expect_on_slices(copy, problem, arrays, every_dimension, COST_OF_A_MOVE, effort), tolerance=0)
