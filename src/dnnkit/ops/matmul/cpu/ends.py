"""What comes before and after the sums of a row: the bias, and the epilogue."""

import functools
from typing import NamedTuple, Self

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.activation import activate
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.values import F64, Index, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.loops import Loop
from dnnkit.ops.matmul.cpu.blocking import LONGEST_SEGMENT
from dnnkit.ops.matmul.problem import BIAS, OUT, MatmulProblem

_MOST_SEGMENTS = 512  # that one running sum takes. With many more, their roundings pass the promised error.


class Ends(NamedTuple):
    epilogue: EpilogueForm
    out: DType
    out_is_dense: bool
    bias: DType | None
    bias_is_dense: bool
    long: bool  # whether the sums move into totals of float64 from time to time

    @classmethod
    def of(cls, problem: MatmulProblem, columns: Loop) -> Self:
        out, bias = problem.out.dtype, problem.bias.dtype if problem.bias else None
        dense = [not dtype or is_dense(columns, array, dtype) for array, dtype in ((OUT, out), (BIAS, bias))]
        long = problem.matrices.terms.size > _MOST_SEGMENTS * LONGEST_SEGMENT
        return cls(EpilogueForm.of(problem.epilogue), out, dense[0], bias, dense[1], long)

    @staticmethod
    def arguments(problem: MatmulProblem, columns: Loop) -> dict[str, float]:
        strides = {"out.column": columns.strides[OUT], "bias.column": columns.strides[BIAS]}
        return epilogue_arguments(problem.epilogue) | strides | {"columns": columns.size}

    @property
    def sums_in_place(self) -> bool:
        """Whether the result itself can hold the sums."""
        return self.out == self.out.accumulator and self.out_is_dense and not (self.epilogue.reads_out or self.long)

    @property
    def changes_sums(self) -> bool:
        return self.epilogue.activation != "identity" or self.epilogue.scales

    def start(self, b: KernelBuilder, sums: Value, first: Value, count: Value, width: Index) -> None:
        """A row of `width` sums starts as the bias of `count` columns, and zeros."""
        type, size = floats.sum_type(b, self.out), self.out.accumulator.size
        with b.loop(width, type.lanes) as column:
            b.store(b.constant(type, 0), sums + column * size)
        if self.bias:
            stride = self.bias.size if self.bias_is_dense else b.argument("bias.column")
            bias = Run(b.array(BIAS) + first * stride, self.bias, stride)
            for span in spans(b, count, type.lanes):
                b.store(bias.load(b, span), sums + span.first * size)

    def scratch(self, sums: int) -> dict[str, int]:
        """The regions for so many sums."""
        return {"sums": sums * self.out.accumulator.size} | ({"totals": 8 * sums} if self.long else {})

    def carry(self, b: KernelBuilder, first: Index, count: Value, first_term: Value, is_last: Value) -> None:
        """After each segment, for those of the sums in scratch. After the last, they hold their totals."""
        if not self.long:
            return
        type, size = floats.sum_type(b, self.out), self.out.accumulator.size
        segment = first_term // b.argument("segment")
        with b.when((segment % _MOST_SEGMENTS).equals(0) | is_last), b.loop(count, type.lanes) as index:
            sums, totals = b.scratch("sums") + (index + first) * size, b.scratch("totals") + (index + first) * 8
            recent = b.convert(b.load(type, sums), type.of(F64))
            total = b.select(segment.equals(0), recent, recent + b.load(recent.type, totals))
            b.store(total, totals)
            b.store(b.select(is_last, b.convert(total, type), 0), sums)

    def finish(self, b: KernelBuilder, sums: Value, out: Value, count: Value) -> None:
        type, form = floats.sum_type(b, self.out), self.epilogue
        row = Run(out, self.out, self.out.size if self.out_is_dense else b.argument("out.column"))
        parameters = form.activation_parameters(b, type)
        for span in spans(b, count, type.lanes):
            total = b.load(type, sums + span.first * self.out.accumulator.size)
            result = activate(b, form.activation, total, parameters)
            row.store(b, span, form.blend(b, result, functools.partial(row.load, b, span)))


def is_dense(loop: Loop, array: int, dtype: DType) -> bool:
    return loop.size <= 1 or loop.strides[array] == dtype.size
