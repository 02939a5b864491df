"""What a matrix product should give, at as much of its result as is affordable."""

from collections.abc import Sequence
from typing import Any

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_indices
from dnnkit.ops.matmul import reference
from dnnkit.ops.matmul.problem import MatmulProblem

FEWEST_ROWS = 32


def matmul(problem: MatmulProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    """Some rows of every matrix."""
    a, b, bias, out = arrays
    index: tuple[Any, ...] = (...,)
    if a.ndim > 1 and problem.operations:
        cost = (problem.operations + COST_OF_A_MOVE * (a.size + problem.out.size)) // a.shape[-2]
        rows = sample_indices(a.shape[-2], max(FEWEST_ROWS, affordable(cost, effort)))
        index = (..., rows, slice(None)) if b.ndim > 1 else (..., rows)
        a, out = a[..., rows, :], None if out is None else out[index]
    return Expectation(index, reference.matmul(problem, a, b, bias, out))
