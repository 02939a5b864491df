"""What a recurrent network should give, on as many whole sequences as are affordable."""

from collections.abc import Sequence
from typing import Any

from dnnkit.dispatch.verify import Expectation, affordable, sample_indices
from dnnkit.ops.rnn import reference
from dnnkit.ops.rnn.problem import Numbers, RnnBackwardProblem, RnnProblem

FEWEST_SEQUENCES = 4


def forward(problem: RnnProblem, arrays: Sequence[Any], numbers: Numbers, effort: float) -> Expectation:
    count = max(FEWEST_SEQUENCES, affordable(problem.operations // max(problem.batch, 1), effort))
    some = sample_indices(problem.batch, count)
    written, index = reference.forward(problem, arrays, numbers, some), (slice(None), some)
    # Float32 states beside a 16-bit x are no more exact than the factors that made them.
    tolerance = problem.dtype.tolerance if problem.state_dtype != problem.dtype else None
    states = {
        each.name: Expectation(index, written[each.slot], tolerance=tolerance)
        for each in (problem.h, problem.c)
        if each
    }
    return Expectation(index[problem.batch_first :], written[problem.y.slot], states)


def backward(problem: RnnBackwardProblem, arrays: Sequence[Any], numbers: Numbers, effort: float) -> Expectation:
    """All of it, since every sequence adds to the weights' gradients."""
    written, network = reference.backward(problem, arrays, numbers), problem.forward
    tolerance = network.dtype.tolerance if network.state_dtype != network.dtype else None
    others = {
        name: Expectation((...,), written[slot], tolerance=tolerance)
        for slot, name in enumerate(problem.results, problem.dx.slot + 1)
    }
    return Expectation((...,), written[problem.dx.slot], others)
