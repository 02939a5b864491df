"""One row times a matrix that is read where it lies, once, in the order of its memory. The caches bound its speed.

If a column's terms lie side by side, the lanes run along them and are added up at the end. Otherwise the lanes run
along the columns, whose sums wait in the nearest cache while a few rows at a time pass over them.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import DotTile
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import DType
from dnnkit.ops.matmul.cpu.batches import batch_start
from dnnkit.ops.matmul.cpu.ends import Ends
from dnnkit.ops.matmul.cpu.tiled import TERMS
from dnnkit.ops.matmul.problem import OUT, A, B

STREAMS = 8  # of the matrix, that are read side by side


class SingleRow(NamedTuple):
    """A task is some columns of one product."""

    target: Target
    row: DType
    row_is_dense: bool
    matrix: DType
    dense: str | None  # "columns" or "terms", if those of the matrix lie side by side
    ends: Ends
    loops: int

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type, size = floats.sum_type(b, self.row), self.row.accumulator.size
        with b.tasks() as task:
            width, segment, all_terms = b.argument("group_columns"), b.argument("segment"), b.word(TERMS)
            product, first = task // b.argument("groups"), task % b.argument("groups") * width
            row, matrix, out = (batch_start(b, product, self.loops, array) for array in (A, B, OUT))
            count = b.at_most(b.argument("columns") - first, width)
            self.ends.start(b, b.scratch("sums"), first, count, width + STREAMS)
            with b.loop(all_terms, segment) as first_term:
                terms = b.at_most(all_terms - first_term, segment)
                stride = self.row.size if self.row_is_dense else b.argument("a.term")
                for span in spans(b, terms, type.lanes):
                    values = Run(row + first_term * stride, self.row, stride).load(b, span)
                    b.store(values, b.scratch("row") + span.first * size)
                corner = matrix + (first * b.argument("b.column") + first_term * b.argument("b.term"))
                (self._along_terms if self.dense == "terms" else self._along_columns)(b, corner, count, terms)
                self.ends.carry(b, 0, count, first_term, first_term + terms >= all_terms)
            self.ends.finish(b, b.scratch("sums"), out + first * b.argument("out.column"), count)
        return b.module

    def _along_terms(self, b: KernelBuilder, corner: Value, count: Value, terms: Value) -> None:
        """Columns that are missing repeat the last."""
        type, size = floats.sum_type(b, self.row), self.row.accumulator.size
        tile = DotTile(self.row.accumulator, type.lanes, min(STREAMS, type.lanes))
        row, stride = b.scratch("row"), b.argument("b.column")
        with b.loop(count, tile.outputs) as first:
            starts = [corner + b.at_most(first + index, count - 1) * stride for index in range(tile.outputs)]
            sums = tile.start(b, [b.constant(type, 0)])
            for span in spans(b, terms, type.lanes):
                x = b.load(type, row + span.first * size)
                for total, start in zip(sums, starts):
                    total.set(b.fma(x, Run(start, self.matrix, self.matrix.size).load(b, span), total.get()))
            totals, address = b.resize(tile.finish(b, sums)[0], tile.outputs), b.scratch("sums") + first * size
            b.store(totals + b.load(totals.type, address), address)

    def _along_columns(self, b: KernelBuilder, corner: Value, count: Value, terms: Value) -> None:
        type, size = floats.sum_type(b, self.row), self.row.accumulator.size
        stride = self.matrix.size if self.dense else b.argument("b.column")
        row, partial, sums, whole = b.scratch("row"), b.scratch("partial"), b.scratch("sums"), terms & -STREAMS
        with b.loop(count, type.lanes) as column:
            b.store(b.constant(type, 0), partial + column * size)
        for start, length, together in ((b.index(0), whole, STREAMS), (whole, terms - whole, 1)):
            with b.loop(length, together) as step:
                own = [start + step + index for index in range(together)]
                factors = [b.broadcast(b.load(type.times(0), row + term * size), type.lanes) for term in own]
                runs = [Run(corner + term * b.argument("b.term"), self.matrix, stride) for term in own]
                for span in spans(b, count, type.lanes):
                    total = b.load(type, partial + span.first * size)
                    for factor, run in zip(factors, runs):
                        total = b.fma(factor, run.load(b, span), total)
                    b.store(total, partial + span.first * size)
        with b.loop(count, type.lanes) as column:
            b.store(b.load(type, sums + column * size) + b.load(type, partial + column * size), sums + column * size)
