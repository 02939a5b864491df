"""What a pooling kernel is specialised on, and the tile that each of its ways to fill vectors works on."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, tiles
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import I32, I64, Index, Type, Value
from dnnkit.core.dtypes import DType
from dnnkit.ops.pool.cpu.axes import AxisTables, Reach

# The places of their strides in a Loop. CELLS numbers the cells of a plane.
SOURCE, OUT, INDICES, CELLS = range(4)


class Layer(NamedTuple):
    target: Target
    dtype: DType
    average: bool
    backward: bool
    index_dtype: DType | None
    keys: Type | None  # the type in which a maximum's cell is tracked, if it is
    propagate_nan: bool
    long: bool  # whether a lane adds up many terms
    form: EpilogueForm
    rank: int
    dense: tuple[bool, ...]  # for the source, out and the indices, along a vector

    def real(self, width: int) -> Type:
        return lanes.sum_type(self.dtype, width)


def key_type(cells: int) -> Type:
    return I32 if cells < 2**31 - 256 else I64


class Tile:
    """Its levels are the spatial axes from the innermost out, then the channels and the batch."""

    def __init__(self, b: KernelBuilder, layer: Layer) -> None:
        self.b, self.layer, self.grid = b, layer, tiles.Grid(b, layer.rank + 2, 4)
        real = layer.real(0) if layer.average else None
        self.axes = [AxisTables(b, depth, real, backward=layer.backward) for depth in range(layer.rank)]

    def move_to(self, task: Value, *, column_reaches: bool) -> None:
        b, rank, layer = self.b, self.layer.rank, self.layer
        self.starts, self.extents = self.grid.tile(task)
        for depth, axis in enumerate(self.axes):
            axis.prepare(self.starts[depth], self.extents[depth], reaches=column_reaches or depth > 0)
        if layer.index_dtype is None:
            slots = {SOURCE: 0, OUT: 1}
        else:
            slots = {SOURCE: 0, INDICES: 1, OUT: 2} if layer.backward else {SOURCE: 0, OUT: 1, INDICES: 2}
        self._planes = {
            place: b.array(slot) + self.grid.offset(place, self.starts[rank:], rank) for place, slot in slots.items()
        }

    @property
    def channels(self) -> Value:
        return self.extents[-2]

    def rows(self) -> Iterator[tuple[list[Value], list[Reach]]]:
        """Emits its body for each row of the result, given as its position and its reach on each axis but the first."""
        for indices in self.b.nest(self.extents[1 : self.layer.rank][::-1]):
            pairs = list(zip(self.axes[1:], indices[::-1]))
            yield [axis.start + index for axis, index in pairs], [axis.reach(index) for axis, index in pairs]

    def run(self, place: int, position: Sequence[Index], channel: Index, along: int, step: Index = 1) -> Run:
        """From there on, along that level."""
        dtype = self.layer.index_dtype if place == INDICES else self.layer.dtype
        assert dtype
        start = self._planes[place] + self.grid.offset(place, [*position, channel])
        return Run(start, dtype, dtype.size if self.layer.dense[place] else self.grid.strides[place][along] * step)

    def cell(self, position: Sequence[Index], type: Type) -> Value:
        """Its number, in every lane."""
        return self.b.broadcast(self.b.convert(self.grid.offset(CELLS, position), type.times(0)), type.lanes)

    def factor(self, windows: Sequence[Value], width: int) -> Value:
        """The product of those of an average's windows on the outermost axes, in every lane."""
        b, real = self.b, self.layer.real(0)
        factors = [b.load(real, axis.factors(window)) for axis, window in zip(self.axes[::-1], windows[::-1])]
        return b.broadcast(functools.reduce(Value.__mul__, factors or [b.constant(real, 1)]), width)

    def store(self, out: Run, span: Span, result: Value) -> None:
        """`result` is of the type of the sums, or holds bytes as they are stored."""
        if self.layer.dtype.is_integer:
            out.write(self.b, span, result)
        else:
            out.store(self.b, span, self.layer.form.blend(self.b, result, lambda: out.load(self.b, span)))
