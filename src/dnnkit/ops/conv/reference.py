"""Convolution in plain NumPy and float64: the definition that every kernel is tested against."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dnnkit.ops.conv.problem import ConvProblem

_BLOCK = 2**16  # elements that are gathered at once, unless one tap has more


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
        for inputs, weights in by_taps(problem, pixels, x, w):
            total += inputs @ weights
        result = np.concatenate(total, axis=1)
        if bias is not None:
            result = result + bias.astype(np.float64)
        if residual is not None:
            result = result + channels_at(residual, pixels)
        old = channels_at(out, pixels) if out is not None and problem.epilogue.beta else None
        return problem.epilogue.reference(result, old)


def by_taps(
    problem: ConvProblem, pixels: np.ndarray, x: np.ndarray, w: np.ndarray, pad_value: float = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For some taps at a time, what they read as [group, pixel, term], and their weights as [group, term, output].

    The terms are a group's inputs under one tap after another.
    """
    (image, *position), groups, by_place = pixels[:, :, None], problem.groups, np.moveaxis(w, (0, 1), (-2, -1))
    at_once = max(_BLOCK // (len(image) * problem.in_channels + w.shape[0] * w.shape[1]), 1)
    for first in range(0, problem.taps, at_once):
        taps = np.unravel_index(np.arange(first, min(first + at_once, problem.taps)), w.shape[2:])
        cells = [
            axis.source(p * axis.stride + t * axis.dilation - axis.before, problem.padding_mode)
            for axis, p, t in zip(problem.axes, position, taps)
        ]
        inside, count = np.all([cell >= 0 for cell in cells], axis=0), len(taps[0])
        inputs = np.where(inside[..., None], channels_at(x, [image, *cells]), pad_value)
        inputs = inputs.reshape(len(image), count, groups, problem.group_inputs).transpose(2, 0, 1, 3)
        weights = by_place[taps].astype(np.float64).reshape(count, groups, problem.group_outputs, -1)
        terms = count * problem.group_inputs
        yield inputs.reshape(groups, len(image), terms), weights.transpose(1, 0, 3, 2).reshape(groups, terms, -1)


def channels_at(array: np.ndarray, pixels: Iterable[np.ndarray]) -> np.ndarray:
    return np.moveaxis(array, 1, -1)[*pixels].astype(np.float64)


def whole_result(problem: ConvProblem, at: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """From a function that gives every channel of some pixels."""
    pixels = (problem.batch, *problem.out.shape[2:])
    rows = at(np.indices(pixels).reshape(len(pixels), -1))
    return np.moveaxis(rows.reshape(*pixels, problem.out_channels), -1, 1)
