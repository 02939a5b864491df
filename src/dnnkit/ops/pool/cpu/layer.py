"""What a pooling kernel is specialised on, and the tile that each of its ways to fill vectors works on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, tiles
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import I32, I64, Index, Type, Value
from dnnkit.core.arrays import CACHE_LINE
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
    lines: tuple[int, ...]  # of the cache, that a step fetches of each of those

    def real(self, width: int) -> Type:
        return lanes.sum_type(self.dtype, width)


def key_type(cells: int) -> Type:
    return I32 if cells < 2**31 - 256 else I64


def narrowed(b: KernelBuilder, indices: Value, keys: Type) -> Value:
    """Indices as keys. One that does not fit stays outside every plane."""
    if indices.type.bits > keys.bits:
        halves = b.reinterpret(indices, keys.times(2 * indices.type.lanes))
        low, high = (b.shuffle(halves, range(first, halves.type.lanes, 2)) for first in (0, 1))
        return b.select(high.equals(0), low, -1)
    return b.convert(indices, indices.type.of(keys), signed=True)


class Point(NamedTuple):
    """A position in the source or in the result. It moves a level at a time, so inner loops have little to compute."""

    tile: "Tile"
    at: dict[int, Value]  # its address in each array, and as a cell its number
    factor: Value | None = None  # the product of those of an average's windows, on the axes that it has moved along

    def moved(self, level: int, steps: Value, *, factor: bool = True) -> "Point":
        tile, product = self.tile, self.factor
        if factor and level < tile.layer.rank and tile.layer.average and (SOURCE in self.at) == tile.layer.backward:
            own = tile.b.load(tile.layer.real(0), tile.axes[level].factors(steps))
            product = own if product is None else product * own
        at = {place: start + steps * tile.grid.strides[place][level] for place, start in self.at.items()}
        return Point(tile, at, product)

    def box(self, reaches: Sequence[Reach], first_level: int = 0) -> Iterator["Point"]:
        """Emits its body for each position that they reach, in C order. The innermost axis's is first."""
        if not reaches:
            yield self
            return
        *inner, (first, count, step) = reaches
        with self.tile.b.loop(count) as tap:
            yield from self.moved(first_level + len(inner), first + tap * step).box(inner, first_level)

    def run(self, place: int, along: int, step: Index = 1) -> Run:
        """From here on, along that level."""
        layer = self.tile.layer
        dtype = layer.index_dtype if place == INDICES else layer.dtype
        assert dtype
        return Run(
            self.at[place], dtype, dtype.size if layer.dense[place] else self.tile.grid.strides[place][along] * step
        )

    def cell(self, type: Type) -> Value:
        """Its number, in every lane."""
        return self.tile.in_every_lane(self.at[CELLS], type)

    def factors(self, width: int) -> Value:
        real = self.tile.layer.real(width)
        return self.tile.b.constant(real, 1) if self.factor is None else self.tile.in_every_lane(self.factor, real)


class Tile:
    """Its levels are the spatial axes from the innermost out, then the channels and the batch."""

    def __init__(self, b: KernelBuilder, layer: Layer) -> None:
        self.b, self.layer, self.grid = b, layer, tiles.Grid(b, layer.rank + 2, 4)
        real = layer.real(0) if layer.average else None
        self.axes = [AxisTables(b, depth, real, backward=layer.backward) for depth in range(layer.rank)]
        places = [SOURCE, OUT]
        if layer.index_dtype:
            places.insert(1 if layer.backward else 2, INDICES)
        self.arrays = {place: b.array(slot) for slot, place in enumerate(places)}

    def move_to(self, task: Value, *, column_reaches: bool) -> None:
        b, rank, backward = self.b, self.layer.rank, self.layer.backward
        self.starts, self.extents = self.grid.tile(task)
        for depth, axis in enumerate(self.axes):
            axis.prepare(self.starts[depth], self.extents[depth], reaches=column_reaches or depth > 0)
        planes = {place: at + self.grid.offset(place, self.starts[rank:], rank) for place, at in self.arrays.items()}
        planes[CELLS], read = b.index(0), (SOURCE, INDICES if backward else CELLS)
        # The first cells of its first planes.
        self.source = Point(self, {place: at for place, at in planes.items() if place in read})
        self.result = Point(self, {place: at for place, at in planes.items() if place not in read})
        self._fetched = {}
        for place in self.arrays:
            position = self.starts[:rank]
            if place in read:
                position = [axis.first_source() for axis in self.axes]
            self._fetched[place] = b.variable(
                planes[place] + (self.grid.offset(place, position) + b.argument(f"ahead{place}"))
            )

    @property
    def channels(self) -> Value:
        return self.extents[-2]

    def rows(self, result: Point) -> Iterator[tuple[Point, list[Reach]]]:
        """Emits its body for each row of the result, with that row's reach on each axis but the first."""

        def from_level(level: int, point: Point, reaches: list[Reach]) -> Iterator[tuple[Point, list[Reach]]]:
            if not level:
                yield point, reaches
                return
            with self.b.loop(self.extents[level]) as index:
                moved = point.moved(level, self.starts[level] + index)
                yield from from_level(level - 1, moved, [self.axes[level].reach(index), *reaches])

        return from_level(self.layer.rank - 1, result, [])

    def fetch(self) -> None:
        """One step's share of the memory that lies ahead, which the processor would not ask for soon enough."""
        b = self.b
        for place, cursor in self._fetched.items():
            for line in range(self.layer.lines[place]):
                b.prefetch(cursor.get() + line * CACHE_LINE)
            cursor.set(cursor.get() + b.argument(f"pace{place}"))

    def in_every_lane(self, value: Value, type: Type) -> Value:
        return self.b.broadcast(self.b.convert(value, type.times(0)), type.lanes)

    def store(self, out: Run, span: Span, result: Value) -> None:
        """`result` is of the type of the sums, or holds bytes as they are stored."""
        if self.layer.dtype.is_integer:
            out.write(self.b, span, result)
        else:
            b, layer = self.b, self.layer
            exact = layer.form.is_exact and not (layer.average or layer.backward)
            out.store(b, span, layer.form.blend(b, result, lambda: out.load(b, span)), exact=exact)
