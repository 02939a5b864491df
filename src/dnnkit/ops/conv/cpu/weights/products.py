"""The register tile of the weights' gradient: for each pixel, some outputs of dy times some vectors of x.

An output is broadcast, or in a bundle, each group's is spread over the lanes of that group's inputs. With 6 rows and 4
columns, 10 loads feed 24 multiply-adds, so the multipliers bound the speed.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Variable
from dnnkit.backends.cpu.gemm_tile import keep_sums, multiply_add
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.ops.conv.cpu.group_tile import spread
from dnnkit.ops.conv.cpu.weights.parts import Part


class Operands(NamedTuple):
    """Both are in scratch, in the type of the sums, with a vector's room after them."""

    pixels: Callable[[list[Index]], Value]  # how many, for a register tile of these columns
    dy: Value
    dy_stride: int  # from pixel to pixel
    x: Callable[[Index], Value]  # where a column is, for the first pixel and bundle
    x_offset: Callable[[Value], Index]  # of a pixel


class Products(NamedTuple):
    """The sums are [bundle][output][column]. A column is a vector of inputs at one tap."""

    part: Part
    columns: int
    paired: bool = False  # whether a lane holds two bfloat16

    @property
    def row_bytes(self) -> int:
        return odd_lines(self.columns * self.part.layer.target.vector_bytes)

    @property
    def nbytes(self) -> int:
        return self.part.bundles * self.part.outputs * self.row_bytes

    @property
    def tile(self) -> tuple[int, int]:
        return self._best[1]

    @property
    def cycles(self) -> float:
        """For one pixel."""
        return self.part.bundles * self._best[0]

    @property
    def tiles(self) -> int:
        """The whole ones."""
        rows, columns = self.tile
        return self.part.bundles * (self.part.outputs // rows) * (self.columns // columns)

    @property
    def turn(self) -> int:
        """The pixels in one turn of a whole tile's loop. A small tile would spend as long on the loop as in it."""
        return 2 if math.prod(self.tile) <= 16 <= self.tiles and self.part.bundle_groups == 1 else 1

    def turns(self, b: KernelBuilder, pixels: Value) -> Value:
        return b.at_least(pixels // self.turn, 1) * self.tiles

    @property
    def _best(self) -> tuple[float, tuple[int, int]]:
        shuffles = self.part.bundle_groups > 1 and self.part.inputs * self.part.outputs > 1
        return _best_tile(self.part.layer.target.registers, self.part.outputs, self.columns, shuffles)

    def row(self, sums: Value, bundle: Value, output: Index) -> Value:
        return sums + (bundle * self.part.outputs + output) * self.row_bytes

    def emit(
        self, b: KernelBuilder, operands: Operands, sums: Value, any_earlier: Value, fetch: Callable[[], None]
    ) -> None:
        """`fetch` is called in each of the `turns`."""
        part, layer, size = self.part, self.part.layer, self.part.layer.dtype.accumulator.size
        type, (most_rows, most_columns) = floats.sum_type(b, layer.dtype), self.tile
        with b.loop(part.bundles) as bundle:
            dy = operands.dy + bundle * (part.bundle_groups * part.outputs * size)
            for first_column, columns in b.pieces(self.columns, most_columns):
                offset = bundle * (part.bundle_groups * part.inputs * size)
                own = [first_column + column for column in range(columns)]
                starts, pixels = [operands.x(column) + offset for column in own], operands.pixels(own)
                # A shuffle's order must be known while generating.
                for first_row, rows in b.pieces(part.outputs, most_rows, unroll=16 if part.bundle_groups > 1 else 1):
                    cells = list(itertools.product(range(rows), range(columns)))
                    corner = self.row(sums, bundle, first_row) + first_column * layer.target.vector_bytes
                    slots = [corner + (row * self.row_bytes + c * layer.target.vector_bytes) for row, c in cells]
                    for slot in slots:
                        b.prefetch(slot)
                    totals = {cell: b.variable(b.constant(type, 0)) for cell in cells}
                    step = functools.partial(self._step, b, operands, totals, dy, first_row, starts)
                    done = b.index(0)
                    if (rows, columns) == self.tile:
                        done = pixels - pixels % self.turn
                        with b.loop(done, self.turn) as first:
                            for later in range(self.turn):
                                step(first + later)
                            fetch()
                    if (rows, columns) != self.tile or self.turn > 1:
                        with b.loop(pixels - done) as pixel:
                            step(done + pixel)
                    keep_sums(b, [totals[cell].get() for cell in cells], slots, any_earlier)

    def _step(
        self,
        b: KernelBuilder,
        operands: Operands,
        totals: dict[tuple[int, int], Variable],
        dy: Value,
        first_row: Index,
        columns: list[Value],
        pixel: Value,
    ) -> None:
        dtype, at, moved = self.part.layer.dtype, dy + pixel * operands.dy_stride, operands.x_offset(pixel)
        gradient = functools.cache(lambda row: self._dy(b, at, first_row + row))
        input = functools.cache(lambda column: b.load(floats.sum_type(b, dtype), columns[column] + moved))
        # The fewer of the two kinds stay in registers while the others pass.
        by_rows = len(columns) ** 2 <= len(totals)
        for row, column in totals if by_rows else sorted(totals, key=lambda cell: cell[1]):
            total = totals[row, column]
            total.set(
                multiply_add(b, dtype if self.paired else dtype.accumulator, total.get(), gradient(row), input(column))
            )

    def _dy(self, b: KernelBuilder, pixel: Value, output: Index) -> Value:
        part, dtype = self.part, self.part.layer.dtype
        type = floats.sum_type(b, dtype)
        if part.bundle_groups == 1:
            return b.broadcast(b.load(type.times(0), pixel + output * dtype.accumulator.size), type.lanes)
        assert isinstance(output, int)
        return spread(b, b.load(type, pixel), part.inputs, part.outputs, output)


@functools.lru_cache(maxsize=1024)
def _best_tile(registers: int, outputs: int, columns: int, shuffles: bool) -> tuple[float, tuple[int, int]]:
    """Its cycles for a pixel, and its rows and columns. A shuffle's order takes a register."""

    def step(rows: int, vectors: int) -> float:
        return max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows * (1 + 4 * shuffles) + 2 * vectors + 8) / 16

    def cycles(rows: int, vectors: int) -> float:
        heights = (outputs // rows, rows), (outputs % rows > 0, outputs % rows)
        widths = (columns // vectors, vectors), (columns % vectors > 0, columns % vectors)
        return sum(m * n * step(height, width) for (m, height), (n, width) in itertools.product(heights, widths))

    return min(
        (cycles(rows, vectors), (rows, vectors))
        for rows, vectors in itertools.product(range(1, min(outputs, 16) + 1), range(1, min(columns, 9) + 1))
        if rows * (vectors + shuffles) + min(rows, vectors) + 1 <= registers
    )
