"""What batch norm should give, on as many whole channels as are affordable."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_indices
from dnnkit.ops.batch_norm import reference
from dnnkit.ops.batch_norm.problem import LIKE_X, BatchNormProblem, Numbers

_COST_OF_AN_ELEMENT = 10 * COST_OF_A_MOVE
_ROUNDING_DECIDES = ("mask", "mean_low")


def expect(problem: BatchNormProblem, arrays: Sequence[Any], numbers: Numbers, effort: float) -> Expectation:
    index, of_channels = some_channels(problem.x.shape, problem.axes, effort)

    def part_of(role: str) -> tuple[Any, ...]:
        return index if role in LIKE_X else of_channels

    given = {
        role: array for role, array in zip(problem.slots, arrays) if array is not None and role != problem.out_role
    }
    inputs = {role: array[part_of(role)] for role, array in given.items() if role != "mask"}
    if "mask" in given:
        bits = reference.bit_numbers(problem, index)
        inputs["mask"] = given["mask"][bits // 8] >> bits % 8 & 1
    solved = reference.solve(problem, inputs, numbers)
    written = solved.keys() & {*problem.result_roles, *given} - set(_ROUNDING_DECIDES)

    def terms(role: str) -> float:
        """Against the batch's own statistics, those of a dy that is the same everywhere cancel to nothing."""
        if "dy" not in inputs or not problem.measures:
            return 0
        factor = np.expand_dims(solved["inv_std"] * inputs.get("scale", 1), problem.axes) if role == "dx" else 1
        return float(np.linalg.norm(inputs["dy"].astype(np.float64) * factor))

    others = {role: Expectation(part_of(role), solved[role], least_norm=terms(role)) for role in written}
    steps = 1 if problem.out.dtype.is_integer else None
    return Expectation(part_of(problem.out_role), solved[problem.out_role], others, steps, terms(problem.out_role))


def some_channels(
    shape: tuple[int, ...], reduced: tuple[int, ...], effort: float
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """As an index into x, and into an array with a value for each channel."""
    kept = [d for d in range(len(shape)) if d not in reduced]
    if not kept or math.prod(shape) <= affordable(_COST_OF_AN_ELEMENT, effort):
        return (...,), (...,)
    size = shape[axis := max(kept, key=shape.__getitem__)]
    chosen = sample_indices(size, affordable(_COST_OF_AN_ELEMENT * math.prod(shape) // size, effort))
    return (*[slice(None)] * axis, chosen), (*[slice(None)] * kept.index(axis), chosen)
