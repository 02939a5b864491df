"""The tiles that Winograd's algorithm can take for a layer, and the few of them that are worth offering."""

from collections.abc import Callable
from typing import NamedTuple, Self

from dnnkit.backends.cpu.window import Window
from dnnkit.ops.conv.cpu.costs import WORTH_A_KERNEL
from dnnkit.ops.conv.cpu.destination import staged_arrays
from dnnkit.ops.conv.cpu.layer import Layer, output_sizes
from dnnkit.ops.conv.cpu.winograd_scheme import MOST_POINTS, Scheme, Tile
from dnnkit.ops.conv.problem import ConvProblem

_TILES_FOR_A_WEIGHT = 6  # Fetching one from memory takes as long as using it on so many.
_MOST_CELLS = 24  # of a tile along an axis, whose transform is unrolled


class _Costs(NamedTuple):
    """Of a scheme along an axis."""

    scheme: Scheme
    tiles: int
    terms: int
    kept: int
    growth: float

    @classmethod
    def of(cls, scheme: Scheme, outputs: int) -> Self:
        return cls(scheme, scheme.tiles_in(outputs), scheme.terms, scheme.kept, scheme.growth)


def why_not_tiles(problem: ConvProblem) -> str | None:
    layer = Layer.of(problem)
    rows, columns = (_schemes(layer, window) for window in layer.windows[1:])
    if len(rows) * len(columns) > 1:
        return None
    window, stride, dilation = zip(*((axis.window, axis.stride, axis.dilation) for axis in problem.axes))
    if max(dilation[-2:]) > 1 and not _may_dilate(layer):
        return f"needs channels-last arrays for a dilation on the last two spatial axes, got {dilation}"
    return (
        f"needs a window of 3 taps or more on one of the last two spatial axes, with 2 to {MOST_POINTS - 1} for each "
        f"stride, and at most {_MOST_CELLS} on the other; got {window} with a stride of {stride}"
    )


def tiles_to_offer(
    problem: ConvProblem, layer: Layer, most_growth: float, cycles: Callable[[Tile], float]
) -> list[Tile]:
    """F2 and F4 whatever the image's size, so that a choice in the tuning store stays valid; and one faster still."""
    rows, columns = (_schemes(layer, window) for window in layer.windows[1:])
    sides = dict.fromkeys(Tile(rows[:side][-1], columns[:side][-1]) for side in (2, 4))
    smallest = Tile(rows[0], columns[1]) if columns[1:] else Tile(rows[1], columns[0])
    usual = [tile for tile in sides if tile.growth <= most_growth] or [smallest]
    least = min(map(cycles, usual)) - WORTH_A_KERNEL
    others = _likeliest(problem, rows, columns, most_growth) if least > 0 else []
    costed = sorted((cycles(tile), tile) for tile in others if tile not in usual)
    return usual + [tile for estimate, tile in costed[:1] if estimate < least]


def _likeliest(problem: ConvProblem, rows: list[Scheme], columns: list[Scheme], most_growth: float) -> list[Tile]:
    """By the multiplications and the size of the weights alone. Costing every tile in full would delay a first call."""
    images, depth, *sizes = output_sizes(problem)
    down, along = ([_Costs.of(each, size) for each in schemes] for schemes, size in zip((rows, columns), sizes))
    ranked = sorted(
        (max(images * depth * y.tiles * x.tiles, 4) * y.terms * x.terms + _TILES_FOR_A_WEIGHT * y.kept * x.kept, y, x)
        for y in down
        for x in along
        if 1 < y.growth * x.growth <= most_growth
    )
    return [Tile(y.scheme, x.scheme) for _, y, x in ranked[:2]]


def _may_dilate(layer: Layer) -> bool:
    """Other layouts pass through scratch in whole boxes, which interleaving tiles do not fill."""
    return layer.x.interleaved and not staged_arrays(layer)


def _schemes(layer: Layer, window: Window) -> list[Scheme]:
    """By their outputs, from 1."""
    gains = window.taps > max(window.stride, 2) and (window.dilation == 1 or _may_dilate(layer))
    schemes = (Scheme(window, outputs) for outputs in range(1, MOST_POINTS if gains else 2))
    return [scheme for scheme in schemes if scheme.points <= MOST_POINTS and scheme.terms <= _MOST_CELLS]
