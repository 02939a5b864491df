"""The forward time loop of one pass, over a stretch of steps whose inputs have been projected.

A unit multiplies its sequences' h by the panels with all the gates of its hidden units, and finishes the cell while
those sums are in the nearest cache. With many sequences the multipliers bound its speed. With few, the cache that holds
w_hh does, so every other step goes through the panels backwards, and starts with those that are still there.
"""

import functools
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import lane_numbers
from dnnkit.backends.cpu.values import I32, Index, Value
from dnnkit.backends.cpu.vector_math import sigmoid, tanh
from dnnkit.ops.matmul.cpu.blocking import Blocking
from dnnkit.ops.rnn.cpu.schedule import StepRows, step_rows
from dnnkit.ops.rnn.cpu.team import Team
from dnnkit.ops.rnn.cpu.units import PARTS, Soon, Spot, Unit, clear_zeros

B_IH, B_HH, PEEPHOLES, VECTORS = 0, 4, 8, 11  # the first row of each among a pass's vectors, and their number
RESET, FACTORS = 2, 3  # The factors, in the operand's type, are the h of even steps, that of odd ones, and r * h.


class Arrays(NamedTuple):
    """A launch takes these, then the first step and the number of steps."""

    counters: Value
    lengths: Value
    h: Value
    c: Value  # or a GRU's z, between its two products
    vectors: Value
    factors: Value
    projected: Value
    outputs: Value
    previous: Value
    reset: Value
    gates: Value
    panels: Value
    later_panels: Value


class Recurrence(NamedTuple):
    blocking: Blocking
    cell: str
    training: bool

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.blocking.target))
        with b.tasks() as seat:
            at = Arrays(*map(b.array, range(len(Arrays._fields))))
            team, first_step, steps = Team(b, at.counters, seat), b.word(len(at)), b.word(len(at) + 1)
            clear_zeros(b, self.blocking)
            with team.phase(steps < 0) as number:
                self._start(b, at, Unit(b, self.blocking, number))
            with b.loop(steps) as done:
                step = first_step + b.select(b.argument("reverse") > 0, steps - 1 - done, done)
                rows, back = step_rows(b, at.lengths, first_step, step), (step & 1) > 0
                for part in range(len(PARTS[self.cell])):
                    with team.phase(back) as number:
                        self._step(b, at, Unit(b, self.blocking, number), part, rows, done & 1, back)
        return b.module

    def _start(self, b: KernelBuilder, at: Arrays, unit: Unit) -> None:
        """A sequence may become live at a step of either parity."""
        with b.loop(unit.count, unit.type.lanes) as within:
            for spot in unit.spots(b.argument("batch"), within):
                for copy in range(2):
                    self.store_factor(spot, _factors(b, at, copy), spot.load(at.h))

    def _step(
        self, b: KernelBuilder, at: Arrays, unit: Unit, part: int, rows: StepRows, parity: Value, back: Value
    ) -> None:
        gates = range(sum(PARTS[self.cell][:part]), sum(PARTS[self.cell][: part + 1]))
        pitch, gate_stride = b.argument("projected_pitch"), b.argument("gate_stride")
        projected = [at.projected + (rows.first * pitch + gate * gate_stride) for gate in gates]

        def lines(spot: Spot) -> list[tuple[Value, Index]]:
            found = [spot.line(each, pitch="projected_pitch") for each in projected]
            if self.training:
                found += [spot.line(at.previous, rows.first), *spot.kept_lines(self.cell, at.gates, rows)]
            return [*found, spot.line(at.outputs, rows.first, "output_pitch")]

        factors, panels = (_factors(b, at, RESET), at.later_panels) if part else (_factors(b, at, parity), at.panels)
        unit.multiply(part, len(gates), factors, b.argument("pitch"), rows.live, panels, Soon(rows.live, lines), back)
        with b.loop(unit.count, unit.type.lanes) as within:
            for spot in unit.spots(rows.live, within):
                of_x, of_h = [spot.load(each, pitch="projected_pitch") for each in projected], spot.sums(len(gates))
                of_x, of_h = (
                    [total + spot.shared(at.vectors, biases + gate) for gate, total in zip(gates, totals)]
                    for biases, totals in ((B_IH, of_x), (B_HH, of_h))
                )
                cell = _Cell(self, at, spot, rows, _factors(b, at, 1 - parity))
                getattr(cell, "update" if part else self.cell)(of_x, of_h)

    def store_factor(self, spot: Spot, factors: Value, value: Value) -> None:
        b, operand, lanes = spot.b, self.blocking.operand, self.blocking.lanes
        for part, rank in zip(spot.parts(value), spot.ranks):
            if self.blocking.tile.step_inputs > 1:  # A pair of terms may reach past the last hidden unit.
                left = b.broadcast(b.convert(spot.unit.count - spot.within, I32), lanes)
                part = b.select(lane_numbers(b, I32.times(lanes)) < left, part, 0)
            floats.store(b, operand, part, factors + (rank * b.argument("pitch") + spot.hidden * operand.size))


class _Cell:
    """A method for each kind of step. It gets what x and what h add to the gates, with their biases."""

    def __init__(self, kernel: Recurrence, at: Arrays, spot: Spot, rows: StepRows, next_factors: Value) -> None:
        self._b, self._kernel, self._at, self._spot = spot.b, kernel, at, spot
        self._rows, self._next_factors = rows, next_factors

    def relu(self, of_x: list[Value], of_h: list[Value]) -> None:
        self._keep(0, h := self._b.at_least(of_x[0] + of_h[0], 0))
        self._finish(h)

    def tanh(self, of_x: list[Value], of_h: list[Value]) -> None:
        self._keep(0, h := tanh(self._b, of_x[0] + of_h[0]))
        self._finish(h)

    def lstm(self, of_x: list[Value], of_h: list[Value], peeks: bool = False) -> None:
        b, spot, at, totals = self._b, self._spot, self._at, [x + h for x, h in zip(of_x, of_h)]

        def gate(total: Value, peephole: int, c: Value) -> Value:
            return sigmoid(b, b.fma(spot.shared(at.vectors, PEEPHOLES + peephole), c, total) if peeks else total)

        old_c = spot.load(at.c)
        i, f, g = gate(totals[0], 0, old_c), gate(totals[1], 1, old_c), tanh(b, totals[2])
        c = b.fma(f, old_c, i * g)
        o = gate(totals[3], 2, c)
        spot.store(c, at.c)
        self._keep(0, i, f, g, o, old_c)
        self._finish(o * tanh(b, c))

    peephole_lstm = functools.partialmethod(lstm, peeks=True)

    def gru(self, of_x: list[Value], of_h: list[Value]) -> None:
        r, z = (sigmoid(self._b, of_x[gate] + of_h[gate]) for gate in range(2))
        n = tanh(self._b, self._b.fma(r, of_h[2], of_x[2]))
        self._keep(0, r, z, n, of_h[2])
        self._blend(z, n)

    def reset_first(self, of_x: list[Value], of_h: list[Value]) -> None:
        """Its first half. `update` is the second."""
        spot, at, (r, z) = self._spot, self._at, (sigmoid(self._b, x + h) for x, h in zip(of_x, of_h))
        reset = r * spot.load(at.h)
        self._kernel.store_factor(spot, _factors(self._b, at, RESET), reset)
        spot.store(z, at.c)
        self._keep(0, r, z)
        if self._kernel.training:
            spot.store(reset, at.reset, self._rows.first)

    def update(self, of_x: list[Value], of_h: list[Value]) -> None:
        self._keep(2, n := tanh(self._b, of_x[0] + of_h[0]))
        self._blend(self._spot.load(self._at.c), n)

    def _blend(self, z: Value, n: Value) -> None:
        self._finish(self._b.fma(z, self._spot.load(self._at.h), (1 - z) * n))

    def _finish(self, h: Value) -> None:
        spot, at = self._spot, self._at
        if self._kernel.training:
            spot.store(spot.load(at.h), at.previous, self._rows.first)
        spot.store(h, at.h)
        spot.store(h, at.outputs, self._rows.first, "output_pitch")
        self._kernel.store_factor(spot, self._next_factors, h)

    def _keep(self, first: int, *values: Value) -> None:
        if self._kernel.training:
            for value, addresses in zip(values, self._spot.kept(self._kernel.cell, self._at.gates, self._rows)[first:]):
                self._spot.write(value, addresses)


def _factors(b: KernelBuilder, at: Arrays, copy: Index) -> Value:
    return at.factors + copy * b.argument("batch") * b.argument("pitch")
