"""The middle of Winograd's algorithm: for each point of the tile, a matrix product over its terms and input channels.

Transformed inputs lie in scratch as [tile][term][tap in depth][channel], and products as [tile][point][channel].
Each stride is an odd number of cache lines, which spreads the rows of a register tile over the cache's sets.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Variable
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import Lookahead, keep_sums, row_tiles, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.binding import Weights
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.weight_reader import WeightReader
from dnnkit.ops.conv.cpu.winograd_scheme import Scheme, Tile
from dnnkit.ops.conv.cpu.winograd_weights import TransformedWeights


class Batch(NamedTuple):
    """Where some tiles' transformed inputs lie, and their products for one block."""

    inputs: Value
    products: Value
    tiles: Value


@dataclass(frozen=True)
class Products:
    """Transformed weights are several times as large, so in an image of few tiles moving them can outlast using them.

    They are transformed "ahead"; or "in cache", a segment at a time, which suits weights that are not packed; or
    "on the fly", where a register tile is a few tiles by one row of points, and transforms each window as it passes.
    """

    layer: Layer
    blocking: Blocking
    tile: Tile
    source: WeightReader
    transforming: Literal["ahead", "in cache", "on the fly"] = "ahead"

    @cached_property
    def depths(self) -> int:
        return self.layer.windows[0].taps

    @cached_property
    def plane_bytes(self) -> int:
        """Of the inputs, for one tile, term and tap in depth. A stem's few channels take a part of a vector."""
        channels, lanes = self.blocking.slab_inputs, self.layer.lanes
        unit = min(1 << (channels - 1).bit_length(), lanes) if self.layer.groups == 1 else lanes
        return round_up(channels, unit) * self.layer.dtype.accumulator.size

    @cached_property
    def input_strides(self) -> tuple[int, int]:
        """From tile to tile, and from term to term."""
        held = self.depths * self.plane_bytes
        term = odd_lines(held) if held > CACHE_LINE else held
        return odd_lines(self.tile.terms * term), term

    @cached_property
    def product_strides(self) -> tuple[int, int]:
        """From tile to tile, and from point to point."""
        return odd_lines(self.tile.points * self.blocking.input_bytes), self.blocking.input_bytes

    @cached_property
    def _longest_sum(self) -> int:
        """In registers. Its rounding error grows as the root of its length, and the transform back magnifies that."""
        return 256 if self.tile.growth <= 12 else 128

    @cached_property
    def segment(self) -> int:
        """The input channels that pass through all the points at a time. Weights in the making must stay near."""
        most = self._longest_sum if self.transforming == "ahead" else 64
        return round_up(even_share(self.layer.group_inputs, most), self.blocking.turn_inputs)

    @cached_property
    def _segments(self) -> int:
        return ceil_div(self.layer.group_inputs, self.segment)

    @cached_property
    def sums_whole_points(self) -> bool:
        """Whether a register tile takes all the terms of a point, and all the taps in depth."""
        return self.tile.rows.phases * self.tile.columns.phases * self.depths * self.segment <= self._longest_sum

    @cached_property
    def weights(self) -> TransformedWeights:
        return TransformedWeights(
            self.layer.target, self.blocking._replace(rows=0), self.source, self.tile, self.segment
        )

    @cached_property
    def block_bytes(self) -> int:
        """Of the weights that are read."""
        if self.transforming == "ahead":
            return self.weights.block_bytes
        return self.layer.taps * self.layer.group_inputs * self.blocking.input_bytes

    @cached_property
    def nbytes(self) -> int:
        return self.blocking.blocks * self.block_bytes

    @cached_property
    def lead_bytes(self) -> int:
        """By how much fetching the weights must be ahead of using them."""
        if self.transforming != "ahead":
            return self.segment * self.blocking.input_bytes * self.layer.taps
        in_order = not (self.tile.rows.lone_taps or self.tile.columns.lone_taps) and self.tile.rows.phases == 1
        return max(self.weights.panel_bytes + (0 if in_order else self.weights.row_bytes), 4096)

    @cached_property
    def turns(self) -> int:
        """For one block and one register tile's rows."""
        if self.transforming == "on the fly":
            return self.depths * self.tile.rows.points * self.layer.group_inputs
        return self.depths * self.tile.terms * self.layer.group_inputs // self.blocking.turn_inputs

    def scratch(self, tiles: int) -> dict[str, int]:
        reach = round_up(tiles, self.blocking.rows)
        inputs = reach * self.input_strides[0] + self.layer.target.vector_bytes
        making = (
            self.weights.scratch | {"weights": self.weights.segment_bytes} if self.transforming == "in cache" else {}
        )
        return {"inputs": inputs, "products": reach * self.product_strides[0]} | making

    def packing(self, w: ArraySpec) -> Weights | None:
        if self.transforming == "on the fly":
            return Packing.of(w, self.layer, self.blocking, 1)
        return self.weights if self.transforming == "ahead" else None

    def cycles(self, tiles: int) -> float:
        """For every block of a batch."""
        blocking, streaming = self.blocking, costs.streaming(self.layer, self.nbytes)
        if self.transforming == "on the fly":
            turn = (
                blocking.blocks * ceil_div(tiles, blocking.rows) * (blocking.rows * self.tile.columns.points + 12) / 2
            )
            return max(self.turns * turn * (1 + 6 / self.segment), streaming)  # with scaling and keeping its sums
        multiplying = self.turns * costs.block_step(blocking, tiles) * blocking.turn_inputs / blocking.tile.step_inputs
        sums = self._segments * (self.tile.points if self.sums_whole_points else self.tile.terms * self.depths)
        multiplying += sums * blocking.blocks * tiles * blocking.vectors
        if self.transforming == "in cache":
            return multiplying + self.weights.cycles_in_cache
        return max(multiplying, streaming)

    def clear_overhang(self, b: KernelBuilder, inputs: Value, tiles: Value) -> None:
        """Register tiles reach past a small batch. Leftovers there could be subnormal numbers, which are slow."""
        rows, stride, wide = self.blocking.rows, self.input_strides[0], self.layer.dtype.accumulator
        with b.loop(tile_count(tiles, rows) * (rows - (self.transforming != "on the fly")) - tiles) as extra:
            fill_zeros(b, inputs + (tiles + extra) * stride, wide, stride // wide.size)

    def emit(self, b: KernelBuilder, block: Value, tiles: Value, vectors: int, ahead: Lookahead) -> None:
        w, size = b.array(ARRAYS.index("w")), self.layer.dtype.accumulator.size
        with b.loop(self._segments) as part:
            inputs = b.scratch("inputs") + (self.blocking.input_in_slab(block) + part * self.segment) * size
            if self.transforming == "on the fly":
                self._from_windows(
                    b, inputs, w + (block * self.block_bytes + part * self.lead_bytes), part, tiles, ahead
                )
                return
            if self.transforming == "ahead":
                weights = w + (block * self._segments + part) * self.weights.segment_bytes
            else:
                weights = b.scratch("weights")
                self.weights.emit(b, w, block, part, weights)
            batch = Batch(inputs, b.scratch("products"), tiles)
            for point in b.nest([scheme.points for scheme in self.tile]):
                self.at_point(b, batch, weights, part, point, vectors, lambda panel: ahead)

    def at_point(
        self,
        b: KernelBuilder,
        batch: Batch,
        weights: Value,
        part: Value,
        point: Sequence[Value],
        vectors: int,
        lookahead_from: Callable[[Value], Lookahead],
    ) -> None:
        """One segment's share of the sums. `lookahead_from` is told of each panel of weights as it is begun."""
        blocking, tile, whole = self.blocking, self.blocking.tile, self.sums_whole_points
        nothing = [b.constant(floats.sum_type(b, self.layer.dtype), -0.0)] * vectors
        counts = [*map(_phases_at, (b, b), self.tile, point), self.depths]
        number = point[0] * self.tile.columns.points + point[1]
        for outer in b.nest([] if whole else counts):
            ahead = lookahead_from(weights + self._offsets(b, point, outer or [b.index(0)] * 3)[1])
            for first, rows in row_tiles(b, batch.tiles, blocking.rows):
                starts, sums = self._rows(batch.inputs, first, rows), [tile.start(b, nothing) for _ in range(rows)]
                for inner in b.nest(counts if whole else []):
                    input_offset, weight_offset = self._offsets(b, point, outer or inner)
                    sources, panel = [start + input_offset for start in starts], weights + weight_offset
                    with b.loop(self._length(b, part), blocking.turn_inputs) as input:
                        moved = [each + input * tile.operand.size for each in sources]
                        blocking.turn(b, sums, moved, panel + input * blocking.input_bytes)
                        ahead.fetch()
                earlier = None if whole and self._segments == 1 else sum(outer, part)
                self._keep(b, batch.products, [tile.finish(b, row) for row in sums], first, number, earlier)

    def _offsets(self, b: KernelBuilder, point: Sequence[Value], within: Sequence[Value]) -> tuple[Value, Value]:
        """Of the inputs and of the weights, for a point's phase down, phase along and tap in depth."""
        (rows, columns), weights, depth = self.tile, self.weights, within[2]
        term = (point[0] * rows.phases + within[0]) * columns.terms + point[1] * columns.phases + within[1]
        row, column = map(_kept_term, (b, b), self.tile, point, within)
        panel = column * self.depths + depth
        of_inputs = term * self.input_strides[1] + depth * self.plane_bytes
        return of_inputs, row * weights.row_bytes + panel * weights.panel_bytes

    def _from_windows(
        self, b: KernelBuilder, inputs: Value, weights: Value, part: Value, tiles: Value, ahead: Lookahead
    ) -> None:
        """For 3x3 windows. The weights' scales wait until the sums are done."""
        layer, rows, matrix = self.layer, self.blocking.rows, self.tile.columns.of_weights()
        type, size = floats.sum_type(b, layer.dtype), layer.target.vector_bytes
        scales = [row[0] or 1 for row in matrix]
        powers = [[each / scale for each in row] for row, scale in zip(matrix, scales)]
        with b.loop(self.depths) as depth, b.loop(tiles, rows) as first:
            sources = self._rows(inputs + depth * self.plane_bytes, first, rows)
            for y, down in enumerate(powers):
                sums = [[b.variable(b.constant(type, -0.0)) for _ in powers] for _ in sources]
                with b.loop(self._length(b, part)) as input:
                    window = weights + (input * layer.taps + depth * 9) * size
                    offset = input * layer.dtype.accumulator.size
                    columns = ([b.load(type, window + (3 * i + x) * size) for i in range(3)] for x in range(3))
                    row = [combine(b, [down], column)[0] for column in columns]
                    transformed = (combine(b, [along], row)[0] for along in powers)
                    self._step(b, sums, [source + offset for source in sources], transformed, y * len(powers))
                    ahead.fetch()
                totals = [[total.get() * (scales[y] * scale) for total, scale in zip(row, scales)] for row in sums]
                earlier = depth + part if self.depths * self._segments > 1 else None
                self._keep(b, b.scratch("products"), totals, first, y * len(powers), earlier)

    def _step(
        self, b: KernelBuilder, sums: list[list[Variable]], sources: list[Value], row: Iterator[Value], first_point: int
    ) -> None:
        for x, w in enumerate(row):
            for totals, source in zip(sums, sources):
                value = b.load(w.type.times(0), source + (first_point + x) * self.input_strides[1])
                totals[x].set(b.fma(b.broadcast(value, w.type.lanes), w, totals[x].get()))

    def _length(self, b: KernelBuilder, part: Value) -> Index:
        inputs = self.layer.group_inputs
        return b.at_most(inputs - part * self.segment, self.segment) if inputs % self.segment else self.segment

    def _rows(self, inputs: Value, first: Value, rows: int) -> list[Value]:
        start = inputs + first * self.input_strides[0]
        return [start + row * self.input_strides[0] for row in range(rows)]

    def _keep(
        self, b: KernelBuilder, to: Value, totals: list[list[Value]], first: Value, point: Index, earlier: Value | None
    ) -> None:
        """Each tile's vectors lie side by side, from that point on. `earlier` counts the sums already there."""
        (tile_stride, point_stride), size = self.product_strides, self.layer.target.vector_bytes
        start = to + (first * tile_stride + point * point_stride)
        slots = [start + (row * tile_stride + v * size) for row in range(len(totals)) for v in range(len(totals[0]))]
        keep_sums(b, [total for row in totals for total in row], slots, None if earlier is None else earlier > 0)


def _phases_at(b: KernelBuilder, scheme: Scheme, point: Value) -> Index:
    if scheme.long_phases == scheme.phases:
        return scheme.phases
    return b.select(point < scheme.points - 1, scheme.phases, scheme.long_phases)


def _kept_term(b: KernelBuilder, scheme: Scheme, point: Value, phase: Value) -> Value:
    """Its place among `kept_terms`."""
    others = scheme.phases - scheme.lone_taps
    place = scheme.lone_taps + point * others + phase
    return b.select(phase < others, place, phase - others) if scheme.lone_taps else place
