"""The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), on vectors of channels.

Along one axis, the window and the output tile are polynomials, known by their values at a few points and at infinity.
F(2x2) takes 0 and +-1. F(4x4) takes 0, +-P and +-Q, where 5/8 and 3/2 lose far fewer digits than the usual 1 and 2.
A window of one row, as in one dimension, has tiles of one row. The gradient of the weights takes the same points, with
the transforms of the outputs and of the weights transposed.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div

P, Q = 0.625, 1.5
POINTS = {2: (0, 1, -1, math.inf), 4: (0, P, -P, Q, -Q, math.inf)}  # for each side of the output tile

Square = Sequence[Sequence[Value]]
Results = Iterator[tuple[int, int, Value]]  # row, column and value


class Tile(NamedTuple):
    side: int
    height: int  # the side, or 1

    @classmethod
    def of(cls, side: int, window: Sequence[int]) -> Self:
        return cls(side, side if window[1] > 1 else 1)

    @property
    def cells(self) -> tuple[int, int]:
        """The rows and columns of its inputs, and of its points."""
        return self.height + 2 * (self.height > 1), self.side + 2

    @property
    def points(self) -> int:
        return math.prod(self.cells)

    def tiles_in(self, outputs: Sequence[int]) -> int:
        images, depth, rows, columns = outputs
        return images * depth * ceil_div(rows, self.height) * ceil_div(columns, self.side)


def _both_axes(along: Callable[[Sequence[Value]], list[Value]], square: Square) -> Results:
    for x, column in enumerate(zip(*map(along, square))):
        for y, value in enumerate(along(column) if len(square) > 1 else column):
            yield y, x, value


def evaluate(b: Builder, g: Sequence[Value], points: Iterable[float]) -> Iterator[Value]:
    """The polynomial of three taps at each point. At infinity, that is its leading coefficient."""
    for point in points:
        if point in (0, math.inf):
            yield g[2 if point else 0]
        else:
            yield b.fma(g[1], point, b.fma(g[2], point**2, g[0]))


def scale(side: int, point: float) -> float:
    """The denominator of Lagrange's interpolation, which is folded into the weights."""
    return 1 if point == math.inf else 1 / math.prod(point - other for other in POINTS[side][:-1] if other != point)


def _scale_at(side: int, y: int, x: int) -> float:
    return scale(side, POINTS[side][y]) * scale(side, POINTS[side][x])


def weights(b: Builder, side: int, window: Square) -> Results:
    for y, x, value in _both_axes(lambda g: list(evaluate(b, g, POINTS[side])), window):
        yield y, x, value * _scale_at(side, y if len(window) > 1 else -1, x)


def inputs(b: Builder, side: int, tile: Square) -> Results:
    def along(d: Sequence[Value]) -> list[Value]:
        if side == 2:
            return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
        first, last = (b.fma(d[i], (P * Q) ** 2, b.fma(d[i + 2], -P * P - Q * Q, d[i + 4])) for i in (0, 1))
        values = [first]
        for point, other in ((P, Q), (Q, P)):
            even, odd = b.fma(d[2], -(other**2), d[4]), b.fma(d[1], -(other**2), d[3])
            values += [b.fma(odd, point, even), b.fma(odd, -point, even)]
        return [*values, last]

    return _both_axes(along, tile)


def outputs(b: Builder, side: int, products: Square) -> Results:
    def along(m: Sequence[Value]) -> list[Value]:
        if side == 2:
            return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
        even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        return [
            m[0] + even_p + even_q,
            b.fma(odd_p, P, odd_q * Q),
            b.fma(even_p, P**2, even_q * Q**2),
            b.fma(odd_p, P**3, b.fma(odd_q, Q**3, m[5])),
        ]

    return _both_axes(along, products)


def gradients(b: Builder, side: int, tile: Square) -> Results:
    """The transpose of `outputs`: the polynomial of a tile of dy, at each point."""

    def along(d: Sequence[Value]) -> list[Value]:
        if side == 2:
            return [d[0], d[0] + d[1], d[0] - d[1], d[1]]
        values = [d[0]]
        for point in (P, Q):
            even, odd = b.fma(d[2], point**2, d[0]), b.fma(d[3], point**2, d[1])
            values += [b.fma(odd, point, even), b.fma(odd, -point, even)]
        return [*values, d[3]]

    return _both_axes(along, tile)


def window(b: Builder, side: int, sums: Square) -> Results:
    """The transpose of `weights`. A point and its negative have the same scale."""

    def along(m: Sequence[Value]) -> list[Value]:
        first, middle, last = m[0] * scale(side, 0), None, m[-1]
        for index in range(1, side + 1, 2):
            point, even, odd = POINTS[side][index], m[index] + m[index + 1], m[index] - m[index + 1]
            factor = scale(side, point)
            first, last = b.fma(even, factor, first), b.fma(even, factor * point**2, last)
            middle = odd * (factor * point) if middle is None else b.fma(odd, factor * point, middle)
        assert middle is not None
        return [first, middle, last]

    return _both_axes(along, sums)
