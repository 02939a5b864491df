"""A copy on a CPU as the dispatcher sees it. Unless it transposes, it is one pass over runs, at the speed of memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import elementwise
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import Type, Value
from dnnkit.core.dtypes import INT32
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.copy.cpu import transposing
from dnnkit.ops.copy.cpu.conversion import converted
from dnnkit.ops.copy.problem import CopyProblem
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer


class Converting(NamedTuple):
    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        return lambda runs, span: converted(b, runs[0].read(b, span), runs[0].dtype, runs[1].dtype)


def candidates(problem: CopyProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    x, out = problem.arrays
    loops = merged(Loop(out.shape[d], (x.strides[d], out.strides[d])) for d in out.order)
    cycles = problem.bytes_moved / BYTES_A_CYCLE
    if work := transposing.work(loops, x.dtype, out.dtype):
        return [offer("blocks", work, cycles, settings, 2)]
    arrays = (x, out) if problem.converts else _in_words(x, out, loops)
    return [offer("runs", elementwise.work(Converting(), arrays, {}), cycles, settings, 2)]


def _in_words(x: ArraySpec, out: ArraySpec, loops: Sequence[Loop]) -> list[ArraySpec]:
    """Dense runs of any type move as 32-bit words if they can, so they share their kernels."""
    size = x.dtype.size
    if not loops or loops[-1].strides != (size, size) or loops[-1].size * size % INT32.size:
        return [x, out]
    *outer, run = loops
    shape = (*(loop.size for loop in outer), run.size * size // INT32.size)
    return [
        replace(spec, shape=shape, strides=(*(loop.strides[place] for loop in outer), INT32.size), dtype=INT32)
        for place, spec in enumerate((x, out))
    ]
