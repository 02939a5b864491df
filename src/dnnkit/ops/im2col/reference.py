"""im2col and col2im in plain NumPy: the definitions that every kernel is tested against."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem, Patches

# From N, G, C/G, tap, position to the order in which the columns hold them.
_ARRANGEMENTS = {"gemm": (1, 0, 4, 3, 2), "unfold": (0, 1, 2, 3, 4)}


def im2col(
    problem: Im2colProblem, x: np.ndarray, out: np.ndarray | None = None, pad_value: np.ndarray | float = 0
) -> np.ndarray:
    """The columns, in the type of `x`. `out` is not written."""
    patches = problem.patches
    entries = np.full(_entries_shape(patches), pad_value, x.dtype)
    image = x.reshape(*entries.shape[:3], *(axis.size for axis in patches.axes))
    for tap, positions, cells in _by_tap(patches):
        entries[:, :, :, tap, positions] = image[:, :, :, *cells]
    return entries.transpose(_ARRANGEMENTS[patches.order]).reshape(patches.columns_shape)


def col2im(problem: Col2imProblem, columns: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The image, in float64, which holds the sums of integers exactly. `out` is not written."""
    patches, shape = problem.patches, _entries_shape(problem.patches)
    arrangement = _ARRANGEMENTS[patches.order]
    entries = columns.reshape([shape[index] for index in arrangement]).transpose(np.argsort(arrangement))
    image = np.zeros((*shape[:3], *(axis.size for axis in patches.axes)))
    with np.errstate(all="ignore"):
        for tap, positions, cells in _by_tap(patches):
            image[:, :, :, *cells] += entries[:, :, :, tap, positions].astype(np.float64)
    if problem.dtype.is_integer:
        image = image.clip(*problem.out.dtype.limits)
    return image.reshape(patches.image_shape)


def _entries_shape(patches: Patches) -> tuple[int, ...]:
    return patches.batch, patches.groups, patches.group_channels, patches.taps, patches.positions


def _by_tap(patches: Patches) -> Iterator[tuple[int, np.ndarray, list[Any]]]:
    """Each tap, the positions at which it falls within the image, and the cells there along each axis."""
    axes = patches.axes
    positions = np.indices([axis.output for axis in axes]).reshape(len(axes), -1)
    for number, tap in enumerate(np.ndindex(*(axis.window for axis in axes))):
        cells = [p * axis.stride + t * axis.dilation - axis.before for axis, p, t in zip(axes, positions, tap)]
        inside = np.all([(cell >= 0) & (cell < axis.size) for axis, cell in zip(axes, cells)], axis=0)
        yield number, np.flatnonzero(inside), [cell[inside] for cell in cells]
