"""The register tile of a matrix product: some rows of inputs against a panel of packed weights.

Each step broadcasts one input of each row against a few vectors of weights. With 6 rows and 4 vectors, 10 loads feed
24 multiply-adds, so the multipliers bound its speed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import BFLOAT16, DType

Sums = Sequence[Sequence[Variable]]  # for each row


class Tile(Protocol):
    """How inputs meet weights in registers."""

    @property
    def operand(self) -> DType:
        """The type of both in memory."""

    @property
    def step_inputs(self) -> int:
        """The input channels of a group that one step consumes."""

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        """What a step reads, from a vector of output channels for each of its inputs."""

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        """The sums of one row."""

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        """The panel is `vectors` wide, though the sums may be fewer."""

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        """The output channels of one row, in order."""

    def step_cycles(self, rows: int, vectors: int) -> float: ...


class BroadcastTile(NamedTuple):
    """With a bfloat16 operand, a step takes two inputs through the dot-product instruction."""

    operand: DType

    @property
    def step_inputs(self) -> int:
        return 2 if self.operand == BFLOAT16 else 1

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        if self.operand != BFLOAT16:
            return list(weights)
        even, odd = (b.reinterpret(w, w.type.integer) for w in weights)
        return [even >> 16 | odd]

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [b.variable(value) for value in initial]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        panel = [b.load(type, weights + v * b.target.vector_bytes) for v in range(len(sums[0]))]
        for row, address in zip(sums, inputs):
            x = b.broadcast(b.load(type.times(0), address), type.lanes)
            for total, w in zip(row, panel):
                total.set(b.dot_bfloat16(total.get(), x, w) if self.operand == BFLOAT16 else b.fma(x, w, total.get()))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [total.get() for total in sums]

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Two multiply-adds and two loads a cycle, and 4 cycles from one use of a sum to the next."""
        return max(rows * vectors / 2, 4.0) + (rows + vectors) / 16


def most_rows(target: Target, vectors: int) -> int:
    """The sums, one step's weights and one input share the vector registers. Each row's address takes another kind."""
    return min((target.registers - vectors - 1) // vectors, 10 if vectors == 1 else 8)


def row_tiles(b: Builder, count: Value, rows: int) -> Iterator[tuple[Value, int]]:
    """The first row and the height of each tile. Some are one row short, so that the last has nothing to waste.

    Only where `count` is too small for that does the last tile reach past it.
    """
    tiles = (count + (rows - 1)) // rows
    tall_rows = b.at_least(count - tiles * (rows - 1), 0) * rows
    with b.loop(tall_rows, rows) as first:
        yield first, rows
    with b.loop(count - tall_rows, rows - 1) as first:
        yield first + tall_rows, rows - 1


def tile_cycles(tile: Tile, count: int, rows: int, vectors: int) -> float:
    """Of one step, for all the tiles of `row_tiles`."""
    tiles = -(-count // rows)
    tall = max(count - tiles * (rows - 1), 0)
    return tall * tile.step_cycles(rows, vectors) + (tiles - tall) * tile.step_cycles(rows - 1, vectors)


class NextPanel:
    """Fetches the weights that come next, a little in every step, while each tile in turn uses those at hand.

    Otherwise the first tile to meet a panel would wait on memory, and the others leave it idle.
    """

    def __init__(self, b: Builder, start: Value, step_bytes: int, count: Value, rows: int) -> None:
        tiles = (count + (rows - 1)) // rows
        self._b, self._at = b, b.variable(start)
        self._share: Index = b.at_most((tiles + (step_bytes - 1)) // tiles, 128 if step_bytes > 128 else 64)
        self._lines = 2 if step_bytes > 128 else 1

    def fetch(self) -> None:
        for line in range(self._lines):
            self._b.prefetch(self._at.get() + 64 * line)
        self._at.set(self._at.get() + self._share)
