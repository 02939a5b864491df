"""Integer convolution in plain NumPy: the definition that every kernel matches bit for bit."""

import numpy as np

from dnnkit.ops.codes import to_codes
from dnnkit.ops.conv.reference import by_taps, channels_at, whole_result
from dnnkit.ops.quantized.problem import SATURATING_RUN, Quantization, QuantizedProblem


def conv(
    problem: QuantizedProblem,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    out: np.ndarray | None,
    quantization: Quantization,
) -> np.ndarray:
    return whole_result(problem, lambda pixels: conv_at(problem, pixels, x, w, bias, residual, quantization))


def conv_at(
    problem: QuantizedProblem,
    pixels: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    residual: np.ndarray | None,
    quantization: Quantization,
) -> np.ndarray:
    """Every channel of some output pixels, as [pixel, K]. `pixels` is [1 + spatial rank, count]: image, position."""
    sums = _sums(problem, pixels, x, w, quantization)
    if not problem.requantizes:
        return sums
    with np.errstate(all="ignore"):
        return _requantize(
            problem, sums, bias, None if residual is None else channels_at(residual, pixels), quantization
        )


def _sums(problem: QuantizedProblem, pixels: np.ndarray, x: np.ndarray, w: np.ndarray, q: Quantization) -> np.ndarray:
    """In float64, where integers of this size are exact."""
    inputs, weights = zip(*by_taps(problem, pixels, x, w, pad_value=q.x_zero_point))
    patches, matrix = np.concatenate(inputs, axis=2), np.concatenate(weights, axis=1)
    sums = (patches - q.x_zero_point) @ (matrix - q.w_zero_points.reshape(problem.groups, 1, -1))
    if problem.accumulate == "int16":
        bound = 1 << (problem.w.outlier_bits or 8) - 1
        dense = np.where((matrix >= -bound) & (matrix < bound), matrix, 0)
        sums += _saturating_product(patches, dense) - patches @ dense
    return np.concatenate(sums, axis=1).astype(np.int64)


def _saturating_product(patches: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Each pair of neighbouring products saturates to 16 bits, and so does the running sum of the pairs."""
    total, terms = 0 * (patches @ matrix), matrix.shape[1]
    for start in range(0, terms, SATURATING_RUN):
        running = np.zeros_like(total)
        for k in range(start, min(start + SATURATING_RUN, terms), 2):
            pair = np.clip(patches[:, :, k : k + 2] @ matrix[:, k : k + 2], -32768, 32767)
            running = np.clip(running + pair, -32768, 32767)
        total += running
    return total


def _requantize(
    problem: QuantizedProblem, sums: np.ndarray, bias: np.ndarray | None, residual: np.ndarray | None, q: Quantization
) -> np.ndarray:
    """Every product and every sum is rounded to float32."""
    single, activation = np.float32, problem.epilogue.activation
    if bias is None or bias.dtype == np.int32:
        biased = (sums if bias is None else sums + bias).astype(single)
    else:
        biased = sums.astype(single) + bias / q.sum_scales
    if problem.rounds_once:
        scaled = biased * q.multipliers
        return to_codes(np.fmax(scaled, 0) if activation.name == "relu" else scaled, q.y_zero_point, problem.out.dtype)

    real = biased * q.sum_scales
    if residual is not None:
        real = real + (residual - q.residual_zero_point).astype(single) * single(q.residual_scale)
    scaled = activation.reference(real).astype(single) * single(q.inverse_y_scale)
    return to_codes(scaled, q.y_zero_point, problem.out.dtype) if problem.out.dtype.is_integer else scaled
