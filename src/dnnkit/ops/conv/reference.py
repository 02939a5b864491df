"""Convolution in plain NumPy and float64: the definition that every kernel is tested against."""

import itertools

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
    pixels = (problem.batch, *problem.out.shape[2:])
    rows = conv_at(problem, np.indices(pixels).reshape(len(pixels), -1), x, w, bias, residual, out)
    return np.moveaxis(rows.reshape(*pixels, problem.out_channels), -1, 1)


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
    image, *position = pixels
    count, groups = len(image), problem.groups

    def rows(array: np.ndarray, cells: list[np.ndarray]) -> np.ndarray:
        return np.moveaxis(array, 1, -1)[image, *cells].astype(np.float64)

    by_tap = np.moveaxis(w, (0, 1), (-2, -1))
    total = np.zeros((groups, count, problem.group_outputs))
    with np.errstate(all="ignore"):
        for tap in itertools.product(*(range(axis.window) for axis in problem.axes)):
            cells = [
                axis.source(p * axis.stride + t * axis.dilation - axis.before, problem.padding_mode)
                for axis, p, t in zip(problem.axes, position, tap)
            ]
            inside = np.all([cell >= 0 for cell in cells], axis=0)
            inputs = np.where(inside[:, None], rows(x, cells), 0).reshape(count, groups, problem.group_inputs)
            weights = by_tap[tap].astype(np.float64).reshape(groups, problem.group_outputs, problem.group_inputs)
            total += inputs.transpose(1, 0, 2) @ weights.transpose(0, 2, 1)

        result = total.transpose(1, 0, 2).reshape(count, problem.out_channels)
        if bias is not None:
            result = result + bias.astype(np.float64)
        if residual is not None:
            result = result + rows(residual, position)
        old = rows(out, position) if out is not None and problem.epilogue.beta else None
        return problem.epilogue.reference(result, old)
