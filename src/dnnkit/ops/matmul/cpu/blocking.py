"""Some rows of inputs times a panel of packed weights: the one routine that multiplies, for matmul and for RNNs.

The rows go through convolution's register tile a few at a time, while what comes next is fetched. The multipliers bound
its speed, or with very few rows the cache that holds the weights. Each sum runs over the terms in order, whatever the
tile, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import code, floats
from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, most_rows, operand_type, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import I64, POINTER, VOID, Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import BFLOAT16, DType
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.ops.matmul.cpu.fetching import Fetcher, Wanted

LONGEST_SEGMENT = 512  # terms of a sum; a panel of so many stays in the core's cache
WIDEST = 16  # lanes

_INDEPENDENT_SUMS = 8  # that keep two multipliers busy
_SHARED_CACHE = 16  # the room that weights may expect there, in sizes of the core's own


class Block(NamedTuple):
    """sums = earlier + inputs @ panels. Distances are in bytes, and a pitch leads from one row to the next."""

    inputs: Value
    panel: Value
    earlier: Value
    sums: Value
    next_panel: Value  # which is fetched meanwhile
    soon: Value  # and so is this list of regions
    next_bytes: Index
    soon_regions: Index
    rows: Index
    terms: Index
    panels: Index  # that exist, from `panel` on
    panel_bytes: Index
    input_pitch: Index
    input_step: Index  # from the inputs of one step of the tile to those of the next
    earlier_pitch: Index
    sum_pitch: Index


_POINTERS = Block._fields.index("next_bytes")


class Blocking(NamedTuple):
    target: Target
    operand: DType  # of the inputs
    stored: DType  # of the panels: the same, or a 16-bit type that is widened as it is loaded
    rows: int
    vectors: int  # of a panel
    abreast: int = 1  # panels that a tile of few rows takes at once
    step_lines: int = 1  # of the next panel, that each step of a tile fetches at most

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.width}" + f" by {self.abreast}" * (self.abreast > 1)

    @property
    def tile(self) -> BroadcastTile:
        return BroadcastTile(self.operand)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.operand)

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return self.vectors * self.lanes

    @property
    def span(self) -> int:
        """The columns of a tile."""
        return self.abreast * self.width

    @property
    def fetches(self) -> bool:
        """With very few rows the loads run ahead as far as the memory lets them, and need no help."""
        return self.rows > 3

    @property
    def term_bytes(self) -> int:
        return self.width * self.stored.size

    def looks_ahead(self, rows: int, nbytes: int) -> bool:
        """Whether to fetch the next panel. A lone tile reads cached weights as fast as they come, so it only loses."""
        return rows > self.rows or nbytes > _SHARED_CACHE * self.target.cache_bytes

    def cycles(self, rows: int, terms: int, columns: int, passes: int) -> float:
        """The weights come from outside the core's cache in so many `passes`, unless they fit it."""
        tiles, panels = ceil_div(rows, self.rows), ceil_div(columns, self.span) * self.abreast
        height, taller = divmod(rows, max(tiles, 1))
        step = sum(
            count * self.tile.step_cycles(each, self.vectors * self.abreast)
            for each, count in ((height, tiles - taller), (height + 1, taller))
        )
        nbytes = panels * terms * self.term_bytes
        multiplying = (step * ceil_div(terms, self.tile.step_inputs) + 40 * tiles) * panels / self.abreast
        reading = nbytes * (tiles / 32 + passes / 32 * (nbytes > self.target.cache_bytes))
        return max(multiplying, reading) + min(multiplying, reading) / 16

    def multiply(self, b: KernelBuilder, block: Block) -> None:
        """The routine is compiled apart, once for all the kernels that call it. Their work must be `linked`."""
        b.call(VOID, b.argument("multiply", POINTER), *map(b.index, block))

    def linked(self, work: Work) -> Work:
        routine = code.load(self)
        return work._replace(arguments={**work.arguments, "multiply": routine.functions["multiply"]}, kept=routine)

    def generate(self) -> Module:
        b = Builder(Module(self.target), "multiply", [POINTER] * _POINTERS + [I64] * (len(Block._fields) - _POINTERS))
        self._tiles(b, Block(*b.parameters))
        return b.module

    def _tiles(self, b: Builder, block: Block) -> None:
        """The tiles are as even in height as they can be."""
        rows, steps = b.index(block.rows), tile_count(b.index(block.terms), self.tile.step_inputs)
        tiles, first = tile_count(rows, self.rows), b.variable(0)
        wanted = Wanted(block.next_panel, block.next_bytes, block.soon, block.soon_regions)
        ahead = Fetcher(b, wanted, tiles, steps, self.step_lines)
        with b.loop(tiles) as done:
            height = (rows - first.get() + (tiles - done - 1)) // (tiles - done)
            for each in range(1, self.rows + 1):
                with b.when(height.equals(each)):
                    walk = ahead.steps(done) if self.fetches else _plain_steps(b, steps)
                    self._tile(b, block, [first.get() + row for row in range(each)], walk)
            first.set(first.get() + height)

    def _tile(self, b: Builder, block: Block, rows: list[Value], steps: Iterator[Value]) -> None:
        type, vectors = floats.sum_type(b, self.operand), self.abreast * self.vectors
        inputs = [block.inputs + row * block.input_pitch for row in rows]
        last = b.index(block.panels - 1)  # A panel that is missing repeats it.
        panels = [block.panel + b.at_most(last, index) * block.panel_bytes for index in range(self.abreast)]
        sums = [self.tile.start(b, [b.constant(type, 0)] * vectors) for _ in rows]
        for step in steps:
            offset = step * (self.term_bytes * self.tile.step_inputs)
            weights = [each for panel in panels for each in self._weights(b, panel + offset)]
            self.tile.multiply(b, sums, [each + step * block.input_step for each in inputs], weights)
        for row, own in zip(rows, sums):
            earlier, target = block.earlier + row * block.earlier_pitch, block.sums + row * block.sum_pitch
            for vector, total in enumerate(self.tile.finish(b, own)):
                offset = b.index(vector * self.target.vector_bytes)
                b.store(total + b.load(type, earlier + offset), target + offset)

    def _weights(self, b: Builder, address: Value) -> list[Value]:
        dtype = self.operand.accumulator if self.stored == self.operand else self.stored
        return [floats.load(b, dtype, address + vector * self.lanes * dtype.size) for vector in range(self.vectors)]


def _plain_steps(b: Builder, steps: Value) -> Iterator[Value]:
    with b.loop(steps) as step:
        yield step


def blockings(target: Target, dtype: DType, rows: int) -> Iterator[Blocking]:
    """Those worth a look for so many rows against weights of that type, the widest panels first."""
    operand = operand_type(target, dtype)
    widens_cheaply = dtype.size == 2 and (dtype == BFLOAT16 or target.converts_float16)
    for vectors in (4, 3, 2, 1) if target.registers > 16 else (2, 3, 1):
        height = max(rows, 1)
        abreast = min(ceil_div(_INDEPENDENT_SUMS, height * vectors), 4)
        if height <= 3 and height <= most_rows(target, abreast * vectors) + (height == 1):
            yield Blocking(target, operand, dtype if widens_cheaply else operand, height, vectors, abreast)
        else:
            tallest = most_rows(target, vectors)
            falls_behind = ceil_div(height, tallest) * CACHE_LINE < vectors * target.vector_bytes  # at a line a step
            yield Blocking(target, operand, operand, tallest, vectors, step_lines=1 + falls_behind)


def segment_of(terms: int) -> int:
    """A long sum goes in segments, which also keeps its rounding errors small."""
    return round_up(even_share(max(terms, 1), LONGEST_SEGMENT), WIDEST)
