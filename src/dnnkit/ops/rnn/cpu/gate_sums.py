"""The gradient of an input that was added to every gate: the sum of theirs. The caches bound its speed."""

from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.targets import Target
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.rnn.problem import RnnProblem

_ROWS = 32  # of a task


class GateSums(NamedTuple):
    target: Target
    dtype: DType  # of the gates' gradients
    gates: int
    adds: bool

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type = floats.sum_type(b, self.dtype)
        with b.tasks() as task, b.loop(b.at_most(b.word(2) - task * _ROWS, _ROWS)) as within:
            row, hidden = task * _ROWS + within, b.argument("hidden")
            with b.loop(hidden, type.lanes) as column:
                source = b.array(0) + (row * b.argument("gradient_pitch") + column * self.dtype.size)
                target = b.array(1) + (row * b.argument("pitch") + column * self.dtype.accumulator.size)
                terms = [floats.load(b, self.dtype, source + hidden * (n * self.dtype.size)) for n in range(self.gates)]
                b.store(sum(terms[1:], terms[0] + b.load(type, target) if self.adds else terms[0]), target)
        return b.module


def gate_summer(
    problem: RnnProblem, dtype: DType, pitches: tuple[int, int], settings: Settings, *, adds: bool
) -> Callable[[int, int, int, int], None]:
    """It takes 0, the gates' gradients, the rows of dx, and their number."""
    kernel, rows = GateSums(targets.current(dtype), dtype, problem.gates, adds), problem.steps * problem.batch
    arguments = {"hidden": problem.hidden, "gradient_pitch": pitches[0], "pitch": pitches[1]}
    work = Work(kernel, max(ceil_div(rows, _ROWS), 1), arguments, {})
    return Launch(work, 3, threads_for(rows * problem.gates * problem.hidden / 4), settings).run
