"""A backward call as a list of launches, from the last layer to the first.

Each pass runs its time loop over the whole sequence. Its weights' gradients, and its part of the layer's dx, are then
each one matrix product over all the rows.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core.arrays import numpy_address
from dnnkit.core.settings import Settings
from dnnkit.ops.matmul.cpu.blocking import Blocking
from dnnkit.ops.matmul.cpu.packing import Packer
from dnnkit.ops.matmul.cpu.product import Product
from dnnkit.ops.rnn.cpu import reserve, reversal
from dnnkit.ops.rnn.cpu.areas import Area, in_place, row_pitch
from dnnkit.ops.rnn.cpu.driver import Call, Driver
from dnnkit.ops.rnn.cpu.gate_sums import gate_summer
from dnnkit.ops.rnn.cpu.moving import mover
from dnnkit.ops.rnn.cpu.products import cheapest, column_sums, matrix, transposed
from dnnkit.ops.rnn.cpu.units import PARTS
from dnnkit.ops.rnn.problem import Operand, RnnBackwardProblem


class _Gradient(NamedTuple):
    """Of some gates of a weight: a sum over the rows."""

    job: Any  # a matrix product, or once compiled its launch
    a: Area | None  # None stands for ones
    b: Area
    out: Area
    rows: int
    packer: Packer | None = None  # of b, once compiled


class _Pass(NamedTuple):
    number: int
    packers: list[tuple[Packer, int]]  # of w_hh, each with an offset in the workspace
    reverse: Callable[..., None]
    areas: tuple[Area, ...]  # the time loop's
    gradients: list[_Gradient]
    twins: tuple[Operand, Operand] | None
    spread: Callable[[Call], None]  # adds to the layer's dx


class Backward(Driver):
    def __init__(self, problem: RnnBackwardProblem, blocking: Blocking, settings: Settings) -> None:
        super().__init__(network := problem.forward, blocking, settings, backward=True)
        assert problem.reserve
        self._call, self._reserve = problem, reserve.layout(network, problem.reserve.slot)
        take, passes, self._rows = self.room.take, range(len(network.passes)), network.steps * network.batch
        sections = max(reversal.SECTIONS[loop.cell] for loop in self.loops)
        self._gradients = take(self._rows, row_pitch(sections * network.hidden, blocking.operand))
        self._peepholes = take(3 * len(passes), self.pitch)
        self._dx, self._dy = in_place(network, problem.dx), in_place(network, problem.dy)
        self._sequences = self._layer_gradients()

        self._sums = [self._weight_gradients(number) for number in passes]
        self._spreads = [self._spread(number) for number in passes]
        self.jobs += [(each.job, 1) for own in self._sums for each in own]
        self.jobs += [(each, 1) for each in self._spreads if each]
        plain = [loop for loop, own in zip(self.loops, network.passes) if not own.w_hh.spec.packed]
        self._panels = take(1, max((sum(each.nbytes for each in loop.packings) for loop in plain), default=0))
        self._input_panels = take(1, max(job.packed_bytes for job, _ in self.jobs if isinstance(job, Product)))

    def _layer_gradients(self) -> list[Area]:
        """Each layer's dx, then dy."""
        network, take = self.problem, self.room.take
        held = network.layers - bool(self._dy)
        between = [take(self._rows, row_pitch(network.inputs(1), self.sums)) for _ in range(min(held, 2))]
        dx = self._dx or take(self._rows, row_pitch(network.inputs(0), self.sums))
        return [dx, *(between[layer % 2] for layer in range(held)), *([self._dy] if self._dy else [])]

    def _twins(self, number: int) -> tuple[Operand, Operand] | None:
        """The gradients of the two biases, if the second is a copy of the first."""
        dw, differ = self._call.dweights[number], reversal.recurrent_section(self.loops[number].cell)
        return (dw.b_ih, dw.b_hh) if dw.b_ih and dw.b_hh and not differ else None

    def _sections(self, first: int, count: int) -> tuple[Area, Any]:
        hidden, operand = self.problem.hidden, self.blocking.operand
        area = self._gradients.moved(first * hidden * operand.size)
        return area, matrix(self._rows, count * hidden, area.pitch, operand)

    def _weight_gradients(self, number: int) -> list[_Gradient]:
        network, cell, kept = self.problem, self.loops[number].cell, self._reserve.passes[number]
        dw, dtype, hidden, gates = self._call.dweights[number], network.dtype, network.hidden, network.gates
        recurrent, found = reversal.recurrent_section(cell), []

        factors = [(dw.w_ih, 0, 0, gates, self._reserve.inputs[number // network.directions])]
        for part, count in enumerate(PARTS[cell]):
            first = sum(PARTS[cell][:part])
            factors.append((dw.w_hh, first, recurrent + first, count, kept.reset if part else kept.previous))
        for weight, first, section, count, inputs in factors:
            if weight:
                (area, gradients), width = self._sections(section, count), weight.spec.shape[1]
                out = matrix(count * hidden, width, width * dtype.size, dtype)
                b = matrix(self._rows, width, inputs.pitch, self.sums)
                product = cheapest(transposed(gradients), b, out, dtype)
                start = Area(weight.slot, first * hidden * out.strides[0], 0)
                found.append(_Gradient(product, area, inputs, start, count * hidden))
        b_hh = None if self._twins(number) else dw.b_hh
        for vector, section, count in ((dw.b_ih, 0, gates), (b_hh, recurrent, gates), (dw.peepholes, gates, 3)):
            if vector:
                area, gradients = self._sections(section, count)
                found.append(_Gradient(column_sums(gradients, dtype), None, area, Area(vector.slot, 0, 0), 1))
        return found

    def _spread(self, number: int) -> Product | None:
        network, (layer, direction) = self.problem, divmod(number, self.problem.directions)
        if (w_ih := network.passes[number].w_ih) is None:
            return None
        dx = matrix(self._rows, network.inputs(layer), self._sequences[layer].pitch, self.sums)
        return cheapest(self._sections(0, network.gates)[1], w_ih.spec, dx, network.dtype, adds=direction > 0)

    def _compile(self) -> None:
        problem, network, settings = self._call, self.problem, self.settings
        self._one = np.ones(1, self.sums.numpy)
        self._before = self.move_states(problem.dh, problem.dc)
        self._after = self.move_states(problem.dh0, problem.dc0, outwards=True)
        for number, weights in enumerate(network.passes):
            if weights.peepholes:
                self._before.append(
                    self.load_gates(weights.peepholes, 3, self._peepholes.moved(3 * number * self.pitch))
                )
        dx, dy = self._sequences[0], self._sequences[-1]
        self._gather = None if self._dy else mover(problem.dy.spec, dy.pitch, settings, outwards=False)
        self._scatter = None if self._dx else mover(problem.dx.spec, dx.pitch, settings, outwards=True)
        self._passes = [self._pass(number) for number in range(len(network.passes))]

    def _pass(self, number: int) -> _Pass:
        network, loop, kept = self.problem, self.loops[number], self._reserve.passes[number]
        layer, direction = divmod(number, network.directions)
        dy = self._sequences[layer + 1].moved(direction * network.hidden * self.sums.size)
        arguments = {"output_pitch": dy.pitch, "gradient_pitch": self._gradients.pitch}
        states = [each.moved(number * network.batch * self.pitch) for each in (self.h, self.c)]
        offsets = self._panels.offset, self._panels.offset + loop.packings[0].nbytes
        return _Pass(
            number=number,
            packers=[(each.packer(self.settings), offset) for each, offset in zip(loop.packings, offsets)],
            reverse=self.loop_launch(loop, len(reversal.Arrays._fields) + 1, arguments),
            areas=(
                *states,
                self._peepholes.moved(3 * number * self.pitch),
                dy,
                self._gradients,
                kept.previous,
                kept.gates,
            ),
            gradients=[self._compiled(each) for each in self._sums[number]],
            twins=self._twins(number),
            spread=self._spreader(number),
        )

    def _compiled(self, gradient: _Gradient) -> _Gradient:
        packer = gradient.job.packing.packer(self.settings) if gradient.a and gradient.job.packed_bytes else None
        return gradient._replace(job=self.launch(gradient.job), packer=packer)

    def _spreader(self, number: int) -> Callable[[Call], None]:
        network, product, w_ih = self.problem, self._spreads[number], self.problem.passes[number].w_ih
        gradients, dx = self._gradients, self._sequences[number // network.directions]
        if product is None or w_ih is None:
            pitches = gradients.pitch, dx.pitch
            add = gate_summer(network, self.blocking.operand, pitches, self.settings, adds=number > 0)
            return lambda call: add(0, gradients.at(call.at), dx.at(call.at), call.schedule.whole.rows)
        multiply, terms = self.launch(product), network.gates * network.hidden
        packer = None if product.on_the_fly else product.packing.packer(self.settings)

        def spread(call: Call) -> None:
            at, weights = call.at, call.at[w_ih.slot]
            if packer:
                weights = packer.panels(call.arrays[w_ih.slot], weights, self._input_panels.at(at))
            multiply(call.scratch, gradients.at(at), weights, 0, dx.at(at), call.schedule.whole.rows, terms)

        return spread

    def _run(self, call: Call) -> None:
        problem, network, at, schedule = self._call, self.problem, call.at, call.schedule
        ranks = schedule.order, schedule.lengths, 0, network.steps
        for chore in self._before:
            chore(at, schedule)
        if self._gather:
            self._gather(0, at[problem.dy.slot], self._sequences[-1].at(at), *ranks)
        for layer in reversed(range(network.layers)):
            for own in self._passes[layer * network.directions :][: network.directions]:
                self._run_pass(call, own)
            if self.dropper and layer:
                self.dropper.drop(self._sequences[layer].at(at), schedule, call.numbers, layer - 1)
        if self._scatter:
            self._scatter(0, at[problem.dx.slot], self._sequences[0].at(at), *ranks)
        for chore in self._after:
            chore(at, schedule)

    def _run_pass(self, call: Call, own: _Pass) -> None:
        at, slot = call.at, self.problem.passes[own.number].w_hh.slot
        panels = [packer.panels(call.arrays[slot], at[slot], at[-1] + offset) for packer, offset in own.packers]
        own.reverse(call, *(each.at(at) for each in own.areas), *(panels * 2)[:2], self.problem.steps)
        for multiply, a, b, out, rows, packer in own.gradients:
            if packer:
                packer.launch(0, b.at(at), self._input_panels.at(at), call.schedule.whole.rows)
            operands = a.at(at) if a else numpy_address(self._one), (self._input_panels if packer else b).at(at)
            multiply(call.scratch, *operands, 0, out.at(at), rows, call.schedule.whole.rows)
        if own.twins:
            source, copy = own.twins
            ctypes.memmove(at[copy.slot], at[source.slot], copy.spec.nbytes)
        own.spread(call)
