"""The general product. A task is a block of rows and a group of panels, and takes the sums a segment at a time.

A segment of the block's inputs stays in the core's cache while the panels pass by, so the multipliers bound its speed.
Inputs of the operand's type are read where they lie, by rows or by columns. The others are staged.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType
from dnnkit.ops.matmul.cpu.batches import batch_start
from dnnkit.ops.matmul.cpu.blocking import Block, Blocking
from dnnkit.ops.matmul.cpu.ends import Ends
from dnnkit.ops.matmul.cpu.fetching import Region, listed
from dnnkit.ops.matmul.cpu.panels import Columns, PanelWriter
from dnnkit.ops.matmul.problem import OUT, A, B

ROWS, TERMS = OUT + 1, OUT + 2  # the words that follow the arrays, since an RNN's change with its lengths
BY_COLUMNS_BYTES = 384  # of one term, in a block whose inputs are stored by columns and read in place


class _Inputs(NamedTuple):
    start: Value
    pitch: Index
    step: Index


class _Task(NamedTuple):
    b: Value
    out: Value  # at the block's first row
    rows: Value
    first_column: Value
    columns: Value


class Tiled(NamedTuple):
    blocking: Blocking
    a: DType
    reading: str  # of the inputs: "in place", "by columns", "copied", "gathered" or "transposed"
    on_the_fly: PanelWriter | None  # for weights that are packed a segment of a panel at a time, as they are needed
    ends: Ends
    loops: int

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.blocking.target))
        with b.tasks() as number:
            groups, blocks, height = map(b.argument, ("groups", "blocks", "block_rows"))
            product, first_row = number // groups // blocks, number // groups % blocks * height
            first_column = number % groups * b.argument("group_columns")
            task = _Task(
                b=batch_start(b, product, self.loops, B),
                out=batch_start(b, product, self.loops, OUT) + first_row * b.argument("out.row"),
                rows=b.at_most(b.word(ROWS) - first_row, height),
                first_column=first_column,
                columns=b.at_most(b.argument("columns") - first_column, b.argument("group_columns")),
            )
            a = batch_start(b, product, self.loops, A) + first_row * b.argument("a.row")
            with b.when(task.rows > 0), b.loop(b.at_least(b.word(TERMS), 1), b.argument("segment")) as first_term:
                terms = b.at_most(b.word(TERMS) - first_term, b.argument("segment"))
                key = number // groups * (b.word(TERMS) + 1) + first_term
                inputs = self._inputs(b, a + first_term * b.argument("a.term"), task.rows, terms, key)
                with b.loop(task.columns, self.blocking.span) as column:
                    self._panels(b, task, inputs, column, first_term, terms)
        return b.module

    def _inputs(self, b: KernelBuilder, a: Value, rows: Value, terms: Value, key: Value) -> _Inputs:
        operand, lanes = self.blocking.operand, self.blocking.lanes
        step_bytes = operand.accumulator.size
        if self.reading == "in place":
            return _Inputs(a, b.argument("a.row"), step_bytes)
        if self.reading == "by columns":
            return _Inputs(a, operand.size, b.argument("a.term"))
        staged, pitch = b.scratch("inputs"), b.argument("staged_pitch")
        with b.when_changed("inputs", key):
            if self.reading == "transposed":
                source = Columns(a, rows, terms, self.a.size, b.argument("a.term"))
                writer = PanelWriter(self.a, "columns", operand, operand)
                writer.write(b, source, staged, (rows + (lanes - 1)) & -lanes, pitch // (step_bytes // operand.size))
            else:
                with b.loop(rows) as row:
                    stride = self.a.size if self.reading == "copied" else b.argument("a.term")
                    run = Run(a + row * b.argument("a.row"), self.a, stride)
                    for span in spans(b, terms, lanes):
                        b.prefetch(run.at(span.first) + 2 * b.argument("a.row"))
                        floats.store(b, operand, run.load(b, span), staged + (row * pitch + span.first * operand.size))
        return _Inputs(staged, *((step_bytes, pitch) if self.reading == "transposed" else (pitch, step_bytes)))

    def _panels(
        self, b: KernelBuilder, task: _Task, inputs: _Inputs, column: Value, first_term: Value, terms: Value
    ) -> None:
        """One segment of the sums of a tile's columns, counted from the group's first."""
        blocking, ends, size = self.blocking, self.ends, self.ends.out.accumulator.size
        first, count = task.first_column + column, b.at_most(task.columns - column, blocking.span)
        is_first, is_last = first_term.equals(0), first_term + terms >= b.word(TERMS)
        out, out_pitch = task.out + first * b.argument("out.column"), b.argument("out.row")

        sums, pitch = b.scratch("sums") + column * b.argument("sum_rows") * size, b.index(blocking.span * size)
        in_place = count.equals(blocking.span if ends.sums_in_place else 0)
        if ends.sums_in_place:
            sums, pitch = b.select(in_place, out, b.scratch("sums")), b.select(in_place, out_pitch, pitch)
        with b.when(is_first):
            ends.start(b, b.scratch("bias"), first, count, blocking.span)
        panel, next_panel = self._weights(b, task, column, count, first_term, terms)
        out_bytes, touched = blocking.span * ends.out.size, b.select(in_place | is_last, task.rows, 0)
        regions = [Region(out + (out_bytes + line), out_pitch, touched) for line in range(0, out_bytes, CACHE_LINE)]
        if self.reading == "by columns":
            regions += self._next_inputs(b, task, inputs, column, terms)
        soon, soon_regions = listed(b, regions * blocking.fetches)
        block = Block(
            inputs=inputs.start,
            panel=panel,
            earlier=b.select(is_first, b.scratch("bias"), sums),
            sums=sums,
            next_panel=next_panel,
            soon=soon,
            next_bytes=terms * blocking.term_bytes * b.argument("looks_ahead"),
            soon_regions=soon_regions,
            rows=task.rows,
            terms=terms,
            panels=(count + (blocking.width - 1)) // blocking.width,
            panel_bytes=b.argument("panel_bytes"),
            input_pitch=inputs.pitch,
            input_step=inputs.step,
            earlier_pitch=b.select(is_first, 0, pitch),
            sum_pitch=pitch,
        )
        blocking.multiply(b, block)
        ends.carry(b, column * b.argument("sum_rows"), task.rows * blocking.span, first_term, is_last)
        with b.when(is_last if ends.changes_sums else is_last & ~in_place), b.loop(task.rows) as row:
            ends.finish(b, sums + row * pitch, out + row * out_pitch, count)

    def _next_inputs(self, b: KernelBuilder, task: _Task, inputs: _Inputs, column: Value, terms: Value) -> list[Region]:
        """Each panel fetches the inputs of its share of the next segment's terms."""
        share = terms * self.blocking.span // task.columns + 1
        start = inputs.start + (terms + column // self.blocking.span * share) * inputs.step
        return [
            Region(start + line, inputs.step, b.select(task.rows * self.a.size + (CACHE_LINE - 1) > line, share, 0))
            for line in range(0, BY_COLUMNS_BYTES + 1, CACHE_LINE)
        ]

    def _weights(
        self, b: KernelBuilder, task: _Task, column: Value, count: Value, first_term: Value, terms: Value
    ) -> tuple[Value, Value]:
        """The first panel's segment, and the one that will be needed after it."""
        blocking, first, panel_bytes = self.blocking, task.first_column + column, b.argument("panel_bytes")
        if self.on_the_fly is None:
            group = task.b + (task.first_column // blocking.width * panel_bytes + first_term * blocking.term_bytes)
            panel = group + column // blocking.width * panel_bytes
            again = group + b.select(first_term + terms < b.word(TERMS), terms, -first_term) * blocking.term_bytes
            return panel, b.select(column + blocking.span < task.columns, panel + panel_bytes, again)
        strides, panel = (b.argument("b.column"), b.argument("b.term")), b.scratch("panels")
        with b.loop(count, blocking.width) as within:
            start = task.b + ((first + within) * strides[0] + first_term * strides[1])
            source, target = Columns(start, count - within, terms, *strides), within // blocking.width * panel_bytes
            self.on_the_fly.write(b, source, panel + target, blocking.width, blocking.term_bytes)
        return panel, panel
