"""What the CPU's forward kernels keep for the backward ones."""

from dnnkit.ops.rnn.problem import RnnProblem


def reserve_bytes(problem: RnnProblem) -> int:
    return 0
