"""What a recurrent network should give, on as many whole sequences as are affordable."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import Expectation, affordable, sample_indices
from dnnkit.ops.rnn import reference
from dnnkit.ops.rnn.problem import Numbers, RnnBackwardProblem, RnnProblem

FEWEST_SEQUENCES = 4


def temper(problem: RnnProblem | RnnBackwardProblem, name: str, values: np.ndarray) -> None:
    """Scale an array's normal values so that gates neither saturate nor amplify a rounding from step to step.

    A sum that rounds across ReLU's kink changes a gradient by far more than a rounding. So there the inputs alone
    settle each unit's sign.
    """
    if not values.size or name == "reserve":
        return
    kinked = isinstance(problem, RnnBackwardProblem) and problem.forward.cell == "relu"
    wide = values.astype(np.float64)
    wide /= np.sqrt(np.mean(wide**2)) or 1
    if name.startswith("w_ih") and kinked:
        wide = (0.5 + np.abs(wide)) * (-1) ** np.arange(len(wide))[:, None] * 2 / wide.shape[1]
    elif name.startswith("w_"):
        wide *= (0.05 if kinked else 0.7) / wide.shape[1] ** 0.5
    elif name.startswith(("b_", "peepholes")):
        wide *= 0.02 if kinked else 0.3
    values[...] = 0.5 + np.abs(wide) if kinked and name == "x" else wide


def forward(problem: RnnProblem, arrays: Sequence[Any], numbers: Numbers, effort: float) -> Expectation:
    count = max(FEWEST_SEQUENCES, affordable(problem.operations // max(problem.batch, 1), effort))
    some = sample_indices(problem.batch, count)
    written, index = reference.forward(problem, arrays, numbers, some), (slice(None), some)
    tolerance = _tolerance(problem)
    states = {
        each.name: Expectation(index, written[each.slot], tolerance=tolerance)
        for each in (problem.h, problem.c)
        if each
    }
    return Expectation(index[problem.batch_first :], written[problem.y.slot], states)


def backward(problem: RnnBackwardProblem, arrays: Sequence[Any], numbers: Numbers, effort: float) -> Expectation:
    """All of it, since every sequence adds to the weights' gradients."""
    written, tolerance = reference.backward(problem, arrays, numbers), _tolerance(problem.forward)
    others = {
        name: Expectation((...,), written[slot], tolerance=tolerance)
        for slot, name in enumerate(problem.results, problem.dx.slot + 1)
    }
    return Expectation((...,), written[problem.dx.slot], others)


def _tolerance(problem: RnnProblem) -> float | None:
    """Float32 states beside a 16-bit x are no more exact than the factors that made them."""
    return problem.dtype.tolerance if problem.state_dtype != problem.dtype else None
