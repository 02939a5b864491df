"""The backward time loop of one pass. It writes the gradient of every gate of every row, for matrix products to finish.

A unit multiplies the gradients of the step that came later by its columns of w_hh, which completes its part of dh, and
then goes back through its own step's cell. Its speed is bound as that of the forward loop is.
"""

import functools
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span, spans
from dnnkit.backends.cpu.values import Index, Operand, Value
from dnnkit.backends.cpu.vector_math import tanh
from dnnkit.ops.matmul.cpu.blocking import Blocking
from dnnkit.ops.rnn.cpu.schedule import StepRows, step_rows
from dnnkit.ops.rnn.cpu.team import Team
from dnnkit.ops.rnn.cpu.units import Soon, Spot, Unit, clear_zeros

# A row of gradients has sections of H values, in the operand's type. First come those of the gates as x feeds them. A
# GRU's as h feeds them differ, and follow; so do the terms of the peepholes' gradients.
SECTIONS = {"relu": 1, "tanh": 1, "lstm": 4, "peephole_lstm": 7, "gru": 6, "reset_first": 3}


def recurrent_section(cell: str) -> int:
    return 3 if cell == "gru" else 0


class Arrays(NamedTuple):
    """A launch takes these, and then the number of steps."""

    counters: Value
    lengths: Value
    dh: Value
    dc: Value
    peepholes: Value
    dy: Value
    gradients: Value
    previous: Value
    gates: Value
    panels: Value
    later_panels: Value


class Reversal(NamedTuple):
    blocking: Blocking
    cell: str

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.blocking.target))
        with b.tasks() as seat:
            at = Arrays(*map(b.array, range(len(Arrays._fields))))
            team, steps, later = Team(b, at.counters, seat), b.word(len(at)), (b.variable(0), b.variable(0))
            clear_zeros(b, self.blocking)
            with b.loop(steps + 1) as done:  # The last turn has no step of its own, and completes dh0.
                step = b.select((b.argument("reverse") > 0) | done.equals(steps), done, steps - 1 - done)
                rows, back = step_rows(b, at.lengths, b.index(0), step), (done & 1) > 0
                with team.phase(back) as number:
                    self._step(b, at, Unit(b, self.blocking, number), rows, StepRows(*(v.get() for v in later)), back)
                if self.cell == "reset_first":
                    with team.phase(back) as number:
                        self._through_reset(b, at, Unit(b, self.blocking, number), rows, back)
                for variable, value in zip(later, rows):
                    variable.set(value)
        return b.module

    def _step(self, b: KernelBuilder, at: Arrays, unit: Unit, rows: StepRows, later: StepRows, back: Value) -> None:
        inputs, soon = self.gradients(b, at, later.first, recurrent_section(self.cell)), self._soon(b, at, rows)
        unit.multiply(0, 1, inputs, b.argument("gradient_pitch"), later.live, at.panels, soon, back)
        for span in spans(b, unit.count, unit.type.lanes):
            for spot in unit.spots(later.live, span.first):
                spot.store(spot.load(at.dh) + spot.sums(1)[0], at.dh)
            for spot in unit.spots(rows.live, span.first):
                dh = spot.load(at.dh) + spot.load(at.dy, rows.first, "output_pitch")
                cell = _Cell(self, at, spot, span, rows)
                spot.store(getattr(cell, self.cell)(dh, *cell.kept()), at.dh)

    def _through_reset(self, b: KernelBuilder, at: Arrays, unit: Unit, rows: StepRows, back: Value) -> None:
        """The gradient of r * h takes a product with that of n, which every unit must have written."""
        inputs, soon = self.gradients(b, at, rows.first, 2), Soon(rows.live, lambda spot: [])
        unit.multiply(1, 1, inputs, b.argument("gradient_pitch"), rows.live, at.later_panels, soon, back)
        for span in spans(b, unit.count, unit.type.lanes):
            for spot in unit.spots(rows.live, span.first):
                cell, (dreset,) = _Cell(self, at, spot, span, rows), spot.sums(1)
                r = cell.kept()[0]
                cell.write(0, dreset * cell.previous() * _bell(r))
                spot.store(b.fma(dreset, r, spot.load(at.dh)), at.dh)

    def _soon(self, b: KernelBuilder, at: Arrays, rows: StepRows) -> Soon:
        def lines(spot: Spot) -> list[tuple[Value, Index]]:
            found = [spot.line(at.dy, rows.first, "output_pitch"), *spot.kept_lines(self.cell, at.gates, rows)]
            for section in range(SECTIONS[self.cell]):
                start = self.gradients(b, at, rows.first + spot.ranks[0], section)
                found.append((start + spot.hidden * self.blocking.operand.size, b.argument("gradient_pitch")))
            return found + [spot.line(at.previous, rows.first)] * (self.cell in ("gru", "reset_first"))

        return Soon(rows.live, lines)

    def gradients(self, b: KernelBuilder, at: Arrays, row: Value, section: int) -> Value:
        column = b.argument("hidden") * section
        return at.gradients + (row * b.argument("gradient_pitch") + column * self.blocking.operand.size)


class _Cell:
    """A method for each kind of step. It gets dh and what was kept, and gives what reaches the old h past w_hh."""

    def __init__(self, kernel: Reversal, at: Arrays, spot: Spot, span: Span, rows: StepRows) -> None:
        self._b, self._kernel, self._at, self._spot, self._span, self._rows = spot.b, kernel, at, spot, span, rows

    def relu(self, dh: Value, h: Value) -> Operand:
        self.write(0, self._b.select(h <= 0, 0, dh))
        return 0

    def tanh(self, dh: Value, h: Value) -> Operand:
        self.write(0, dh * (1 - h * h))
        return 0

    def lstm(self, dh: Value, i: Value, f: Value, g: Value, o: Value, old_c: Value, peeks: bool = False) -> Operand:
        b, at, spot = self._b, self._at, self._spot

        def with_peephole(gate: int, gradient: Value, total: Value) -> Value:
            return b.fma(spot.shared(at.peepholes, gate), gradient, total) if peeks else total

        c = b.fma(f, old_c, i * g)
        squashed = tanh(b, c)
        do = dh * squashed * _bell(o)
        dc = with_peephole(2, do, b.fma(dh * o, 1 - squashed * squashed, spot.load(at.dc)))
        di, df = dc * g * _bell(i), dc * old_c * _bell(f)
        self.write(0, di, df, dc * i * (1 - g * g), do)
        if peeks:
            self.write(4, di * old_c, df * old_c, do * c)
        spot.store(with_peephole(0, di, with_peephole(1, df, dc * f)), at.dc)
        return 0

    peephole_lstm = functools.partialmethod(lstm, peeks=True)

    def gru(self, dh: Value, r: Value, z: Value, n: Value, linear: Value) -> Operand:
        dz, dn = self._update(dh, z, n)
        dr = dn * linear * _bell(r)
        self.write(0, dr, dz, dn, dr, dz, dn * r)
        return dh * z

    def reset_first(self, dh: Value, r: Value, z: Value, n: Value) -> Operand:
        self.write(1, *self._update(dh, z, n))
        return dh * z

    def _update(self, dh: Value, z: Value, n: Value) -> tuple[Value, Value]:
        return dh * (self.previous() - n) * _bell(z), dh * (1 - z) * (1 - n * n)

    def write(self, first: int, *gradients: Value) -> None:
        """The last section ends in zeros, since a pair of terms may reach past it."""
        b, spot, span, operand = self._b, self._spot, self._span, self._kernel.blocking.operand
        for section, gradient in enumerate(gradients, first):
            stored = span._replace(live=None) if section == SECTIONS[self._kernel.cell] - 1 else span
            for part, rank in zip(spot.parts(gradient), spot.ranks):
                start = self._kernel.gradients(b, self._at, self._rows.first + rank, section)
                run = Run(start + spot.unit.first * operand.size, operand, operand.size)
                run.store(b, stored, span.zeroed(b, part))

    def kept(self) -> list[Value]:
        return list(map(self._spot.read, self._spot.kept(self._kernel.cell, self._at.gates, self._rows)))

    def previous(self) -> Value:
        return self._spot.load(self._at.previous, self._rows.first)


def _bell(sigmoid: Value) -> Value:
    """The slope of the sigmoid, from its value."""
    return sigmoid * (1 - sigmoid)
