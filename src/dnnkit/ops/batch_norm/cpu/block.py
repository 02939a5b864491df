"""A block of channels inside a kernel: where its elements, its values and its tables lie."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span, partial_span, spans
from dnnkit.backends.cpu.values import BOOL, F64, I8, I16, I64, Index, Type, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.batch_norm.cpu.layer import MOST_LOOPS, Layer
from dnnkit.ops.batch_norm.problem import PER_ELEMENT


class Part(NamedTuple):
    number: Value
    top: Value
    rows: Value
    left: Value
    length: Value  # of its piece of the run


class Table(NamedTuple):
    """Named rows with a value for each channel of the block, in whole vectors."""

    b: KernelBuilder
    start: Value
    type: Type  # of a vector
    pitch: Value
    names: Sequence[str]

    def at(self, name: str, channel: Index) -> Value:
        return self.start + (self.names.index(name) * self.pitch + channel) * (self.type.bits // 8)

    def load(self, name: str, first: Index) -> Value:
        return self.b.load(self.type, self.at(name, first))

    def spread(self, name: str, channel: Index) -> Value:
        """One channel's value, in every lane."""
        return self.b.broadcast(self.b.load(self.type.times(0), self.at(name, channel)), self.type.lanes)

    def store(self, name: str, first: Index, value: Value) -> None:
        self.b.store(self.b.convert(value, value.type.of(self.type)), self.at(name, first))


class Bits(NamedTuple):
    """A row of the mask."""

    start: Value
    offset: Value  # in bits
    in_bytes: bool  # whether that is a multiple of 8, as it always is in the forward pass

    def load(self, b: KernelBuilder, span: Span) -> Value:
        type, first = I8 if span.lanes == 8 else I16, (self.offset >> 3) + (span.first >> 3)
        if self.in_bytes and span.length is None:
            return b.reinterpret(b.load(type, self.start + first), BOOL.times(span.lanes))
        last = (self.offset + span.first + (span.lanes if span.length is None else span.length) - 1) >> 3
        word = b.index(0)
        for byte in range(span.lanes // 8 + (not self.in_bytes)):
            word |= b.convert(b.load(I8, self.start + b.at_most(first + byte, last)), I64) << 8 * byte
        return b.reinterpret(b.convert(word >> (self.offset & 7), type), BOOL.times(span.lanes))

    def store(self, b: KernelBuilder, span: Span, bits: Value) -> None:
        word = b.reinterpret(bits if span.live is None else bits & span.live, I8 if span.lanes == 8 else I16)
        address = self.start + ((self.offset >> 3) + (span.first >> 3))
        if span.length is None or span.lanes == 8:
            b.store(word, address)
        else:
            for two_bytes in b.either(span.length > 8):
                b.store(word if two_bytes else b.convert(word, I8), address)


class Row(NamedTuple):
    """Of each array that is shaped like x."""

    runs: dict[str, Run]
    bits: Bits | None


class Block:
    """It loads the run-time arguments once, because nothing else would take those loads out of the loops."""

    def __init__(self, b: KernelBuilder, layer: Layer, number: Value) -> None:
        self.b, self.layer, self.operands, self.number = b, layer, layer.operands, number
        self.vector = floats.stored_type(layer.arithmetic).times(layer.lanes)
        self.wide, self.pitch = F64.times(layer.lanes), b.argument("tiling.pitch")
        width, channels = b.argument("tiling.block"), b.argument("channels0")
        blocks = (channels + width - 1) // width
        first = number % blocks * width
        self.channels = b.at_most(channels - first, width)

        self._loops = ["channels0", "run", *(f"rows{n}" for n in range(layer.row_loops))]
        self._row_sizes = [b.argument(loop) for loop in self._loops[2:-1]]
        index = [first, *_digits(number // blocks, [b.argument(f"channels{n}") for n in range(1, MOST_LOOPS - 1)])]
        self._starts: dict[str, tuple[Value, Value]] = {}
        self._strides: dict[str, list[Value]] = {}
        for role, operand in layer.operands.items():
            offset = b.index(sum(i * b.argument(f"channels{n}.{role}") for n, i in enumerate(index)))
            self._starts[role] = b.array(operand.slot), offset
            loops = self._loops if role in PER_ELEMENT else self._loops[:1]
            self._strides[role] = [b.argument(f"{loop}.{role}") for loop in loops]

    def part(self, number: Value) -> Part:
        b = self.b
        rows, piece, run = b.argument("tiling.rows"), b.argument("tiling.piece"), b.argument("run")
        if self.layer.across:
            return Part(number, number * rows, b.at_most(b.argument("rows") - number * rows, rows), b.index(0), run)
        column, row = _digits(number, [(run + piece - 1) // piece])
        top, left = row * rows, column * piece
        return Part(number, top, b.at_most(b.argument("rows") - top, rows), left, b.at_most(run - left, piece))

    def parts(self) -> Iterator[Part]:
        with self.b.loop(self.b.argument("tiling.parts")) as number:
            yield self.part(number)

    def channel_spans(self) -> Iterator[Span]:
        return spans(self.b, self.channels, self.layer.lanes)

    def lines(self, length: Value) -> Iterator[list[Span]]:
        """The spans of a run: while they last, as many at a time as fill a cache line."""
        b, lanes = self.b, self.layer.lanes
        width = max(CACHE_LINE // self.layer.arithmetic.size, lanes)
        whole = length - length % width
        with b.loop(whole, width) as first:
            yield [Span(first + start, lanes) for start in range(0, width, lanes)]
        with b.loop(length - whole, lanes) as start:
            yield [partial_span(b, whole + start, lanes, b.at_most(length - whole - start, lanes))]

    def row(self, part: Part, row: Index, channel: Index = 0) -> Row:
        """`row` counts from the part's first. Across channels it has them all, and otherwise that one's piece."""
        index, runs, bits = [channel, part.left, *_digits(part.top + row, self._row_sizes)], {}, None
        for role, operand in self.operands.items():
            if role in PER_ELEMENT:
                (array, offset), strides = self._starts[role], self._strides[role]
                offset += sum(i * stride for i, stride in zip(index, strides))
                if role == "mask":
                    bits = Bits(array, offset, self.layer.mask_in_bytes)
                else:
                    stride = operand.dtype.size if operand.dense else strides[not self.layer.across]
                    runs[role] = Run(array + offset, operand.dtype, stride)
        return Row(runs, bits)

    def channel_stride(self, role: str) -> Value:
        return self._strides[role][0]

    def load(self, role: str, span: Span, default: float = 0.0) -> Value:
        """Of an array with a value for each channel, in float64."""
        if role not in self.operands:
            return self.b.constant(self.wide, default)
        return self.b.convert(self._values(role).load(self.b, span), self.wide)

    def store(self, role: str, span: Span, value: Value) -> None:
        """Unless nobody wants it."""
        if role in self.operands:
            self._values(role).store(self.b, span, value)

    def rounded(self, value: Value) -> Value:
        """To the precision of the arithmetic."""
        return self.b.convert(self.b.convert(value, self.vector), self.wide)

    def _values(self, role: str) -> Run:
        operand, (array, offset) = self.operands[role], self._starts[role]
        return Run(array + offset, operand.dtype, operand.dtype.size if operand.dense else self._strides[role][0])


def _digits(number: Value, sizes: Sequence[Value]) -> list[Value]:
    """The index into each of some nested loops, innermost first. The last one's size is not needed."""
    digits = []
    for size in sizes:
        digits.append(number % size)
        number //= size
    return [*digits, number]
