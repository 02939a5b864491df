"""Arithmetic on a CPU: one pass, bound by memory, or for powers and integer quotients by the arithmetic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import activation, codes
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import F32, F64, I32, Type, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.arithmetic.cpu import pairs
from dnnkit.ops.arithmetic.cpu.power import power
from dnnkit.ops.arithmetic.problem import ArithmeticProblem
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer

_POWER_CYCLES = 6  # for an element

_RING: dict[str, Callable[[Value, Value], Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
}
_ON_FLOATS: dict[str, Callable[[Value, Value], Value]] = _RING | {
    "divide": Value.__truediv__,
    "maximum": lambda x, y: x.builder.select(y.equals(y), x.builder.at_least(x, y), y),
    "minimum": lambda x, y: x.builder.select(y.equals(y), x.builder.at_most(x, y), y),
    "prelu": lambda x, y: x.builder.select(x > 0, x, x * y),
}


class OnFloats(NamedTuple):
    name: str
    form: EpilogueForm

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        parameters = self.form.activation_parameters(b, type)

        def compute(runs: Sequence[Run], span: Span) -> Value:
            x, y = (run.load(b, span) for run in runs[:2])
            if self.name == "power":
                result = power(b, x, y, one_exponent=runs[1].stride == 0)
            else:
                result = _ON_FLOATS[self.name](x, y)
            return activation.activate(b, self.form.activation, result, parameters, inline=True)

        return compute


class OnIntegers(NamedTuple):
    name: str

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        def compute(runs: Sequence[Run], span: Span) -> Value:
            x, y, dtype = runs[0].read(b, span), runs[1].read(b, span), runs[0].dtype
            if self.name in _RING:
                return _RING[self.name](x, y)
            if self.name == "divide":
                return _quotient(b, x, y, dtype)
            return b.math(("s" if dtype.limits[0] else "u") + {"maximum": "max", "minimum": "min"}[self.name], x, y)

        return compute


def _quotient(b: Builder, x: Value, y: Value, dtype: DType) -> Value:
    """No processor divides vectors of integers, but a floating quotient with bits to spare truncates to the same."""
    negates = y.equals(-1 if dtype.limits[0] else 0)
    divisor = b.select(y.equals(0) | negates, 1, y)
    if dtype.size == 8:
        quotient = b.emit(x.type, f"sdiv {x}, {divisor.name}")
    else:
        real = x.type.of(F32 if dtype.size == 1 else F64)
        above, below = (b.convert(codes.from_codes(b, each, dtype), real) for each in (x, divisor))
        quotient = b.convert(b.convert(above / below, x.type.of(I32)), x.type)
    return b.select(y.equals(0), 0, b.select(negates, -x, quotient))


def candidates(problem: ArithmeticProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    name, form = problem.operation, EpilogueForm.of(problem.epilogue)
    work = pairs.work(OnIntegers(name) if problem.out.dtype.is_integer else OnFloats(name, form), problem)
    computing = _POWER_CYCLES * (name == "power") + activation.is_long(form.activation)
    return [offer("runs", work, problem.bytes_moved / BYTES_A_CYCLE + problem.out.size * computing, settings, 3)]
