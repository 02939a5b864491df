"""The matrices of Winograd's algorithm, for any window, stride and dilation.

Along one axis, the window and the tile of outputs are polynomials, known by their values at a few points. So m outputs
of r taps take m + r - 1 multiplications instead of m * r. More points save more, and lose more digits.

A stride splits the taps and the cells into phases, each a convolution of stride 1. They share their points, so their
products are added before the transform back. A phase that is one tap shorter leaves out the last point, infinity.
A dilation only spreads a tile: its outputs lie that far apart, and the tiles interleave.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from dnnkit.backends.cpu.values import Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.integers import ceil_div

Matrix = Sequence[Sequence[float]]
Number = TypeVar("Number", int, Value)

# For each count of points, the eighths that come with both signs. A search found these to lose the fewest digits.
_EIGHTHS = {3: (8,), 4: (8,), 5: (3, 10), 6: (5, 12), 7: (2, 7, 14), 8: (4, 8, 16), 9: (2, 5, 9, 18)}
MOST_POINTS = max(_EIGHTHS)


class Scheme(NamedTuple):
    """A term is a point and a phase, in that order. There are as many as the cells that a tile reads.

    With one output nothing is transformed: there is one point, and each tap is a phase.
    """

    window: Window
    outputs: int

    @property
    def phases(self) -> int:
        return self.window.stride if self.outputs > 1 else self.window.taps

    @property
    def points(self) -> int:
        return self.outputs + ceil_div(self.window.taps, self.phases) - 1

    @property
    def long_phases(self) -> int:
        """They come first, and only they have the last point."""
        return (self.window.taps - 1) % self.phases + 1

    @property
    def terms(self) -> int:
        return (self.outputs - 1) * self.phases + self.window.taps

    @property
    def spacing(self) -> int:
        """From one output of a tile to its next."""
        return self.window.dilation if self.outputs > 1 else 1

    @property
    def lone_taps(self) -> int:
        """The short phases of one tap. Their weight is the same at every point, and so is kept once."""
        return self.phases - self.long_phases if self.window.taps < 2 * self.phases else 0

    @property
    def kept(self) -> int:
        return self.terms - self.lone_taps * (self.points - 2)

    @property
    def kept_terms(self) -> list[int]:
        """Those whose weights are stored, in that order: the lone taps, and then the rest."""
        lone = range(self.phases - self.lone_taps, self.phases)
        return [*lone, *(term for term in range(self.terms) if term % self.phases not in lone)]

    @property
    def growth(self) -> float:
        """By how much it magnifies the rounding errors of a sum of random values, in the phase where that is most."""
        taps = {self.window.taps // self.phases, ceil_div(self.window.taps, self.phases)}
        return max(_growth(self.outputs, self.points, each) for each in taps)

    def tiles_in(self, outputs: int) -> int:
        whole, rest = divmod(outputs, self.outputs * self.spacing)
        return whole * self.spacing + min(rest, self.spacing)

    def first_output(self, tile: Number) -> Number:
        return tile // self.spacing * (self.outputs * self.spacing) + tile % self.spacing

    def of_inputs(self) -> Matrix:
        """For each term, its share of each cell."""
        return [self._spread(term, self._of_phase(term)[0], self.terms) for term in range(self.terms)]

    def of_weights(self) -> Matrix:
        """For each term, its share of each tap."""
        return [self._spread(term, self._of_phase(term)[1], self.window.taps) for term in range(self.terms)]

    def of_products(self) -> Matrix:
        """For each output, its share of each point."""
        finite = [point / 8 for point in _finite(self.points)]
        return [[*(point**power for point in finite), power == self.outputs - 1] for power in range(self.outputs)]

    def _of_phase(self, term: int) -> tuple[list[float], list[float]]:
        point, phase = divmod(term, self.phases)
        taps = len(range(phase, self.window.taps, self.phases))
        cells, weights = _interpolation(self.points, point, taps)
        return ([cell * weights[0] for cell in cells], [1.0]) if taps == 1 else (cells, weights)

    def _spread(self, term: int, shares: list[float], length: int) -> list[float]:
        row = [0.0] * length
        for index, share in enumerate(shares):
            row[term % self.phases + index * self.phases] = share
        return row


class Tile(NamedTuple):
    rows: Scheme
    columns: Scheme

    @property
    def name(self) -> str:
        """F4 stands for four outputs along each axis that has more than one tap."""
        sides = dict.fromkeys(scheme.outputs for scheme in self if scheme.window.taps > 1)
        return "F" + "x".join(map(str, sides))

    @property
    def pixels(self) -> int:
        return self.rows.outputs * self.columns.outputs

    @property
    def points(self) -> int:
        return self.rows.points * self.columns.points

    @property
    def terms(self) -> int:
        return self.rows.terms * self.columns.terms

    @property
    def growth(self) -> float:
        return self.rows.growth * self.columns.growth

    def tiles_in(self, outputs: Sequence[int]) -> int:
        images, depth, rows, columns = outputs
        return images * depth * self.rows.tiles_in(rows) * self.columns.tiles_in(columns)


def transposed(matrix: Matrix) -> Matrix:
    return list(zip(*matrix))


def _finite(points: int) -> list[int]:
    """In eighths, so that the arithmetic on them is exact."""
    return [0] * (1 - points % 2) + [sign * each for each in _EIGHTHS.get(points, ()) for sign in (1, -1)]


def _interpolation(points: int, index: int, taps: int) -> tuple[list[float], list[float]]:
    """Lagrange's polynomial for one point, and the powers of that point over the polynomial's value there."""
    finite = _finite(points)
    others, product = finite[:index] + finite[index + 1 :], [1]
    for other in others:
        product = [lower - other * same for lower, same in zip([0, *product], [*product, 0])]
    cells = [each / 8 ** (len(others) - power) for power, each in enumerate(product)]
    if index == len(finite):
        return cells, [float(tap == taps - 1) for tap in range(taps)]
    value = math.prod(finite[index] - other for other in others) / 8 ** len(others)
    return cells, [(finite[index] / 8) ** tap / value for tap in range(taps)]


@functools.cache
def _growth(outputs: int, points: int, taps: int) -> float:
    shares = transposed(Scheme(Window(points - outputs + 1, 1, 1), outputs).of_products())[: outputs + taps - 1]
    factors = ((share, *_interpolation(points, index, taps)) for index, share in enumerate(shares))
    return math.hypot(*(math.prod(math.hypot(*row) for row in rows) for rows in factors)) / math.sqrt(outputs * taps)
