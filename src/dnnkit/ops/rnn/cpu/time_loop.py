"""Planning a pass's time loop, in either direction: the packed form of w_hh, the units of a step, and their cost."""

import math
from dataclasses import dataclass

from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop
from dnnkit.ops.matmul.cpu.blocking import WIDEST, Blocking, segment_of
from dnnkit.ops.matmul.cpu.packing import Packing
from dnnkit.ops.rnn.cpu.areas import row_pitch
from dnnkit.ops.rnn.cpu.recurrence import Recurrence
from dnnkit.ops.rnn.cpu.reserve import cell_of
from dnnkit.ops.rnn.cpu.reversal import Reversal
from dnnkit.ops.rnn.cpu.team import team_arguments
from dnnkit.ops.rnn.cpu.units import PARTS
from dnnkit.ops.rnn.problem import RnnProblem

_MOST_ROWS = 96  # of a unit
_FEWEST_SUMS = 512  # of a unit, whose gates then hide each other's latency
_UNITS_A_THREAD = 2
_GATE_CYCLES = 20  # for a vector
_PHASE_CYCLES = 300


@dataclass(frozen=True)
class TimeLoop:
    problem: RnnProblem
    number: int  # of the pass
    blocking: Blocking
    backward: bool

    @property
    def cell(self) -> str:
        return cell_of(self.problem, self.number)

    @cached_property
    def packings(self) -> list[Packing]:
        """One for each product of a step."""
        w_hh, hidden, parts = self.problem.passes[self.number].w_hh.spec, self.problem.hidden, PARTS[self.cell]
        packings = []
        for part, gates in enumerate(parts):
            of_gates = Loop(hidden * (gates if self.backward else 1), w_hh.strides[:1])
            terms, columns = (of_gates, Loop(hidden, w_hh.strides[1:]))[:: 1 if self.backward else -1]
            more = {"sections": 1 if self.backward else gates, "offset": sum(parts[:part]) * hidden * w_hh.strides[0]}
            packings.append(Packing.of(self.blocking, w_hh.dtype, terms, columns, **more))
        return packings

    @cached_property
    def step_cycles(self) -> float:
        problem, blocking = self.problem, self.blocking
        blocks = ceil_div(problem.batch, _MOST_ROWS)
        products = sum(
            blocking.cycles(problem.batch, each.terms, each.panels * blocking.width, blocks) for each in self.packings
        )
        gates = problem.batch * (problem.gates + 1) * ceil_div(problem.hidden, blocking.lanes) * _GATE_CYCLES
        return products + gates + _PHASE_CYCLES * len(self.packings)

    @property
    def cycles(self) -> float:
        """With the packing that a call does."""
        is_packed = self.problem.passes[self.number].w_hh.spec.packed
        return self.problem.steps * self.step_cycles + sum(each.cycles for each in self.packings) * (not is_packed)

    def work(self, threads: int) -> Work:
        """More threads make smaller units, which changes no sum."""
        problem, blocking, batch = self.problem, self.blocking, max(self.problem.batch, 1)
        sections = [each.sections for each in self.packings]
        least = math.lcm(*(math.lcm(WIDEST * each, blocking.span) // each for each in sections))
        wanted, pieces = threads * _UNITS_A_THREAD if threads > 1 else 1, ceil_div(problem.hidden, least)

        rows = even_share(batch, _MOST_ROWS)
        if pieces * ceil_div(batch, rows) < threads:
            rows = min(round_up(ceil_div(batch, ceil_div(threads, pieces)), blocking.rows), rows)
        blocks = ceil_div(batch, rows)
        most = max(_FEWEST_SUMS // (even_share(batch, _MOST_ROWS) * least * sections[0]), 1)
        hidden = least * max(min(most, pieces * blocks // wanted, pieces), 1)
        units, size = ceil_div(problem.hidden, hidden) * blocks, blocking.operand.accumulator.size

        arguments = team_arguments(min(threads, units), units) | {
            **{"batch": problem.batch, "hidden": problem.hidden, "reverse": self.number % problem.directions},
            **{"blocks": blocks, "unit_rows": rows, "unit_hidden": hidden},
            "looks_ahead": blocking.looks_ahead(rows, sum(each.nbytes for each in self.packings)),
            "sum_pitch": (sum_pitch := odd_lines(hidden * sections[0] * size)),
            "pitch": row_pitch(problem.hidden, problem.dtype.accumulator),
        }
        for part, packing in enumerate(self.packings):
            arguments |= {f"{name}{part}": getattr(packing, name) for name in ("terms", "panels", "panel_bytes")}
            arguments[f"segment{part}"] = segment_of(packing.terms)
        kernel = Reversal(blocking, self.cell) if self.backward else Recurrence(blocking, self.cell, problem.training)
        return Work(kernel, min(threads, units), arguments, {"sums": rows * sum_pitch, "zeros": blocking.span * size})
