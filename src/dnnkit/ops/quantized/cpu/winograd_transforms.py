"""Winograd's F(2, 3) down and F(4, 3) across, in integers: 24 products for 8 outputs, instead of 72.

The weights' transforms are taken 2 and 24 times, which clears their fractions. Transformed codes then fit 16 bits, and
every later step is exact modulo 2**32. Dividing 48 out again costs four bits, so a sum must fit the other 28.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dnnkit.backends.cpu.values import Value

HEIGHT, WIDTH = 2, 4  # of an output tile
ROWS, COLUMNS = HEIGHT + 2, WIDTH + 2  # of its inputs, and of its points
POINTS = ROWS * COLUMNS
MOST_INPUTS = 2**27 // (9 * 255 * 128)

_DOWN = (2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)
_ACROSS = (6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)
_THIRD = pow(3, -1, 2**32)

Line = Sequence[Value]


def weights(windows: np.ndarray) -> np.ndarray:
    """From [output, tap, input] to [output, point, input]. float32 holds them exactly, and multiplies faster."""
    return (np.kron(_DOWN, _ACROSS).astype(np.float32) @ windows.astype(np.float32)).astype(np.int16)


def inputs(cells: Sequence[Line]) -> list[Value]:
    def down(d: Line) -> Line:
        return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]

    def across(d: Line) -> Line:
        even, odd, wide_even, wide_odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
        first, last = (d[0] - d[2] << 2) + wide_even, d[5] - d[3] - (wide_odd << 2)
        return first, even + odd, even - odd, wide_even + (wide_odd << 1), wide_even - (wide_odd << 1), last

    return _both_axes(down, across, cells)


def outputs(products: Sequence[Line]) -> list[Value]:
    def down(m: Line) -> Line:
        return m[0] + m[1] + m[2], m[1] - m[2] - m[3]

    def across(m: Line) -> Line:
        even, odd, wide_even, wide_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        return m[0] + even + wide_even, odd + (wide_odd << 1), even + (wide_even << 2), odd + (wide_odd << 3) + m[5]

    return [each.builder.signed_shift(each * _THIRD, 4) for each in _both_axes(down, across, products)]


def _both_axes(down: Callable[[Line], Line], across: Callable[[Line], Line], rows: Sequence[Line]) -> list[Value]:
    """Row after row."""
    return [value for row in zip(*map(down, zip(*rows))) for value in across(row)]
