"""Both conversions in plain NumPy: the definition that every kernel matches bit for bit."""

import numpy as np

from dnnkit.ops.codes import to_codes
from dnnkit.ops.quantize.problem import QuantizeProblem, Scaling


def quantize(problem: QuantizeProblem, x: np.ndarray, out: np.ndarray | None, scaling: Scaling) -> np.ndarray:
    scale, zero_point = _along_axis(problem, scaling)
    with np.errstate(all="ignore"):
        return to_codes(x.astype(scale.dtype) / scale, zero_point, problem.out.dtype)


def dequantize(problem: QuantizeProblem, q: np.ndarray, out: np.ndarray | None, scaling: Scaling) -> np.ndarray:
    """The difference is exact, and is rounded to float32 before the product is."""
    scale, zero_point = _along_axis(problem, scaling)
    with np.errstate(over="ignore"):
        return (q.astype(np.int64) - zero_point).astype(np.float32) * scale


def _along_axis(problem: QuantizeProblem, scaling: Scaling) -> list[np.ndarray]:
    shape = [size if dimension == problem.axis else 1 for dimension, size in enumerate(problem.x.shape)]
    return [each.reshape(shape) for each in scaling]
