"""What the conversions should give, at as much of their result as is affordable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_indices
from dnnkit.ops.quantize import reference
from dnnkit.ops.quantize.problem import QuantizeProblem, Scaling


def convert(problem: QuantizeProblem, arrays: Sequence[Any], scaling: Scaling, effort: float) -> Expectation:
    """Some slices across the longest dimension."""
    x, index = arrays[0], (...,)
    if x.ndim and x.size:
        along = int(np.argmax(x.shape))
        chosen = sample_indices(x.shape[along], affordable(COST_OF_A_MOVE * x.size // x.shape[along], effort))
        index = (*[slice(None)] * along, chosen)  # type: ignore[assignment]
        if along == problem.axis:
            scaling = Scaling(*(each[chosen] for each in scaling))
    part, solve = x[index], reference.quantize if problem.quantizes else reference.dequantize
    return Expectation(
        index, solve(replace(problem, x=replace(problem.x, shape=part.shape)), part, None, scaling), tolerance=0
    )
