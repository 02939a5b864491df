"""The integer matrix product in plain NumPy: the reference convolution, once for each pair of matrices."""

import numpy as np

from dnnkit.ops.quantized.matmul_problem import QuantizedMatmulProblem
from dnnkit.ops.quantized.problem import Quantization
from dnnkit.ops.quantized.reference import conv_at


def matmul(
    problem: QuantizedMatmulProblem,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    out: np.ndarray | None,
    quantization: Quantization,
) -> np.ndarray:
    a, b = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
    batch, rows, columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    if not problem.terms:  # an empty sum is that of one term which is zero
        a, b = np.full((rows, 1), quantization.x_zero_point), np.zeros((1, columns))
    a, b = (np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))

    # Each row is an image of one pixel.
    one_pixel, pixels = (..., *(None for _ in problem.conv.axes)), np.zeros((1 + len(problem.conv.axes), rows), int)
    pixels[0] = np.arange(rows)
    result = np.empty((*batch, rows, columns))
    for index in np.ndindex(batch) if result.size else ():
        added = None if residual is None else residual.reshape(result.shape)[index][one_pixel]
        result[index] = conv_at(
            problem.conv, pixels, a[index][one_pixel], b[index].T[one_pixel], bias, added, quantization
        )
    return result.reshape(problem.out.shape)
