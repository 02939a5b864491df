"""LRN on a CPU, for any layout and either region. The power and the trips through the cache bound its speed.

A tile's squares are staged with a border, which is zero outside the array. The sum along any axis is then the same
plain sum of shifted vectors. Backward stages a border twice as wide, and sums a second time, the other way round.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, tiles
from dnnkit.backends.cpu import vector_math as vm
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import DType

X, OUT = -2, -1  # among the arrays, which going backward start with dy
STAGE = 0  # among the strides of a Loop; those of the arrays follow
STAGES = ("squares", "sums", "terms", "direct")  # forward needs the first two
QUICK_POWERS = (0.75, 0.5, 1.0)
MOST_UNROLLED = 9  # taps


class Lrn(NamedTuple):
    target: Target
    dtype: DType
    dense: tuple[bool, ...]  # along the first level, for each array
    taps: tuple[int | None, ...]  # on each level; None for more than are unrolled
    power: float | None  # beta, if it is a quick one
    width: int
    form: EpilogueForm

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        tile = _Tile(b, self)
        with b.tasks() as task:
            tile.move_to(task)
            tile.backward() if len(self.dense) == 3 else tile.forward()
        return b.module


class _Line(NamedTuple):
    """A vector of a tile, as it lies in the arrays and in the stages."""

    span: Span
    runs: list[Run]
    staged: Value  # its offset


class _Tile:
    def __init__(self, b: KernelBuilder, lrn: Lrn) -> None:
        self.b, self.lrn, self.type = b, lrn, lanes.sum_type(lrn.dtype, lrn.width)
        self.grid = tiles.Grid(b, len(lrn.taps), 1 + len(lrn.dense))
        self.stages = {name: tiles.room(b, name) + b.argument(f"{name}.start") for name in STAGES}
        self.windowed = [level for level, taps in enumerate(lrn.taps) if taps != 1]
        self.before, self.after = (
            [b.argument(f"{side}{n}") for n in range(len(lrn.taps))] for side in ("before", "after")
        )
        self.k, self.scale, self.beta = (b.real(name, self.type) for name in ("k", "scale", "beta"))
        self.ahead = [b.argument(f"ahead{place}") for place in range(len(lrn.dense))]

    def move_to(self, task: Value) -> None:
        b, (self.starts, self.extents) = self.b, self.grid.tile(task)
        corner = functools.reduce(lambda key, n: key * self.grid.sizes[n] + self.starts[n], self.windowed, b.index(0))
        with b.when_changed("borders", corner):  # and with it the part of the border that is outside
            for name in ("squares", "terms")[: len(self.lrn.dense) - 1]:
                with b.loop(b.argument("volume"), self._vector_bytes) as offset:
                    b.store(b.constant(self.type, 0), self.stages[name] + offset)

    def forward(self) -> None:
        b, none = self.b, [0] * len(self.starts)
        sums = self._stage_squares(self.before, self.after)
        for line in self._lines(none, none):
            self._fetch(line)
            self._store(line, line.runs[X].load(b, line.span) * self._power(self._base(sums, line)))

    def backward(self) -> None:
        b, none, real = self.b, [0] * len(self.starts), self.lrn.dtype.accumulator
        both = [before + after for before, after in zip(self.before, self.after)]
        sums = self._stage_squares(both, both)
        for line in self._lines(self.after, self.before):
            self._fetch(line)
            base = self._base(sums, line)
            direct = line.runs[0].load(b, line.span) * self._power(base)
            for name, value in (("direct", direct), ("terms", direct * line.runs[X].load(b, line.span) / base)):
                Run(self.stages[name] + line.staged, real, real.size).store(b, line.span, value)

        sums, factor = self._partial_sums(self.stages["terms"]), self.scale * self.beta * -2
        own = self.stages["direct"] + self.grid.offset(STAGE, self.after)
        for line in self._lines(none, none):
            direct = b.load(self.type, own + self._offset(line))
            self._store(line, b.fma(line.runs[X].load(b, line.span) * factor, self._last_sum(sums, line), direct))

    @property
    def _vector_bytes(self) -> int:
        return self.type.lanes * self.type.bits // 8

    def _lines(self, before: Sequence[Index], after: Sequence[Index]) -> Iterator[_Line]:
        """Emits its body for the tile and that border, as far as it is within the array. Stages start at the border."""
        b, grid, dtype = self.b, self.grid, self.lrn.dtype
        origin = [start - cells for start, cells in zip(self.starts, before)]
        first = [b.at_least(each, 0) for each in origin]
        ends = zip(self.starts, self.extents, after, grid.sizes, first)
        length, *counts = (b.at_most(start + extent + cells, size) - at for start, extent, cells, size, at in ends)
        corners = [b.array(place) + grid.offset(1 + place, first) for place in range(len(self.lrn.dense))]
        staged = grid.offset(STAGE, [at - start for at, start in zip(first, origin)])
        for steps in b.nest(counts[::-1]):
            runs = [
                Run(corner + grid.offset(place, steps[::-1], 1), dtype, dtype.size if dense else grid.strides[place][0])
                for place, (corner, dense) in enumerate(zip(corners, self.lrn.dense), 1)
            ]
            offset = staged + grid.offset(STAGE, steps[::-1], 1)
            yield from (_Line(span, runs, offset) for span in spans(b, length, self.lrn.width))

    def _offset(self, line: _Line) -> Value:
        return line.staged + line.span.first * (self.type.bits // 8)

    def _stage_squares(self, before: Sequence[Index], after: Sequence[Index]) -> Value:
        real = self.lrn.dtype.accumulator
        for line in self._lines(before, after):
            x = line.runs[X].load(self.b, line.span)
            Run(self.stages["squares"] + line.staged, real, real.size).store(self.b, line.span, x * x)
        return self._partial_sums(self.stages["squares"])

    def _partial_sums(self, stage: Value) -> Value:
        """Along each of the window's axes but the last. A sum lands on its first term, so the stage may be its own."""
        for level in self.windowed[:-1]:
            reach = (self.before[level] + self.after[level]) * self.grid.strides[STAGE][level]
            with self.b.loop(self.b.argument("volume") - reach, self._vector_bytes) as offset:
                self.b.store(self._sum_along(level, stage + offset), self.stages["sums"] + offset)
            stage = self.stages["sums"]
        return stage

    def _last_sum(self, stage: Value, line: _Line) -> Value:
        return self._sum_along(self.windowed[-1] if self.windowed else 0, stage + self._offset(line))

    def _sum_along(self, level: int, first: Value) -> Value:
        b, pitch = self.b, self.grid.strides[STAGE][level] if level else self.type.bits // 8
        if taps := self.lrn.taps[level]:
            return functools.reduce(Value.__add__, (b.load(self.type, first + tap * pitch) for tap in range(taps)))
        total = lanes.Sum(b, self.type, 1, long=True)
        with b.loop(self.before[level] + self.after[level] + 1) as tap:
            total.add(b.load(self.type, first + tap * pitch))
        return total.get()

    def _base(self, sums: Value, line: _Line) -> Value:
        return self.b.fma(self._last_sum(sums, line), self.scale, self.k)

    def _power(self, base: Value) -> Value:
        """base ** -beta."""
        b, power = self.b, self.lrn.power
        if power is None:
            return vm.exp(b, -self.beta * vm.log(b, base))
        if power == 0.75 and vm.has_avx512(b, base):
            # Two estimates give base ** -0.25 to 13 bits, and one step of Newton's makes its cube exact.
            half = vm.estimate_inverse_root(b, base)
            quarter = half * vm.estimate_inverse_root(b, half)
            cube = quarter * quarter * quarter
            return b.select(base.equals(math.inf), 0, b.fma(cube, b.fma(base * quarter * -0.75, cube, 0.75), cube))
        root = base if power == 1 else b.math("sqrt", base)
        return 1 / (root * b.math("sqrt", root) if power == 0.75 else root)

    def _fetch(self, line: _Line) -> None:
        """The next tile."""
        for run, distance in zip(line.runs, self.ahead):
            run.prefetch(self.b, line.span, distance)

    def _store(self, line: _Line, result: Value) -> None:
        b, out = self.b, line.runs[OUT]
        out.store(b, line.span, self.lrn.form.blend(b, result, lambda: out.load(b, line.span)))
