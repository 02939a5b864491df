"""Dropout between layers, in place on our rows. The generator, which is `dk.dropout`'s, bounds its speed."""

from typing import NamedTuple

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import BOOL, I64
from dnnkit.core.arrays import numpy_address
from dnnkit.core.dtypes import DType
from dnnkit.core.settings import Settings
from dnnkit.ops.dropout.cpu.numbers import PLACE, SCALE, number, packed
from dnnkit.ops.dropout.cpu.streams import Philox
from dnnkit.ops.dropout.problem import DropoutProblem
from dnnkit.ops.rnn.cpu.areas import row_pitch
from dnnkit.ops.rnn.cpu.schedule import Schedule, step_rows
from dnnkit.ops.rnn.problem import Numbers, RnnProblem

_PIECE = 4096  # draws at a time


class Dropping(NamedTuple):
    """A task is a step."""

    target: Target
    dtype: DType

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type, stream, bits = floats.sum_type(b, self.dtype), Philox(b), b.stack((_PIECE + Philox.slack) // 8 + 16)
        rows, order, lengths = map(b.array, range(PLACE))
        width, scale = b.argument("width"), number(b, SCALE, type)
        with b.tasks() as step:
            first, live = step_rows(b, lengths, b.index(0), step)
            with b.loop(live) as rank, b.loop(width, _PIECE) as start:
                position = (step * b.argument("batch") + b.load(I64, order + 8 * rank)) * width + start
                count = b.at_most(width - start, _PIECE)
                stream.fill(bits, position, count, lambda draws: None)
                with b.loop(count, type.lanes) as column:
                    bit = stream.phase(position) + column
                    flags = b.reinterpret(b.load(I64, bits + (bit >> 3)) >> (bit & 7), BOOL.times(64))
                    cell = rows + ((first + rank) * b.argument("pitch") + (start + column) * self.dtype.size)
                    b.store(b.select(b.resize(flags, type.lanes) & (scale > 0), b.load(type, cell) * scale, 0), cell)
        return b.module


class Dropper:
    def __init__(self, problem: RnnProblem, settings: Settings) -> None:
        sums, width, self._problem = problem.dtype.accumulator, problem.inputs(1), problem
        arguments = {"batch": problem.batch, "width": width, "pitch": row_pitch(width, sums)}
        work = Work(Dropping(targets.current(sums), sums), max(problem.steps, 1), arguments, {})
        self._launch = Launch(work, PLACE + 1, threads_for(2 * problem.y.spec.size), settings)

    def drop(self, rows: int, schedule: Schedule, numbers: Numbers, layer: int) -> None:
        """On the output of that layer, or on its gradient."""
        offset = self._problem.dropout_offset(layer)
        record = packed(DropoutProblem.parameters(p=numbers.dropout, seed=numbers.seed, offset=offset), "philox")
        self._launch.run(0, rows, schedule.order, schedule.lengths, numpy_address(record))
