"""What a window makes of its cells, lane by lane and then across lanes."""

import functools
import math
from collections.abc import Callable, Sequence

from dnnkit.backends.cpu import floats, lanes
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import I8, Type, Value
from dnnkit.core.dtypes import UINT8
from dnnkit.ops.pool.cpu.axes import Reach
from dnnkit.ops.pool.cpu.layer import CELLS, INDICES, OUT, Point, Tile

Cells = Callable[[Type], Value]  # the numbers of the cells that the lanes hold, in that type


class Average:
    def __init__(self, tile: Tile, width: int, reaches: Sequence[Reach], *, one_window: bool = False) -> None:
        self._tile, self._b = tile, tile.b
        self._sum = lanes.Sum(tile.b, tile.layer.real(width), width if one_window else 1, long=tile.layer.long)

    def add(self, run: Run, span: Span, cells: Cells, *, exact: bool = False) -> None:
        self._sum.add(run.load(self._b, span))

    def close(self) -> None:
        self._result = self._sum.get()

    def slide(self, span: Span, columns: Value, taps: Sequence[Sequence[int]]) -> None:
        sums = span.zeroed(self._b, self._result)
        self._result = functools.reduce(Value.__add__, (self._b.shuffle(sums, picks) for picks in taps))

    def store(self, here: Point, along: int, span: Span, divisor: Callable[[], Value]) -> None:
        self._tile.store(here.run(OUT, along), span, self._b.resize(self._result / divisor(), span.lanes))


class Maximum:
    """A *key* is the number of a lane's best cell. Among lanes the lowest key wins, so that of a NaN is inverted."""

    def __init__(self, tile: Tile, width: int, reaches: Sequence[Reach], *, one_window: bool = False) -> None:
        b, layer = tile.b, tile.layer
        self._tile, self._b, self._layer, self._one_window = tile, b, layer, one_window
        self._lowest = -128 if layer.dtype.is_integer else -math.inf
        self._keeps_nan = layer.propagate_nan and not layer.dtype.is_integer
        self._best = b.variable(
            b.constant(I8.times(width) if layer.dtype.is_integer else layer.real(width), self._lowest)
        )
        if layer.keys:
            self._no_cell = 2 ** (layer.keys.bits - 1) - 1
            first = tile.grid.offset(CELLS, [reach.first for reach in reaches], layer.rank - len(reaches))
            key = b.convert(first, layer.keys)
            for reach in reaches:
                key = b.select(reach.count.equals(0), self._no_cell, key)
            self._keys = b.variable(b.broadcast(key, width))

    def add(self, run: Run, span: Span, cells: Cells, *, exact: bool = False) -> None:
        """Unless `exact`, the lanes that are not live become meaningless."""
        b, best = self._b, self._best.get()
        value = self._signed(run.read(b, span)) if self._layer.dtype.is_integer else run.load(b, span)
        value = span.filled(b, value, self._lowest) if exact else value
        if not self._layer.keys:
            self._best.set(self._larger(best, value))
            return
        wins = (value > best) | value.differs(value) if self._keeps_nan else value > best
        self._best.set(b.select(wins, value, best))
        self._keys.set(b.select(wins, cells(self._keys.get().type), self._keys.get()))

    def close(self) -> None:
        b, self._result = self._b, self._best.get()
        self._key = self._keys.get() if self._layer.keys else None
        if not self._one_window:
            return
        values, width = self._result, self._result.type.lanes
        self._result = lanes.folded(b, values, self._larger, width)
        if self._key is not None:
            contending = self._contending(
                values, self._ranked(values, self._key), lanes.repeated(b, self._result, width)
            )
            self._key = self._unranked(lanes.folded(b, contending, functools.partial(b.math, "smin"), width))

    def slide(self, span: Span, columns: Value, taps: Sequence[Sequence[int]]) -> None:
        """From the maxima of a run of `columns`, those of the windows whose taps pick these lanes."""
        b, values = self._b, span.filled(self._b, self._result, self._lowest)
        picked = [b.shuffle(values, picks) for picks in taps]
        self._result = functools.reduce(self._larger, picked)
        if self._key is not None:
            keys = b.select(self._key.equals(self._no_cell), self._no_cell, self._key + columns)
            keys = span.filled(b, self._ranked(values, keys), self._no_cell)
            contending = (
                self._contending(each, b.shuffle(keys, picks), self._result) for each, picks in zip(picked, taps)
            )
            self._key = self._unranked(functools.reduce(functools.partial(b.math, "smin"), contending))

    def store(self, here: Point, along: int, span: Span, divisor: Callable[[], Value]) -> None:
        b, layer, result = self._b, self._layer, self._result
        if self._key is not None:
            is_empty = self._key.equals(self._no_cell)
            result = result if layer.dtype.is_integer else b.select(is_empty, layer.dtype.lowest, result)
            if layer.index_dtype:
                indices = b.resize(b.select(is_empty, -1, self._key), span.lanes)
                stored = indices.type.of(floats.stored_type(layer.index_dtype))
                here.run(INDICES, along).write(b, span, b.convert(indices, stored, signed=True))
        self._tile.store(here.run(OUT, along), span, b.resize(self._signed(result), span.lanes))

    def _signed(self, value: Value) -> Value:
        """Unsigned bytes as signed ones in the same order, and back."""
        return value ^ -128 if self._layer.dtype == UINT8 else value

    def _larger(self, best: Value, value: Value) -> Value:
        if not self._keeps_nan:
            return lanes.larger(best, value)
        return self._b.select(best.equals(best), self._b.select(best > value, best, value), best)

    def _ranked(self, values: Value, keys: Value) -> Value:
        return self._b.select(values.differs(values), ~keys, keys) if self._keeps_nan else keys

    def _unranked(self, keys: Value) -> Value:
        return self._b.math("smax", keys, ~keys) if self._keeps_nan else keys

    def _contending(self, values: Value, keys: Value, maxima: Value) -> Value:
        return self._b.select(values < maxima, self._no_cell, keys)


def reducer(tile: Tile, width: int, reaches: Sequence[Reach], *, one_window: bool = False) -> Average | Maximum:
    """`reaches` are those of the outermost axes. With `one_window` all lanes serve it, and `close` joins them."""
    return (Average if tile.layer.average else Maximum)(tile, width, reaches, one_window=one_window)
