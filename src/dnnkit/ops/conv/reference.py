"""Convolution in plain NumPy and float64: the definition that every kernel is tested against."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dnnkit.ops.conv.problem import ConvProblem


def conv(
    problem: ConvProblem,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The whole result. `out` holds the old values that a blend reads; it is not written."""
    return whole_result(problem, lambda pixels: conv_at(problem, pixels, x, w, bias, residual, out))


def conv_at(
    problem: ConvProblem,
    pixels: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Every channel of some output pixels, as [pixel, K]. `pixels` is [1 + spatial rank, count]: image, position."""
    total = np.zeros((problem.groups, pixels.shape[1], problem.group_outputs))
    with np.errstate(all="ignore"):
        for inputs, weights in by_tap(problem, pixels, x, w):
            total += inputs @ weights
        result = np.concatenate(total, axis=1)
        if bias is not None:
            result = result + bias.astype(np.float64)
        if residual is not None:
            result = result + channels_at(residual, pixels)
        old = channels_at(out, pixels) if out is not None and problem.epilogue.beta else None
        return problem.epilogue.reference(result, old)


def by_tap(
    problem: ConvProblem, pixels: np.ndarray, x: np.ndarray, w: np.ndarray, pad_value: float = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each tap, what it reads for those pixels as [group, pixel, input], and weights as [group, input, output]."""
    (image, *position), by_place = pixels, np.moveaxis(w, (0, 1), (-2, -1))
    for tap in itertools.product(*(range(axis.window) for axis in problem.axes)):
        cells = [
            axis.source(p * axis.stride + t * axis.dilation - axis.before, problem.padding_mode)
            for axis, p, t in zip(problem.axes, position, tap)
        ]
        inside = np.all([cell >= 0 for cell in cells], axis=0)
        inputs = np.where(inside[:, None], channels_at(x, [image, *cells]), pad_value)
        weights = by_place[tap].astype(np.float64).reshape(problem.groups, problem.group_outputs, problem.group_inputs)
        yield inputs.reshape(len(image), problem.groups, problem.group_inputs).swapaxes(0, 1), weights.swapaxes(1, 2)


def channels_at(array: np.ndarray, pixels: Iterable[np.ndarray]) -> np.ndarray:
    return np.moveaxis(array, 1, -1)[*pixels].astype(np.float64)


def whole_result(problem: ConvProblem, at: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """From a function that gives every channel of some pixels."""
    pixels = (problem.batch, *problem.out.shape[2:])
    rows = at(np.indices(pixels).reshape(len(pixels), -1))
    return np.moveaxis(rows.reshape(*pixels, problem.out_channels), -1, 1)
