"""Dropout that draws its own mask. The generator bounds its speed, while the tile's memory is fetched beside it.

The stream runs in C order, whatever the layout. So a tile is some rows, each a run of consecutive draws, which first
become bits. Vectors then follow the memory: along a row or, as with channels last, across the rows.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import lanes, targets, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span, lane_numbers, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.backends.cpu.values import BOOL, I8, I32, I64, Type, Value
from dnnkit.core.arrays import CACHE_LINE, numpy_address
from dnnkit.core.dtypes import BOOLEAN, FLOAT32, DType
from dnnkit.core.integers import even_share, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.ops.dropout import generators
from dnnkit.ops.dropout.cpu.numbers import SCALE, number
from dnnkit.ops.dropout.cpu.streams import STREAMS
from dnnkit.ops.dropout.problem import DropoutProblem

X, MASK, OUT, DRAWS = range(4)  # the places of their strides in a Loop

_TILES = {"philox": (1 << 14, 256), "xorwow": (1 << 18, 1 << 14)}  # its draws, and the shortest run worth cutting
_MOST_ROWS = 2048
_BITS_A_WORD = 24  # that a 32-bit load holds, wherever in its first byte they start


class Drawing(NamedTuple):
    target: Target
    generator: str
    dtype: DType
    across: bool
    dense: tuple[bool, ...]  # along a vector
    width: int
    levels: int

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        grid, stream, bits = tiles.Grid(b, self.levels, 4), STREAMS[self.generator](b), tiles.room(b, "bits")
        words, pitch, joined = tiles.room(b, "words"), b.argument("pitch"), b.argument("joined") > 0
        scale = number(b, SCALE, lanes.sum_type(self.dtype, self.width))
        with b.tasks() as task:
            starts, (length, rows, *_) = grid.tile(task)
            corners = [b.array(place) + grid.offset(place, starts) for place in (X, MASK, OUT)]
            position, row_step = grid.offset(DRAWS, starts), b.select(joined, 0, grid.strides[DRAWS][1])
            fetched = b.variable(0)

            def fetch(count: int) -> None:
                for corner, dtype in zip(corners, self._dtypes):
                    for line in range(0, count * dtype.size, CACHE_LINE):
                        b.prefetch(corner + (fetched.get() * dtype.size + line))
                fetched.set(fetched.get() + count)

            def first_bit(row: Value) -> Value:
                return row * pitch + stream.phase(position + row * row_step)

            with b.loop(b.select(joined, 1, rows)) as row:
                count = b.select(joined, rows * length, length)
                stream.fill(bits + (row * pitch >> 3), position + row * row_step, count, fetch)
            with b.when(b.lane(scale, 0).equals(0)), b.loop(b.argument("bit_bytes"), 8) as byte:
                b.store(b.index(0), bits + byte)

            def load_bits(type: Type, bit: Value) -> Value:
                return b.load(type, bits + (bit >> 3)) >> b.convert(bit & 7, type)

            def apply(line: Value, span: Span, kept: Value) -> None:
                x, mask, out = (
                    Run(corner + line * strides[not self.across], dtype, dtype.size if dense else strides[self.across])
                    for corner, strides, dtype, dense in zip(corners, grid.strides, self._dtypes, self.dense)
                )
                out.store(b, span, b.select(kept, x.load(b, span) * scale, 0))
                mask.write(b, span, b.convert(kept, kept.type.of(I8)))

            if self.across:
                with b.loop(length, _BITS_A_WORD) as first:
                    with b.loop(rows) as row:
                        b.store(load_bits(I32, first_bit(row) + first), words + 4 * row)
                    with b.loop(b.at_most(length - first, _BITS_A_WORD)) as bit:
                        chosen = b.broadcast(b.convert(b.index(1) << bit, I32), self.width)
                        for span in spans(b, rows, self.width):
                            apply(first + bit, span, (b.load(chosen.type, words + 4 * span.first) & chosen).differs(0))
            else:
                with b.loop(rows) as row:
                    start = first_bit(row)
                    for span in spans(b, length, self.width):
                        apply(row, span, _as_lanes(b, load_bits(I64, start + span.first), self.width))
        return b.module

    @property
    def _dtypes(self) -> tuple[DType, ...]:
        return self.dtype, BOOLEAN, self.dtype


def _as_lanes(b: KernelBuilder, bits: Value, width: int) -> Value:
    """The lowest bits, one in each lane. Only AVX-512 has registers for them as they are."""
    if b.target.vector_bytes == 64:
        return b.resize(b.reinterpret(bits, BOOL.times(64)), width)
    own = b.constant(I32.times(width), 1) << lane_numbers(b, I32.times(width))
    return (b.broadcast(b.convert(bits, I32), width) & own).differs(0)


def work(problem: DropoutProblem) -> Work:
    target, generator, arrays = targets.current(FLOAT32), str(problem.generator), (problem.x, problem.mask, problem.out)
    sizes, out = tuple(array.dtype.size for array in arrays), problem.out
    strides = list(zip(*(array.strides for array in arrays), problem.draw_strides))
    loops = merged(Loop(out.shape[d], strides[d]) for d in out.order)[::-1] or [Loop(1, (*sizes, 1))]
    across = loops[0].strides[DRAWS] != 1
    run = loops.pop(next(depth for depth, loop in enumerate(loops) if loop.strides[DRAWS] == 1))
    rows, *outer = loops or [Loop(1, (0, 0, 0, 0))]

    draws, shortest = _TILES[generator]
    length = run.size
    if length > (longest := max(draws // rows.size, shortest) if across else draws):
        length = round_up(even_share(length, longest), 64)
    row_count = round_up(even_share(rows.size, min(draws // length, _MOST_ROWS)), 16 if across else 1)
    joined = length == run.size == rows.strides[DRAWS]  # Then one stretch of the stream serves all the rows.
    slack = STREAMS[generator].slack
    pitch = length if joined else round_up(length + slack, 64)
    bit_bytes = round_up(min(row_count, rows.size) * pitch + slack + 64, 64) // 8
    levels = tiles.padded([Level(run, length), Level(rows, row_count), *map(Level, outer)], 4)

    along = rows if across else run
    dense = tuple(stride == size for stride, size in zip(along.strides, sizes))
    width = lanes.width_for(along.size, target, out.dtype, 2 if all(dense) else 1)
    arguments = tiles.arguments(levels) | {"pitch": pitch, "joined": int(joined), "bit_bytes": bit_bytes}
    jumps = generators.xorwow_jumps() if generator == "xorwow" else None
    if jumps is not None:
        arguments["jumps"] = numpy_address(jumps)
    kernel = Drawing(target, generator, out.dtype, across, dense, width, len(levels))
    scratch = {"bits": bit_bytes, "words": 4 * (row_count + width) * across}
    return Work(kernel, tiles.task_count(levels), arguments, scratch, kept=jumps)
