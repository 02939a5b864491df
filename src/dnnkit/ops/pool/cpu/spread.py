"""The gradient of a global average: every cell of a plane gets the same share of dy, at the speed of memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import elementwise
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import Type, Value
from dnnkit.ops.pool.problem import PoolProblem


class Spread(NamedTuple):
    form: EpilogueForm

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        share = b.real("share", type)
        return lambda runs, span: self.form.blend(b, runs[0].load(b, span) * share, lambda: runs[1].load(b, span))


def work(problem: PoolProblem) -> Work:
    """The strides of dy are 0 on its axes of size 1, so it broadcasts as it is."""
    arguments = epilogue_arguments(problem.epilogue) | {"share": 1 / problem.taps}
    arrays = problem.pooled, problem.image
    return elementwise.work(Spread(EpilogueForm.of(problem.epilogue)), arrays, arguments)
