"""Adding codes on a CPU, in one pass through float32. The vector units bound its speed, the divider among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import activation, codes, lanes
from dnnkit.backends.cpu.epilogue import EpilogueForm
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import F32, I32, Type, Value
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.arithmetic.codings import taking_codings
from dnnkit.ops.arithmetic.cpu import pairs
from dnnkit.ops.arithmetic.problem import QuantizedAddProblem
from dnnkit.ops.cpu_offers import nothing_to_do, offer

_ARRAYS = 3  # The word of each one's Coding follows them.
_CYCLES = 0.5  # for an element


class Adding(NamedTuple):
    form: EpilogueForm

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        register = F32.times(b.target.lanes(FLOAT32))
        parameters, words = self.form.activation_parameters(b, register), [b.word(_ARRAYS + n) for n in range(_ARRAYS)]
        scales = [b.broadcast(b.reinterpret(b.convert(word, I32), F32), register.lanes) for word in words]
        zero_points = [b.broadcast(b.convert(word >> 32, I32), register.lanes) for word in words]
        result_zero = codes.ZeroPoint.of(b, zero_points[-1])

        def dequantized(run: Run, span: Span, scale: Value, zero_point: Value) -> list[Value]:
            stored = lanes.pieces(b, run.read(b, span), register.lanes)
            return [b.convert(codes.from_codes(b, each, run.dtype) - zero_point, register) * scale for each in stored]

        def compute(runs: Sequence[Run], span: Span) -> Value:
            first, second = (dequantized(runs[n], span, scales[n], zero_points[n]) for n in range(2))
            sums = [activation.activate(b, self.form.activation, x + y, parameters) for x, y in zip(first, second)]
            return codes.to_bytes(b, [each / scales[-1] for each in sums], result_zero, runs[-1].dtype)

        return compute


def candidates(problem: QuantizedAddProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    work = pairs.work(Adding(EpilogueForm.of(problem.epilogue)), problem)
    return [offer("runs", work, problem.out.size * _CYCLES, settings, 2 * _ARRAYS, taking_codings)]
