"""The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), on vectors of channels.

Along one axis, the window and the output tile are polynomials, known by their values at a few points and at infinity.
F(2x2) takes 0 and +-1. F(4x4) takes 0, +-P and +-Q, where 5/8 and 3/2 lose far fewer digits than the usual 1 and 2.
"""

from collections.abc import Callable, Iterator, Sequence

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value

P, Q = 0.625, 1.5

Square = Sequence[Sequence[Value]]
Results = Iterator[tuple[int, int, Value]]  # row, column and value


def _both_axes(along: Callable[[Sequence[Value]], list[Value]], square: Square) -> Results:
    for x, column in enumerate(zip(*map(along, square))):
        for y, value in enumerate(along(column)):
            yield y, x, value


def weights(b: Builder, side: int, window: Square) -> Results:
    def along(g: Sequence[Value]) -> list[Value]:
        if side == 2:
            even, odd = (g[0] + g[2]) * 0.5, g[1] * 0.5
            return [-g[0], even + odd, even - odd, g[2]]
        values = [g[0] * (1 / (P * Q) ** 2)]
        for point, other in ((P, Q), (Q, P)):
            scale = 1 / (2 * point**2 * (point**2 - other**2))
            even = b.fma(g[2], scale * point**2, g[0] * scale)
            values += [b.fma(g[1], scale * point, even), b.fma(g[1], -scale * point, even)]
        return [*values, g[2]]

    return _both_axes(along, window)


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
