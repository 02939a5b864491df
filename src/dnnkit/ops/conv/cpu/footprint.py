"""What it costs to keep weights in a form that is larger than they are."""

from dnnkit.ops.conv.problem import ConvProblem

_BYTES_A_CYCLE = 10


def footprint_cycles(problem: ConvProblem, kept_bytes: int) -> float:
    """A layer alone does not show it. In a network the weights come from memory, and crowd out the others."""
    plain_bytes = problem.w.nbytes // problem.dtype.size * problem.dtype.accumulator.size
    return problem.w.packed * max(kept_bytes - plain_bytes, 0) / _BYTES_A_CYCLE
