"""The gradients of convolution in plain NumPy and float64. `out` holds the old values that a blend reads."""

import itertools
from collections.abc import Iterator

import numpy as np

from dnnkit.core.geometry import Axis
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem, DataGradientProblem, WeightGradientProblem
from dnnkit.ops.conv.reference import channels_at


def data_gradient(problem: DataGradientProblem, *arrays: np.ndarray | None) -> np.ndarray:
    """Takes dy, w, bias, residual and out."""
    batch, channels, *image = problem.out.shape
    pixels = np.indices((batch, *image)).reshape(1 + len(image), -1)
    rows = data_gradient_at(problem, pixels, *arrays)  # type: ignore[arg-type]
    return np.moveaxis(rows.reshape(batch, *image, channels), -1, 1)


def data_gradient_at(
    problem: DataGradientProblem,
    pixels: np.ndarray,
    dy: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    residual: None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Every channel of some pixels of dx, as [pixel, C]. `pixels` is [1 + spatial rank, count]: image, position."""
    forward, (image, *position) = problem.forward, pixels
    groups, outputs, inputs = forward.groups, forward.group_outputs, forward.group_inputs
    total, by_place = np.zeros((groups, len(image), inputs)), np.moveaxis(w, (0, 1), (-2, -1))
    with np.errstate(all="ignore"):
        for uses in itertools.product(*(list(_readers(axis, forward.padding_mode)) for axis in forward.axes)):
            readers = [reader[cells] for (_, reader), cells in zip(uses, position)]
            read = np.all([each >= 0 for each in readers], axis=0)
            gradients = channels_at(dy, [each[read] for each in (image, *readers)]).reshape(-1, groups, outputs)
            weights = by_place[tuple(tap for tap, _ in uses)].astype(np.float64).reshape(groups, outputs, inputs)
            total[:, read] += gradients.swapaxes(0, 1) @ weights
        result = np.concatenate(total, axis=1) + (0 if bias is None else bias.astype(np.float64))
        old = channels_at(out, pixels) if out is not None and problem.epilogue.beta else None
        return problem.epilogue.reference(result, old)


def _readers(axis: Axis, mode: str) -> Iterator[tuple[int, np.ndarray]]:
    """A tap, and for each cell an output that reads it there, or -1. A tap repeats if padding gives a cell several."""
    for tap in range(axis.window):
        cells = axis.source(np.arange(axis.output) * axis.stride + tap * axis.dilation - axis.before, mode)
        left = np.flatnonzero(cells >= 0)
        while left.size:
            reader = np.full(axis.size, -1)
            reader[cells[left]] = left
            yield tap, reader
            left = left[reader[cells[left]] != left]


def weight_gradient(
    problem: WeightGradientProblem, dy: np.ndarray, x: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    forward = problem.forward
    channels = np.arange(forward.groups), np.arange(forward.group_outputs), np.arange(forward.group_inputs)
    return weight_gradient_at(problem, channels, dy, x, out).reshape(problem.out.shape)


def weight_gradient_at(
    problem: WeightGradientProblem,
    channels: tuple[np.ndarray, np.ndarray, np.ndarray],
    dy: np.ndarray,
    x: np.ndarray,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """For some groups, and some outputs and inputs counted within a group, as [group, output, input, *window]."""
    forward, (groups, outputs, inputs) = problem.forward, channels
    rows = groups[:, None] * forward.group_outputs + outputs
    gradients = np.moveaxis(dy, 1, 0)[rows].astype(np.float64).reshape(*rows.shape, -1)
    padded = np.moveaxis(x, 1, 0)[groups[:, None] * forward.group_inputs + inputs].astype(np.float64)
    axes = list(forward.axes)
    for index, axis in enumerate(forward.axes, 3):
        if (length := (axis.output - 1) * axis.stride + axis.extent) <= axis.window * axis.output:
            read = np.arange(length)
        else:  # Most of it is never read, so each tap's cells go side by side instead.
            read = np.add.outer(np.arange(axis.window) * axis.dilation, np.arange(axis.output) * axis.stride).ravel()
            axes[index - 3] = Axis(len(read), axis.window, dilation=axis.output)
        cells = axis.source(read - axis.before, forward.padding_mode)
        padded = padded.take(cells, index)
        np.moveaxis(padded, index, 0)[cells < 0] = 0

    total = np.empty((*rows.shape, len(inputs), *problem.out.shape[2:]))
    with np.errstate(all="ignore"):
        for tap in np.ndindex(problem.out.shape[2:]):
            met = [
                slice(t * axis.dilation, t * axis.dilation + (axis.output - 1) * axis.stride + 1, axis.stride)
                for t, axis in zip(tap, axes)
            ]
            total[..., *tap] = gradients @ padded[..., *met].reshape(len(groups), len(inputs), -1).swapaxes(1, 2)
        old = out[rows[..., None], inputs].astype(np.float64) if out is not None and problem.epilogue.beta else None
        return problem.epilogue.reference(total, old)


def bias_gradient(problem: BiasGradientProblem, dy: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    with np.errstate(all="ignore"):
        total = dy.astype(np.float64).sum(axis=(0, *range(2, dy.ndim)))
        return problem.epilogue.reference(total, out.astype(np.float64) if out is not None else None)
