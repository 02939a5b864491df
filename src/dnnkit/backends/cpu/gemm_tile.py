"""The register tile of a matrix product: some rows of inputs against a panel of packed weights.

Each step broadcasts one input of each row against a few vectors of weights. With 6 rows and 4 vectors, 10 loads feed
24 multiply-adds, so the multipliers bound its speed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.instructions import dot_bfloat16, dot_bytes, dot_words
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import BFLOAT16, INT16, DType
from dnnkit.core.integers import ceil_div

Sums = Sequence[Sequence[Variable]]  # for each row


def operand_type(target: Target, dtype: DType) -> DType:
    """The type in which the target multiplies `dtype` fastest. Without a dot product of bytes, words keep it exact."""
    if dtype.is_integer:
        return target.byte_dot or INT16
    return dtype if dtype == BFLOAT16 and target.bfloat16_dot else dtype.accumulator


def multiply_add(b: Builder, operand: DType, total: Value, x: Value, w: Value) -> Value:
    if operand == operand.accumulator:
        return b.fma(x, w, total)
    return {BFLOAT16: dot_bfloat16, INT16: dot_words}.get(operand, dot_bytes)(b, total, x, w)


class Tile(Protocol):
    """How inputs meet weights in registers."""

    @property
    def operand(self) -> DType:
        """The type of both in memory."""

    @property
    def step_inputs(self) -> int:
        """The input channels of a group that one step consumes."""

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        """For floats: what a step reads, from a vector of output channels for each of its inputs."""

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        """The sums of one row."""

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        """The panel is `vectors` wide, though the sums may be fewer."""

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        """The output channels of one row, in order."""

    def step_cycles(self, rows: int, vectors: int) -> float: ...


class BroadcastTile(NamedTuple):
    """An operand narrower than its sums goes through a dot-product instruction, several inputs to a step."""

    operand: DType

    @property
    def step_inputs(self) -> int:
        return self.operand.accumulator.size // self.operand.size

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        if self.operand != BFLOAT16:
            return list(weights)
        even, odd = (b.reinterpret(w, w.type.integer) for w in weights)
        return [even >> 16 | odd]

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [b.variable(value) for value in initial]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        self.multiply(b, sums, inputs, [b.load(type, weights + v * b.target.vector_bytes) for v in range(len(sums[0]))])

    def multiply(self, b: Builder, sums: Sums, inputs: Sequence[Value], panel: Sequence[Value]) -> None:
        """A step whose weights are in registers already."""
        type = floats.sum_type(b, self.operand)
        for row, address in zip(sums, inputs):
            x = b.broadcast(b.load(type.times(0), address), type.lanes)
            for total, w in zip(row, panel):
                total.set(multiply_add(b, self.operand, total.get(), x, w))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [total.get() for total in sums]

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Two multiply-adds and two loads a cycle, and 4 cycles from one use of a sum to the next."""
        return max(rows * vectors / 2, 4.0) + (rows + vectors) / 16


class DotTile(NamedTuple):
    """For outputs too few to fill a vector. The lanes run along the inputs instead, and are added up at the end."""

    operand: DType
    step_inputs: int  # a whole vector
    outputs: int

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return [b.vector([b.lane(row, output) for row in weights]) for output in range(self.outputs)]

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        lanes = self.step_inputs
        return [b.variable(b.shuffle(initial[0], [output] + [lanes] * (lanes - 1))) for output in range(self.outputs)]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        panel = [b.load(type, weights + output * b.target.vector_bytes) for output in range(self.outputs)]
        for row, address in zip(sums, inputs):
            x = b.load(type, address, again=True)
            for total, w in zip(row, panel):
                total.set(b.settled(b.fma(x, w, total.get())))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        """Each round adds neighbouring lanes, and so packs two vectors into one."""
        lanes, parts = self.step_inputs, [total.get() for total in sums]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
            parts = [
                b.shuffle(x, range(0, 2 * lanes, 2), y) + b.shuffle(x, range(1, 2 * lanes, 2), y) for x, y in pairs
            ]
        return parts

    def step_cycles(self, rows: int, vectors: int) -> float:
        return max(rows * self.outputs / 2, rows, 4.0) + self.outputs / 2


def most_rows(target: Target, vectors: int) -> int:
    """The sums, one step's weights and one input share the vector registers. Each row's address takes another kind."""
    return min((target.registers - vectors - 1) // vectors, 10 if vectors == 1 else 8)


def tile_count(count: Value, rows: int) -> Value:
    return (count + (rows - 1)) // rows


def row_tiles(b: Builder, count: Value, rows: int) -> Iterator[tuple[Value, int]]:
    """The first row and the height of each tile. Some are one row short, so that the last has nothing to waste.

    Only where `count` is too small for that does the last tile reach past it.
    """
    tall_rows = b.at_least(count - tile_count(count, rows) * (rows - 1), 0) * rows
    with b.loop(tall_rows, rows) as first:
        yield first, rows
    with b.loop(count - tall_rows, rows - 1) as first:
        yield first + tall_rows, rows - 1


def tile_cycles(tile: Tile, count: int, rows: int, vectors: int) -> float:
    """Of one step, for all the tiles of `row_tiles`."""
    tiles = ceil_div(count, rows)
    tall = max(count - tiles * (rows - 1), 0)
    return tall * tile.step_cycles(rows, vectors) + (tiles - tall) * tile.step_cycles(rows - 1, vectors)


def _with_earlier(b: Builder, totals: Sequence[Value], slots: Sequence[Value], any_earlier: Value) -> list[Value]:
    running = [b.variable(total) for total in totals]
    with b.when(any_earlier):
        for total, slot in zip(running, slots):
            total.set(total.get() + b.load(totals[0].type, slot))
    return [total.get() for total in running]


def keep_sums(b: Builder, totals: Sequence[Value], slots: Sequence[Value], any_earlier: Value | None) -> None:
    """Add the totals of one segment of a sum to `slots`. Without `any_earlier`, it is known to be the first."""
    for total, slot in zip(totals if any_earlier is None else _with_earlier(b, totals, slots, any_earlier), slots):
        b.store(total, slot)


def whole_sums(
    b: Builder, totals: Sequence[Value], slots: Sequence[Value], any_earlier: Value, is_last: Value
) -> Iterator[list[Value]]:
    """Likewise, but the sums of the last segment go to the body instead."""
    running = _with_earlier(b, totals, slots, any_earlier)
    for last in b.either(is_last):
        if last:
            yield running
        else:
            keep_sums(b, running, slots, None)


class Stream(NamedTuple):
    """Memory that will be needed soon."""

    start: Value
    nbytes: Index


class Lookahead:
    """Fetches two streams at an even pace, a line of each in every turn of a loop, while the tiles multiply.

    Otherwise the first tile to meet some data would wait for it, and the others leave the memory idle.
    """

    def __init__(self, b: Builder, streams: tuple[Stream, Stream], turns: Value) -> None:
        self._b = b
        self._streams = [(b.variable(start), (turns + nbytes - 1) // turns) for start, nbytes in streams]

    def fetch(self) -> None:
        for at, pace in self._streams:
            self._b.prefetch(at.get())
            at.set(at.get() + pace)
