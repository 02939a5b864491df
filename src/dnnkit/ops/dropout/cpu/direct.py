"""Dropout on a CPU as the dispatcher sees it. With a given mask it is one pass, at the speed of memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnkit.backends.cpu import elementwise
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import I8, Type, Value
from dnnkit.core.arrays import numpy_address
from dnnkit.core.settings import Settings
from dnnkit.dispatch import algorithm
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.dropout.cpu import drawing, numbers
from dnnkit.ops.dropout.problem import Chances, DropoutProblem


class Masked(NamedTuple):
    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        scale = numbers.number(b, numbers.SCALE, type)
        counted = b.broadcast(b.select(b.lane(scale, 0).equals(0), 0, b.constant(I8, -1)), type.lanes)
        return lambda runs, span: b.select(
            (runs[1].read(b, span) & counted).differs(0), runs[0].load(b, span) * scale, 0
        )


def candidates(problem: DropoutProblem, settings: Settings) -> list[algorithm.Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    generator, mask = problem.generator, 3 if problem.draws else 1

    def finish(launch: algorithm.Run, workspace_bytes: int) -> algorithm.OpenKernel:
        def bind(chances: Chances) -> algorithm.Run:
            record = numbers.packed(chances, generator)

            def run(arrays: Sequence[Any], at: list[int]) -> None:
                launch(arrays, [at[0], at[mask], at[2], numpy_address(record)])

            return run

        return algorithm.OpenKernel(bind, workspace_bytes)

    cycles = problem.bytes_moved / BYTES_A_CYCLE
    if problem.draws:
        return [offer("bits", drawing.work(problem), cycles + problem.out.size, settings, 4, finish)]
    work = elementwise.work(Masked(), (problem.x, problem.mask, problem.out), {})
    return [offer("runs", work, cycles, settings, 4, finish)]
