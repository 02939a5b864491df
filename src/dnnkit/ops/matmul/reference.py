"""The matrix product in plain NumPy and float64: the definition that every kernel is tested against."""

import numpy as np

from dnnkit.ops.matmul.problem import MatmulProblem


def matmul(
    problem: MatmulProblem, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None, out: np.ndarray | None = None
) -> np.ndarray:
    """`out` holds the old values that a blend reads; it is not written."""
    with np.errstate(all="ignore"):
        total = np.asarray(a.astype(np.float64) @ b.astype(np.float64))
        if bias is not None:
            total = total + (bias if b.ndim > 1 else bias[0]).astype(np.float64)
        return np.asarray(problem.epilogue.reference(total, out))
