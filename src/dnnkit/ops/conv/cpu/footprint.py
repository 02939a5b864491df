"""What it costs to keep weights in a form that is larger than they are."""

from dnnkit.backends.cpu import targets
from dnnkit.ops.conv.problem import ConvProblem

_CYCLES_A_VECTOR = 3.2


def footprint_cycles(problem: ConvProblem, kept_bytes: int) -> float:
    """A layer alone does not show it. In a network the weights come from memory, and crowd out the others."""
    plain_bytes = problem.w.nbytes // problem.dtype.size * problem.dtype.accumulator.size
    vectors = max(kept_bytes - plain_bytes, 0) / targets.current(problem.dtype).vector_bytes
    return problem.w.packed * vectors * _CYCLES_A_VECTOR
