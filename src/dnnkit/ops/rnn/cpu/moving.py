"""Moving sequences between a caller's array, of any strides and type, and our rows. The caches bound its speed.

States, biases and peepholes move the same way: a pass of the states is a step, and a gate of a bias is a sequence.
"""

from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import I64
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.rnn.cpu.schedule import step_rows

# Takes 0, the caller's array, our rows, the schedule's order and lengths, the first step, and the number of steps.
Move = Callable[[int, int, int, int, int, int, int], None]

_TASK = 16384  # elements


class Moving(NamedTuple):
    target: Target
    dtype: DType
    is_dense: bool
    outwards: bool  # Then a sequence that has ended gets zeros.

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type, size = floats.sum_type(b, self.dtype), self.dtype.accumulator.size
        with b.tasks() as task:
            array, rows, order, lengths = map(b.array, range(4))
            first_step, steps, share, width = b.word(4), b.word(5), b.argument("share"), b.argument("width")
            with b.loop(b.at_most(steps - task * share, share)) as index:
                step = first_step + task * share + index
                first, live = step_rows(b, lengths, first_step, step)
                with b.loop(b.argument("batch") if self.outwards else live) as rank:
                    start = array + (step * b.argument("step") + b.load(I64, order + 8 * rank) * b.argument("sequence"))
                    theirs = Run(start, self.dtype, self.dtype.size if self.is_dense else b.argument("feature"))
                    ours = rows + (first + rank) * b.argument("pitch")
                    for is_live in b.either(rank < live) if self.outwards else [True]:
                        for span in spans(b, width, type.lanes):
                            cell = ours + span.first * size
                            if self.outwards:
                                theirs.store(b, span, b.load(type, cell) if is_live else b.constant(type, 0))
                            else:
                                b.store(theirs.load(b, span), cell)
        return b.module


def mover(spec: ArraySpec, pitch: int, settings: Settings, *, outwards: bool, steps: int | None = None) -> Move:
    """For an array of steps, sequences and features, and at most so many of its steps at once."""
    all_steps, batch, width = spec.shape
    steps, share = all_steps if steps is None else steps, ceil_div(_TASK, max(batch * width, 1))
    kernel = Moving(targets.current(spec.dtype.accumulator), spec.dtype, spec.is_unit_stride(2), outwards)
    arguments = dict(zip(("step", "sequence", "feature"), spec.strides), batch=batch, width=width)
    work = Work(kernel, max(ceil_div(steps, share), 1), arguments | {"pitch": pitch, "share": share}, {})
    return Launch(work, 6, threads_for(steps * batch * width / 4), settings).run
