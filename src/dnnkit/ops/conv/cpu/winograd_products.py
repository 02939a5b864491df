"""The middle of Winograd's algorithm: for each point of the tile, a matrix product over the input channels.

Transformed inputs lie in scratch as [tile][point][tap in depth][channel], and products as [tile][point][channel].
Each stride is an odd number of cache lines, which spreads the rows of a register tile over the cache's sets.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Variable
from dnnkit.backends.cpu.gemm_tile import Lookahead, row_tiles, with_earlier
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.cpu.packing import Packing


class Products(NamedTuple):
    """The weights are transformed ahead, which makes them up to four times as large, or `on_the_fly`.

    That is for images of so few tiles that reading the weights takes longer than using them. A register tile is then
    a few tiles by one row of points, and transforms each window as it passes.
    """

    layer: Layer
    blocking: Blocking
    side: int  # of an output tile
    on_the_fly: bool = False

    @property
    def tile(self) -> transforms.Tile:
        return transforms.Tile.of(self.side, self.layer.window)

    @property
    def points(self) -> int:
        return self.tile.points

    @property
    def depths(self) -> int:
        return self.layer.windows[0].taps

    @property
    def plane_bytes(self) -> int:
        """Of the inputs, for one tile, point and tap in depth."""
        return round_up(self.blocking.slab_inputs, self.layer.lanes) * self.layer.dtype.accumulator.size

    @property
    def input_strides(self) -> tuple[int, int]:
        """From tile to tile, and from point to point."""
        point = odd_lines(self.depths * self.plane_bytes)
        return odd_lines(self.points * point), point

    @property
    def product_strides(self) -> tuple[int, int]:
        return odd_lines(self.points * self.blocking.input_bytes), self.blocking.input_bytes

    @property
    def segment(self) -> int:
        """The input channels that are summed in one run. The transform back magnifies the rounding of a long one.

        On the fly, every row of points reads the same windows, so they must fit the first-level cache.
        """
        return round_up(even_share(self.layer.group_inputs, 64 if self.on_the_fly else 256), self.blocking.turn_inputs)

    @property
    def block_bytes(self) -> int:
        taps = self.layer.taps if self.on_the_fly else self.points * self.depths
        return taps * self.layer.group_inputs * self.blocking.input_bytes

    @property
    def panel_bytes(self) -> int:
        """The weights that all the register tiles use before they move on."""
        return self.segment * self.blocking.input_bytes * (self.layer.taps if self.on_the_fly else 1)

    @property
    def turns(self) -> int:
        """For one block and one register tile's rows."""
        per_input = self.depths * (self.side + 2 if self.on_the_fly else self.points)
        return per_input * self.layer.group_inputs // (1 if self.on_the_fly else self.blocking.turn_inputs)

    def packing(self, w: ArraySpec) -> Packing:
        if self.on_the_fly:
            return Packing.of(w, self.layer, self.blocking, 1)
        return Packing.of(w, self.layer, self.blocking, self.layer.group_inputs, self.side)

    def cycles(self, tiles: int) -> float:
        """For every block of a batch."""
        blocking = self.blocking
        if self.on_the_fly:
            turn = blocking.blocks * ceil_div(tiles, blocking.rows) * (blocking.rows * (self.side + 2) + 12) / 2
            turn *= 1 + 6 / self.segment  # for scaling and keeping its sums
        else:
            turn = costs.block_step(blocking, tiles) * blocking.turn_inputs / blocking.tile.step_inputs
        return max(self.turns * turn, costs.streaming(self.layer, blocking.blocks * self.block_bytes))

    def emit(self, b: KernelBuilder, block: Value, tiles: Value, vectors: int, ahead: Lookahead) -> None:
        inputs = b.scratch("inputs") + self.blocking.input_in_slab(block) * self.layer.dtype.accumulator.size
        weights = b.array(ARRAYS.index("w")) + block * self.block_bytes
        if self.on_the_fly:
            self._from_windows(b, inputs, weights, tiles, ahead)
        else:
            self._from_transformed(b, inputs, weights, tiles, vectors, ahead)

    def _from_transformed(
        self, b: KernelBuilder, inputs: Value, weights: Value, tiles: Value, vectors: int, ahead: Lookahead
    ) -> None:
        layer, tile, input_bytes = self.layer, self.blocking.tile, self.blocking.input_bytes
        nothing = [b.constant(floats.sum_type(b, layer.dtype), -0.0)] * vectors
        for point, depth, part in b.nest([self.points, self.depths, self._segments]):
            panel = weights + ((point * self.depths + depth) * layer.group_inputs + part * self.segment) * input_bytes
            for first, rows in row_tiles(b, tiles, self.blocking.rows):
                sources = self._sources(b, inputs + point * self.input_strides[1], depth, part, first, rows, tiles)
                sums = [tile.start(b, nothing) for _ in range(rows)]
                with b.loop(self._length(b, part), self.blocking.turn_inputs) as input:
                    offset = input * tile.operand.size
                    self.blocking.turn(b, sums, [source + offset for source in sources], panel + input * input_bytes)
                    ahead.fetch()
                self._keep(b, [tile.finish(b, row) for row in sums], first, point, depth + part)

    def _from_windows(self, b: KernelBuilder, inputs: Value, weights: Value, tiles: Value, ahead: Lookahead) -> None:
        layer, rows, points = self.layer, self.blocking.rows, transforms.POINTS[self.side]
        type, size = floats.sum_type(b, layer.dtype), layer.target.vector_bytes
        for part, depth in b.nest([self._segments, self.depths]):
            panel = weights + (part * self.segment * layer.taps + depth * 9) * size
            with b.loop(tiles, rows) as first:
                sources = self._sources(b, inputs, depth, part, first, rows, tiles)
                for y, down in enumerate(points):
                    sums = [[b.variable(b.constant(type, -0.0)) for _ in points] for _ in sources]
                    with b.loop(self._length(b, part)) as input:
                        window, offset = panel + input * (layer.taps * size), input * layer.dtype.accumulator.size
                        columns = ([b.load(type, window + (3 * i + x) * size) for i in range(3)] for x in range(3))
                        row = [next(transforms.evaluate(b, column, [down])) for column in columns]
                        self._step(b, sums, [source + offset for source in sources], row, y * len(points))
                        ahead.fetch()
                    scales = [
                        transforms.scale(self.side, down) * transforms.scale(self.side, point) for point in points
                    ]
                    totals = [[total.get() * scale for total, scale in zip(row, scales)] for row in sums]
                    self._keep(b, totals, first, y * len(points), depth + part)

    def _step(
        self, b: KernelBuilder, sums: list[list[Variable]], sources: list[Value], row: list[Value], first_point: int
    ) -> None:
        for x, w in enumerate(transforms.evaluate(b, row, transforms.POINTS[self.side])):
            for totals, source in zip(sums, sources):
                value = b.load(w.type.times(0), source + (first_point + x) * self.input_strides[1])
                totals[x].set(b.fma(b.broadcast(value, w.type.lanes), w, totals[x].get()))

    @property
    def _segments(self) -> int:
        return ceil_div(self.layer.group_inputs, self.segment)

    def _length(self, b: KernelBuilder, part: Value) -> Index:
        inputs = self.layer.group_inputs
        return b.at_most(inputs - part * self.segment, self.segment) if inputs % self.segment else self.segment

    def _sources(
        self, b: KernelBuilder, inputs: Value, depth: Value, part: Value, first: Value, rows: int, tiles: Value
    ) -> list[Value]:
        """A register tile that reaches past the batch repeats its last tile, into room that is never read."""
        start = inputs + (depth * self.plane_bytes + part * (self.segment * self.layer.dtype.accumulator.size))
        return [start + b.at_most(first + row, tiles - 1) * self.input_strides[0] for row in range(rows)]

    def _keep(self, b: KernelBuilder, totals: list[list[Value]], first: Value, point: Index, earlier: Value) -> None:
        """Each tile's vectors lie side by side, from that point on."""
        (tile_stride, point_stride), size = self.product_strides, self.layer.target.vector_bytes
        start = b.scratch("products") + (first * tile_stride + point * point_stride)
        slots = [start + (row * tile_stride + v * size) for row in range(len(totals)) for v in range(len(totals[0]))]
        values = [total for row in totals for total in row]
        if self.depths * self._segments > 1:
            values = with_earlier(b, values, slots, earlier > 0)
        for value, slot in zip(values, slots):
            b.store(value, slot)
