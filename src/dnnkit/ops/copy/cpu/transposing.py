"""Copies whose arrays are dense along different loops. Shuffles bound their speed in the cache, and memory beyond it.

`x` is dense *down* a block and `out` *across* it, so a block is loaded as vectors, transposed in registers and stored
as vectors. The last block of a loop steps back over the one before it, so there are no tails.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dnnkit.backends.cpu import floats, targets, tiles
from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.lanes import squares_transposed
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import even_share, power_of_two_below, round_up
from dnnkit.core.loops import Loop
from dnnkit.ops.copy.cpu.conversion import converted

_X, _OUT = range(2)
_TASK = 16384  # elements
_LEAPS = 64  # of the inner loop, few enough that its next pass finds their cache lines
_HARMLESS_LEAP = 128  # bytes
_FEW = 8  # channels
_SEGMENT = 16  # bytes, within which x86 shuffles fastest


class Block(NamedTuple):
    # A few channels that lie end to end are woven into one run of `out`, or unwoven from one run of `x`.
    kind: Literal["woven", "unwoven", "squares"]
    down: int
    across: int


class Transposing(NamedTuple):
    target: Target
    source: DType
    result: DType
    block: Block
    down_first: bool  # whether the innermost loop runs down
    levels: int  # down, across, and then the others from the inside out

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        grid, arrays = tiles.Grid(b, self.levels, 2), [b.array(_X), b.array(_OUT)]
        (_, x_across, x_plane, *_), (out_down, _, out_plane, *_) = grid.strides
        with b.tasks() as task:
            starts, extents = grid.tile(task)
            corners = [array + grid.offset(place, starts[2:], 2) for place, array in enumerate(arrays)]

            def steps(level: int) -> Iterator[Index]:
                if self.block.kind == ("unwoven", "woven")[level]:  # The block spans the few channels.
                    yield 0
                    return
                size = (self.block.down, self.block.across)[level]
                with b.loop(extents[level], size) as step:
                    yield b.at_most(starts[level] + step, grid.sizes[level] - size)

            with b.loop(extents[2]) as plane:
                x, out = corners[_X] + plane * x_plane, corners[_OUT] + plane * out_plane
                for outer in steps(self.down_first):
                    for inner in steps(not self.down_first):
                        down, across = (inner, outer) if self.down_first else (outer, inner)
                        rows = self._rows(b, x + across * x_across + down * self.source.size, x_across)
                        first = out + down * out_down + across * self.result.size
                        for row, stored in enumerate(rows):
                            b.store(converted(b, stored, self.source, self.result), first + row * out_down)
        return b.module

    def _rows(self, b: Builder, corner: Value, stride: Value) -> list[Value]:
        """The block's runs in `out`."""
        (kind, down, across), element = self.block, floats.stored_type(self.source)
        if kind == "unwoven":
            return _unwoven(b, b.load(element.times(down * across), corner), down)
        columns = [b.load(element.times(down), corner + column * stride) for column in range(across)]
        if kind == "woven":
            return [_woven(b, columns)]
        return squares_transposed(b, [b.concatenate(columns[first::down]) for first in range(down)])


def _woven(b: Builder, parts: Sequence[Value]) -> Value:
    """Lane 0 of each, then lane 1 of each."""
    if len(parts) > 2 and len(parts) % 2 == 0:
        parts = [_woven(b, parts[0::2]), _woven(b, parts[1::2])]
    lanes = parts[0].type.lanes
    return b.shuffle(b.concatenate(parts), [part * lanes + lane for lane in range(lanes) for part in range(len(parts))])


def _unwoven(b: Builder, whole: Value, count: int) -> list[Value]:
    if count > 2 and count % 2 == 0:
        even, odd = (_unwoven(b, half, count // 2) for half in _unwoven(b, whole, 2))
        return [part for pair in zip(even, odd) for part in pair]
    return [b.shuffle(whole, range(first, whole.type.lanes, count)) for first in range(count)]


def _block(down: Loop, across: Loop, source: DType, result: DType, target: Target) -> Block:
    def fitting(*bounds: int) -> int:
        return power_of_two_below(min(bounds))

    lanes = target.vector_bytes // source.size
    if across.size <= min(_FEW, down.size) and down.strides[_OUT] == across.size * result.size:
        return Block("woven", fitting(lanes, down.size), across.size)
    if down.size <= min(_FEW, across.size) and across.strides[_X] == down.size * source.size:
        return Block("unwoven", down.size, fitting(lanes, across.size))
    return Block("squares", fitting(_SEGMENT // source.size, down.size, across.size), fitting(lanes, across.size))


def work(loops: Sequence[Loop], source: DType, result: DType) -> Work | None:
    """None if the loops, which are in the order of `out`, do not transpose."""
    down = next((loop for loop in loops[:-1] if loop.strides[_X] == source.size), None)
    if down is None or loops[-1].strides[_OUT] != result.size or loops[-1].strides[_X] in (0, source.size):
        return None
    target, across = targets.current(FLOAT32), loops[-1]
    block = _block(down, across, source, result, target)
    # The inner loop walks one array in order, and leaps through the other. Leaps of a high power of two would crowd
    # into a few sets of the cache.
    x_leap, out_leap = (stride & -stride for stride in (across.strides[_X], down.strides[_OUT]))
    down_first = block.kind == "squares" and x_leap > max(out_leap, _HARMLESS_LEAP)
    (inner, inner_step), (outer, outer_step) = [(across, block.across), (down, block.down)][:: -1 if down_first else 1]
    length = round_up(even_share(inner.size, max(_LEAPS, _TASK // outer.size)), inner_step)
    passes = round_up(even_share(outer.size, _TASK // length), outer_step)
    rows, columns = (length, passes) if down_first else (passes, length)
    others = [loop for loop in reversed(loops[:-1]) if loop is not down]
    planes = tiles.filling(others[:1], _TASK // (rows * columns))
    levels = tiles.padded([Level(down, rows), Level(across, columns), *planes, *map(Level, others[1:])], 4)
    kernel = Transposing(target, source, result, block, down_first, len(levels))
    return Work(kernel, tiles.task_count(levels), tiles.arguments(levels), {})
