"""Which windows each rank computes along the split axis, and from which cells.

A window belongs to the rank that holds its centre, or the cell before the centre of an even one. So a layer that keeps
the volume's size keeps every shard's, and two layers of one stride with centred windows split their results alike.

A rank's windows fall into pieces. The interior reads the shard alone, where it lies. The edges, which are thin, read
copies that join the halos to the shard's outermost cells.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.integers import ceil_div
from dnnkit.ops.pool.windows import Windows


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive windows that one call of a primitive computes."""

    outputs: range  # in this rank's result
    cells: range  # counted from the shard's first; those outside the shard are in the halos
    padding: tuple[int, int]  # around those cells; negative crops
    window: int
    blank: bool = False  # whether the windows lie wholly in the padding, which `cells` then stand for


@dataclass(frozen=True, slots=True)
class Share:
    """One rank's part of a layer. Each pair is (before, after)."""

    outputs: int
    interior: Piece | None
    edges: tuple[Piece, ...]
    halos: tuple[int, int]  # the cells that it reads beyond its shard
    neighbours: tuple[int | None, int | None]  # who holds those; None if they are padding, made from its own cells
    lent: tuple[int, int]  # its own outermost cells that the neighbours read
    padding_mode: str


@functools.lru_cache(maxsize=1024)
def share_of(rank: int, thicknesses: tuple[int, ...], windows: Windows, padding_mode: str) -> Share:
    """It checks every rank's halos, so that all ranks refuse alike."""
    partition = _Partition(thicknesses, windows, padding_mode)
    for each in range(len(thicknesses)):
        partition.check(each)
    return partition.share(rank)


class _Partition:
    def __init__(self, thicknesses: tuple[int, ...], windows: Windows, padding_mode: str) -> None:
        self.thicknesses, self.axis, self.padding_mode = thicknesses, windows.axis, padding_mode
        axis = self.axis
        if padding_mode != "zeros" and min(axis.before, axis.after) < 0:
            raise InvalidArgument(
                f"padding_mode={padding_mode!r} cannot go with padding {(axis.before, axis.after)}, which crops,"
                " on the split axis"
            )
        self.starts = [0, *accumulate(thicknesses)]
        centre = (axis.extent - 1) // 2 - axis.before
        inner = [min(max(ceil_div(start - centre, axis.stride), 0), windows.output) for start in self.starts[1:-1]]
        self.outputs = [range(first, stop) for first, stop in pairwise([0, *inner, windows.output])]

    def neighbours(self, rank: int) -> tuple[int | None, int | None]:
        count = len(self.thicknesses)
        if self.padding_mode == "circular":
            return (rank - 1) % count, (rank + 1) % count
        return rank - 1 if rank else None, rank + 1 if rank + 1 < count else None

    def taps(self, output: int) -> int:
        """Those within the padding, which the last window of ceil_mode hangs over."""
        axis = self.axis
        return min(axis.window, ceil_div(axis.before + axis.size + axis.after - output * axis.stride, axis.dilation))

    def span(self, rank: int, outputs: range) -> range:
        """From the first tap of those windows to the last, counted from the rank's first cell."""
        axis, origin = self.axis, self.axis.before + self.starts[rank]
        ends = (output * axis.stride + (self.taps(output) - 1) * axis.dilation + 1 for output in outputs[-2:])
        return range(outputs[0] * axis.stride - origin, max(ends) - origin)

    def halos(self, rank: int) -> tuple[int, int]:
        if not self.outputs[rank]:
            return 0, 0
        span = self.span(rank, self.outputs[rank])
        before, after = (
            0 if neighbour is None and self.padding_mode == "zeros" else max(reach, 0)
            for neighbour, reach in zip(self.neighbours(rank), (-span.start, span.stop - self.thicknesses[rank]))
        )
        return before, after

    def check(self, rank: int) -> None:
        for neighbour, halo in zip(self.neighbours(rank), self.halos(rank)):
            if neighbour is not None:
                holder, needed, use = neighbour, halo, f"rank {rank} reads {halo}"
            else:
                holder, needed = rank, halo and (halo + 1 if self.padding_mode == "reflect" else 1)
                use = f"padding_mode={self.padding_mode!r} reads {needed}"
            if self.thicknesses[holder] < needed:
                raise InvalidArgument(
                    f"the shard of rank {holder} is thinner than its halo: {use} of its cells, and it has"
                    f" {self.thicknesses[holder]}. The shards have {self.thicknesses} cells, and the window spans"
                    f" {self.axis.extent}; use fewer ranks, or split another dimension"
                )

    def share(self, rank: int) -> Share:
        axis, own, halos, neighbours = self.axis, self.outputs[rank], self.halos(rank), self.neighbours(rank)
        first = ceil_div(self.starts[rank] + axis.before, axis.stride) if halos[0] else own.start
        stop = (self.starts[rank + 1] + axis.before - axis.extent) // axis.stride + 1 if halos[1] else own.stop
        inside = range(max(first, own.start), min(stop, own.stop, axis.output))
        cuts = {own.start, own.stop, axis.output, *((inside.start, inside.stop) if inside else ())}
        interior, edges = None, []
        for outputs in (range(*pair) for pair in pairwise(sorted(c for c in cuts if own.start <= c <= own.stop))):
            piece = self.piece(rank, outputs, whole_shard=outputs == inside)
            if outputs == inside and not piece.blank:
                interior = piece
            else:
                edges.append(piece)
        before, after = (0 if each is None else self.halos(each)[1 - side] for side, each in enumerate(neighbours))
        return Share(len(own), interior, tuple(edges), halos, neighbours, (before, after), self.padding_mode)

    def piece(self, rank: int, outputs: range, *, whole_shard: bool) -> Piece:
        span, thickness, (before, after) = self.span(rank, outputs), self.thicknesses[rank], self.halos(rank)
        placed = range(outputs.start - self.outputs[rank].start, outputs.stop - self.outputs[rank].start)
        cells, taps = range(max(span.start, -before), min(span.stop, thickness + after)), self.taps(outputs[0])
        if not cells:
            return Piece(placed, span, (0, 0), taps, blank=True)
        cells = range(thickness) if whole_shard else cells
        return Piece(placed, cells, (cells.start - span.start, span.stop - cells.stop), taps)
