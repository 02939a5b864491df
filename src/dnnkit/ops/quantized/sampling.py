"""What the integer products should give, at as much of their result as is affordable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.core.dtypes import FLOAT32
from dnnkit.dispatch.verify import Expectation, affordable, sample_positions
from dnnkit.ops.codes import tolerated_steps
from dnnkit.ops.conv.sampling import at_pixels
from dnnkit.ops.quantized import matmul_reference, reference
from dnnkit.ops.quantized.matmul_problem import QuantizedMatmulProblem
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem


def conv(problem: QuantizedProblem, arrays: Sequence[Any], quantization: Quantization, effort: float) -> Expectation:
    x, w, bias, residual, _ = arrays

    def solve(pixels: np.ndarray) -> np.ndarray:
        return reference.conv_at(problem, pixels, x, w, bias, residual, quantization)

    return replace(at_pixels(problem, problem.out.shape, solve, effort), tolerance=_tolerance(problem))


def matmul(
    problem: QuantizedMatmulProblem, arrays: Sequence[Any], quantization: Quantization, effort: float
) -> Expectation:
    """Some rows of every matrix."""
    a, b, bias, residual, _ = arrays
    index: tuple[Any, ...] = (...,)
    if a.ndim > 1 and problem.operations:
        (rows,) = sample_positions(a.shape[-2:-1], affordable(problem.operations // a.shape[-2], effort), effort)
        index = (..., rows, slice(None)) if b.ndim > 1 else (..., rows)
        a, residual = a[..., rows, :], None if residual is None else residual[index]
        problem = replace(
            problem, out=replace(problem.out, shape=np.broadcast_to(False, problem.out.shape)[index].shape)
        )
    expected = matmul_reference.matmul(problem, a, b, bias, residual, None, quantization)
    return Expectation(index, expected, tolerance=_tolerance(problem.conv))


def _tolerance(problem: QuantizedProblem) -> float:
    if problem.out.dtype.is_integer:
        return tolerated_steps(problem.epilogue.activation)
    return max(problem.out.dtype.tolerance, FLOAT32.tolerance)
