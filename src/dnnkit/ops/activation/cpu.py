"""Activations and their gradients on a CPU: one pass, bound by memory, or for the long ones by the multipliers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import activation, elementwise
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import Type, Value
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.activation.problem import ActivationProblem
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer


class Forward(NamedTuple):
    form: EpilogueForm
    propagate_nan: bool

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        parameters = self.form.activation_parameters(b, type)

        def compute(runs: Sequence[Run], span: Span) -> Value:
            x = runs[0].load(b, span)
            x = x if self.propagate_nan else b.select(x.equals(x), x, 0)
            y = activation.activate(b, self.form.activation, x, parameters, inline=True)
            return self.form.blend(b, y, lambda: runs[1].load(b, span))

        return compute


class Backward(NamedTuple):
    form: EpilogueForm
    from_output: bool
    has_flats: bool

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        name, parameters = self.form.activation, self.form.activation_parameters(b, type)

        def compute(runs: Sequence[Run], span: Span) -> Value:
            dy, x = (run.load(b, span) for run in runs[:2])
            if self.from_output:
                slope = activation.slope_from_output(b, name, x, parameters)
            else:
                slope = activation.slope(b, name, x, parameters, inline=True)
            dx = b.select(slope.equals(0), 0, dy * slope) if self.has_flats else dy * slope
            return self.form.blend(b, dx, lambda: runs[2].load(b, span))

        return compute


def candidates(problem: ActivationProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    epilogue = replace(problem.epilogue, activation=problem.activation)
    form, is_long = EpilogueForm.of(epilogue), activation.is_long(problem.activation.name)
    operation: elementwise.Operation = Forward(form, problem.propagate_nan)
    if problem.dy:
        operation = Backward(form, problem.from_output, problem.activation.has_flats)
    work = elementwise.work(operation, problem.arrays, epilogue_arguments(epilogue), exact=form.is_exact)
    cycles = problem.bytes_moved / BYTES_A_CYCLE + problem.out.size * is_long
    return [offer("runs", work, cycles, settings, len(problem.arrays))]
