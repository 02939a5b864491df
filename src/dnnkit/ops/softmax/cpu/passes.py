"""The passes over a group of rows: measuring them, merging the measures of their parts, and writing the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu import vector_math as vm
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.softmax.cpu.rows import Cell, Group, Shape

Measures = Sequence[Value]  # each with one lane a row
Parts = Callable[[], Iterator[Measures]]  # emits its body for each part of the rows
Fetch = Callable[[Cell], None]


class Stash:
    """Where the exponentials wait for their sum: "registers", "out", "scratch", or "nowhere" to compute them again."""

    def __init__(self, b: KernelBuilder, where: str, scratch: Value) -> None:
        self._b, self.where, self._scratch, self._next = b, where, scratch, b.variable(scratch)

    def put(self, cell: Cell, value: Value) -> None:
        self._value = value
        if self.where == "out":
            cell.store(value)
        elif self.where == "scratch":
            self._b.store(value, self._advance())

    def rewind(self) -> None:
        self._next.set(self._scratch)

    def take(self, cell: Cell, compute: Callable[[], Value]) -> Value:
        if self.where == "scratch":
            return self._b.load(self._value.type, self._advance())
        return self._value if self.where == "registers" else cell.load(-1) if self.where == "out" else compute()

    def _advance(self) -> Value:
        here, type = self._next.get(), self._value.type
        self._next.set(here + type.lanes * type.bits // 8)
        return here


class Forward(NamedTuple):
    """Its measures are a row's highest value, the sum of the exponentials below that, and the count of those at it.

    Only the logarithm needs the last two apart: beside a 1, the small terms would be lost.
    """

    log: bool
    fast: bool
    long: bool
    form: EpilogueForm

    def measure(self, group: Group, stash: Stash, fetch: Fetch) -> Measures:
        b, shape = group.b, group.shape
        # Starting from a finite number keeps a row that is all -inf from turning into NaN.
        running = b.variable(b.constant(shape.type, 0 if self.fast else shape.dtype.accumulator.lowest))
        for cell in () if self.fast else group.cells():
            running.set(lanes.larger(running.get(), cell.load(0, -math.inf)))
        highest = lanes.folded(b, running.get(), lanes.larger, shape.segment)

        shift = lanes.repeated(b, highest, shape.segment)
        below, ties = (lanes.Sum(b, shape.type, shape.segment, long=self.long) for _ in range(2))
        for cell in group.cells():
            fetch(cell)
            x = cell.load(0, -math.inf)
            stash.put(cell, term := self._exponential(b, x, shift))
            if self.log and not self.fast:
                is_highest = (x - shift).equals(0)
                ties.add_where(is_highest, term)
                below.add_where(~is_highest, term)
            else:
                below.add(term)
        return highest, below.get(), ties.get() if self.log and not self.fast else b.constant(highest.type, 0)

    def merge(self, b: KernelBuilder, shape: Shape, parts: Parts) -> Measures:
        type = shape.type.times(shape.rows)
        highest = b.variable(b.constant(type, -math.inf))
        for part in parts():
            highest.set(lanes.larger(highest.get(), part[0]))
        below, ties = (lanes.Sum(b, type, 1, long=True) for _ in range(2))
        for its_highest, its_below, its_ties in parts():
            is_highest = its_highest.equals(highest.get())
            below.add(
                b.select(is_highest, its_below, (its_below + its_ties) * vm.decay(b, its_highest - highest.get()))
            )
            ties.add(b.select(is_highest, its_ties, 0))
        return highest.get(), below.get(), ties.get()

    def write(self, group: Group, measures: Measures, stash: Stash, fetch: Fetch, part: Measures = ()) -> None:
        """`part` holds the measures of this part alone, with which its exponentials were made."""
        b, (highest, below, ties) = group.b, measures
        if not self.log:
            amount = b.select(below.equals(0), 0, 1 / below)
            if part and stash.where == "out":
                amount *= vm.decay(b, part[0] - highest)
        elif self.fast:
            amount = vm.log(b, b.at_least(below, 2.0**-126 if below.type.bits == 32 else 2.0**-1022))
        else:
            rest = below + b.at_least(ties - 1, 0)
            amount = b.select(rest < 1, vm.log1p(b, rest), vm.log(b, rest + 1))
        shift, amount = (lanes.repeated(b, each, group.shape.segment) for each in (highest, amount))

        def result(cell: Cell) -> Value:
            if self.log:
                return cell.load(0) - shift - amount
            return amount * stash.take(cell, lambda: self._exponential(b, cell.load(0), shift))

        stash.rewind()
        _write(group, self.form, result, fetch, aligned=stash.where != "scratch")

    def _exponential(self, b: KernelBuilder, x: Value, shift: Value) -> Value:
        return vm.exp(b, x) if self.fast else vm.decay(b, x - shift, quick=True)


class Backward(NamedTuple):
    """Its one measure is the sum of dy * y, or for the logarithm that of dy."""

    log: bool
    long: bool
    form: EpilogueForm

    def measure(self, group: Group, stash: Stash, fetch: Fetch) -> Measures:
        total = lanes.Sum(group.b, group.shape.type, group.shape.segment, long=self.long)
        for cell in group.cells():
            fetch(cell)
            total.add(cell.load(0), None if self.log else cell.load(1))
        return [total.get()]

    def merge(self, b: KernelBuilder, shape: Shape, parts: Parts) -> Measures:
        total = lanes.Sum(b, shape.type.times(shape.rows), 1, long=True)
        for part in parts():
            total.add(part[0])
        return [total.get()]

    def write(self, group: Group, measures: Measures, stash: Stash, fetch: Fetch, part: Measures = ()) -> None:
        b, total = group.b, lanes.repeated(group.b, measures[0], group.shape.segment)

        def result(cell: Cell) -> Value:
            dy, y = cell.load(0), cell.load(1)
            return b.fma(vm.exp(b, y), -total, dy) if self.log else y * (dy - total)

        _write(group, self.form, result, fetch, aligned=True)


def _write(group: Group, form: EpilogueForm, result: Callable[[Cell], Value], fetch: Fetch, *, aligned: bool) -> None:
    for cell in group.cells(aligned=aligned):
        fetch(cell)
        cell.store(form.blend(group.b, result(cell), lambda: cell.load(-1)))  # noqa: B023
