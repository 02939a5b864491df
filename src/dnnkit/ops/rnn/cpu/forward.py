"""A forward call as a list of launches. For a stretch of steps: gather x, project it, run the time loop, scatter y.

Inference in one direction takes each stretch through all the layers, so its workspace does not grow with the length.
Otherwise a pass takes the whole sequence before the next starts.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.matmul.cpu.blocking import Blocking
from dnnkit.ops.matmul.cpu.packing import Packer, Packing
from dnnkit.ops.matmul.cpu.product import Product
from dnnkit.ops.rnn.cpu import recurrence, reserve
from dnnkit.ops.rnn.cpu.areas import NOWHERE, Area, in_place, row_pitch
from dnnkit.ops.rnn.cpu.driver import Call, Driver
from dnnkit.ops.rnn.cpu.moving import Move, mover
from dnnkit.ops.rnn.cpu.products import cheapest, matrix, transposed
from dnnkit.ops.rnn.cpu.schedule import Stretch
from dnnkit.ops.rnn.problem import Operand, RnnProblem


class _Pass(NamedTuple):
    number: int
    packers: list[tuple[Packer | None, int, int]]  # each with the slot of its matrix, and an offset in the workspace
    gather: Move | None
    project: Callable[..., None] | None
    recur: Callable[..., None]
    scatter: Move | None
    inputs: Area
    outputs: Area
    states: tuple[Area, ...]  # h, c, vectors and factors
    kept: tuple[Area, ...]


class Forward(Driver):
    def __init__(self, problem: RnnProblem, blocking: Blocking, settings: Settings, steps: int) -> None:
        """`steps` are those of a stretch."""
        super().__init__(problem, blocking, settings, backward=False)
        self._steps, self._stretches = steps, ceil_div(problem.steps, steps)
        self._is_layerwise = problem.directions == 2 or problem.training or self._stretches <= 1
        take, passes = self.room.take, range(len(problem.passes))
        self._reserve = reserve.layout(problem, problem.reserve.slot) if problem.reserve else None
        self._vectors = take(len(passes) * recurrence.VECTORS, self.pitch)
        self._factors = take(recurrence.FACTORS * problem.batch, self.pitch)
        self._projected = self._rows(problem.gates * problem.hidden, whole=False)
        self._x, self._y = in_place(problem, problem.x), in_place(problem, problem.y)
        self._sequences = [*self._layer_inputs(), self._y or self._rows(problem.hidden, whole=False)]
        self._projections = [self._projection(number) for number in passes]
        self.jobs += [(each, self._stretches) for each in self._projections if each]
        self._panels = self._room_for_panels()

    def _rows(self, width: int, *, whole: bool) -> Area:
        steps = self.problem.steps if whole else self._steps
        return self.room.take(steps * self.problem.batch, row_pitch(width, self.sums), whole=whole)

    def _layer_inputs(self) -> list[Area]:
        problem = self.problem
        if self._reserve:
            return self._reserve.inputs
        between = [self._rows(problem.inputs(1), whole=self._is_layerwise) for _ in range(min(problem.layers - 1, 2))]
        first = self._x or self._rows(problem.inputs(0), whole=False)
        return [first, *(between[n % 2] for n in range(problem.layers - 1))]

    def _projection(self, number: int) -> Product | None:
        """Weights that several stretches share are packed once."""
        problem, layer = self.problem, number // self.problem.directions
        if (w_ih := problem.passes[number].w_ih) is None:
            return None
        rows, weights = self._steps * problem.batch, transposed(w_ih.spec)
        inputs = matrix(rows, problem.inputs(layer), self._sequences[layer].pitch, self.sums)
        projected = matrix(rows, problem.gates * problem.hidden, self._projected.pitch, self.sums)
        return cheapest(
            inputs, replace(weights, packed=weights.packed or self._stretches > 1), projected, problem.dtype
        )

    def _packings(self, number: int) -> list[tuple[Operand, Packing | None]]:
        """Those of w_hh, and last that of w_ih, if it has one."""
        weights, projection = self.problem.passes[number], self._projections[number]
        packings: list[tuple[Operand, Packing | None]] = [(weights.w_hh, each) for each in self.loops[number].packings]
        if weights.w_ih and projection:
            packings.append((weights.w_ih, None if projection.on_the_fly else projection.packing))
        return packings

    def _room_for_panels(self) -> list[list[int]]:
        """The offset of each packing of each pass. Passes that run one after another share the room."""
        offsets, start, end = [], self.room.nbytes, self.room.nbytes
        for number in range(len(self.problem.passes)):
            self.room.nbytes = start if self._is_layerwise else end
            sizes = [each.nbytes if each and not of.spec.packed else 0 for of, each in self._packings(number)]
            offsets.append([self.room.take(1, size).offset for size in sizes])
            end = max(end, self.room.nbytes)
        self.room.nbytes = end
        return offsets

    def _compile(self) -> None:
        problem = self.problem
        self._before = self.move_states(problem.h0, problem.c0)
        self._after = self.move_states(problem.h, problem.c, outwards=True)
        for number, weights in enumerate(problem.passes):
            vectors = [(weights.b_ih, problem.gates, recurrence.B_IH), (weights.b_hh, problem.gates, recurrence.B_HH)]
            if weights.peepholes:
                vectors.append((weights.peepholes, 3, recurrence.PEEPHOLES))
            for operand, gates, row in vectors:
                area = self._vectors.moved((number * recurrence.VECTORS + row) * self.pitch)
                self._before.append(self.load_gates(operand, gates, area))
        passes = [self._pass(number) for number in range(len(problem.passes))]
        self._groups = [[each] for each in passes] if self._is_layerwise else [passes]

    def _pass(self, number: int) -> _Pass:
        problem, settings, projection = self.problem, self.settings, self._projections[number]
        layer, direction = divmod(number, problem.directions)
        inputs, outputs, half = *self._sequences[layer : layer + 2], problem.hidden * self.sums.size
        gather = scatter = None
        if layer == 0 and not self._x and not (direction and inputs.whole):
            gather = mover(problem.x.spec, inputs.pitch, settings, outwards=False, steps=self._steps)
        if layer == problem.layers - 1 and not self._y:
            y = replace(problem.y.spec, shape=(problem.steps, problem.batch, problem.hidden))
            scatter = mover(y, outputs.pitch, settings, outwards=True, steps=self._steps)
        arguments = {
            "projected_pitch": (self._projected if projection else inputs).pitch,
            "gate_stride": half if projection else 0,
            "output_pitch": outputs.pitch,
        }
        states = [each.moved(number * problem.batch * self.pitch) for each in (self.h, self.c)]
        packings = zip(self._packings(number), self._panels[number])
        return _Pass(
            number=number,
            packers=[(each and each.packer(settings), of.slot, offset) for (of, each), offset in packings],
            gather=gather,
            project=self.launch(projection) if projection else None,
            recur=self.loop_launch(self.loops[number], len(recurrence.Arrays._fields) + 2, arguments),
            scatter=scatter,
            inputs=inputs,
            outputs=outputs if scatter else outputs.moved(direction * half),
            states=(*states, self._vectors.moved(number * recurrence.VECTORS * self.pitch), self._factors),
            kept=self._reserve.passes[number] if self._reserve else (NOWHERE,) * 3,
        )

    def _run(self, call: Call) -> None:
        problem, at, stretches = self.problem, call.at, call.schedule.stretches(self._steps)
        for chore in self._before:
            chore(at, call.schedule)
        for group in self._groups:
            layer, direction = divmod(group[0].number, problem.directions)
            if self.dropper and layer and not direction:
                self.dropper.drop(group[0].inputs.at(at), call.schedule, call.numbers, layer - 1)
            panels = [
                [
                    packer.panels(call.arrays[slot], at[slot], at[-1] + offset) if packer else at[slot]
                    for packer, slot, offset in each.packers
                ]
                for each in group
            ]
            for stretch in reversed(stretches) if direction else stretches:
                for each, own in zip(group, panels):
                    self._run_stretch(call, each, own, stretch)
        for chore in self._after:
            chore(at, call.schedule)

    def _run_stretch(self, call: Call, own: _Pass, panels: list[int], stretch: Stretch) -> None:
        problem, at, schedule, (first_step, steps, row, rows) = self.problem, call.at, call.schedule, stretch
        layer, direction = divmod(own.number, problem.directions)
        inputs = projected = own.inputs.at(at, row)
        outputs = own.outputs.at(at, row)
        if own.gather:
            own.gather(0, at[problem.x.slot], inputs, schedule.order, schedule.lengths, first_step, steps)
        if own.project:
            projected = self._projected.at(at)
            own.project(call.scratch, inputs, panels[-1], 0, projected, rows, problem.inputs(layer))
        states, kept = [each.at(at) for each in own.states], [each.at(at, row) for each in own.kept]
        own.recur(call, *states, projected, outputs, *kept, *(panels * 2)[:2], first_step, steps)
        if own.scatter:
            y = at[problem.y.slot] + direction * problem.hidden * problem.y.spec.strides[2]
            own.scatter(0, y, outputs, schedule.order, schedule.lengths, first_step, steps)
