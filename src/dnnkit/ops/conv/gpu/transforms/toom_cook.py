"""The matrices of Winograd's method along one axis: y = A' ((G w) * (B' x)).

The window and a tile of outputs are polynomials, known by their values at a few points and at infinity.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

Matrix = tuple[tuple[float, ...], ...]

# For each span, which is the number of inputs in a tile. 5/8 and 3/2 lose far fewer digits than the usual 1 and 2.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 0.5, -0.5, 1, -1, 2, -2)}


class Matrices(NamedTuple):
    """Each has a row for each point."""

    inputs: Matrix  # B'
    window: Matrix  # G
    outputs: Matrix  # A


@functools.cache
def matrices(span: int, window: int) -> Matrices:
    points = _POINTS[span]
    others = [[other for other in points if other != point] for point in points]
    inputs = [[*polyfromroots(roots), 0] for roots in others] + [polyfromroots(points)]
    # The denominators of Lagrange's interpolation go with the window, which is transformed least often.
    scales = [*(1 / math.prod(point - other for other in roots) for point, roots in zip(points, others)), 1]
    taps = np.array(scales)[:, None] * _values(points, window)
    return Matrices(*(_matrix(each) for each in (inputs, taps, _values(points, span - window + 1))))


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix))


def _values(points: tuple[float, ...], terms: int) -> np.ndarray:
    """Evaluates a polynomial of so many terms. At infinity, that gives its leading coefficient."""
    return np.array([[point**power for power in range(terms)] for point in points] + [[0] * (terms - 1) + [1]], float)


def _matrix(rows: Any) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)
