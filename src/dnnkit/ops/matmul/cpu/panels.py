"""Copying columns of a matrix into a panel, in which the values of one term lie side by side.

Where the terms of a column lie side by side instead, as in PyTorch's weights, square blocks are transposed in
registers. The caches bound its speed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.gemm_tile import BroadcastTile
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.values import I64, POINTER, VOID, Index, Value
from dnnkit.core.dtypes import DType

_TERMS_AHEAD = 12  # of a copy, that are being fetched


class Columns(NamedTuple):
    """Part of a matrix. Strides are in bytes."""

    start: Value
    columns: Index  # may be under 1, if `start` lies so many columns past the matrix's last
    terms: Index
    column_stride: Index
    term_stride: Index


class PanelWriter(NamedTuple):
    """The terms are padded to whole vectors' worth, and so are the columns. Only a pair's padding is sure to be 0."""

    dtype: DType  # of the matrix
    dense: str | None  # "columns" or "terms", if they lie side by side
    operand: DType
    stored: DType

    @classmethod
    def of(cls, dtype: DType, column_stride: int, term_stride: int, operand: DType, stored: DType) -> Self:
        dense = "columns" if column_stride == dtype.size else "terms" if term_stride == dtype.size else None
        return cls(dtype, dense, operand, stored)

    @property
    def vector_cycles(self) -> float:
        return {"columns": 4, "terms": 7, None: 50}[self.dense]

    def write(self, b: Builder, source: Columns, panel: Value, width: Index, term_bytes: Index) -> None:
        """`width` columns of a panel whose terms lie `term_bytes` apart."""
        name = f"write_panel_{self.dtype}_{self.dense}_{self.stored}"
        if name not in b.module.functions:
            function = Builder(b.module, name, [POINTER, *[I64] * 4, POINTER, I64, I64])
            *own, target, own_width, own_term_bytes = function.parameters
            method = self._transpose if self.dense == "terms" else self._copy
            method(function, Columns(*own), target, own_width, own_term_bytes)
        b.call(VOID, b.address_of(b.module.functions[name]), *map(b.index, (*source, panel, width, term_bytes)))

    @property
    def _step(self) -> int:
        return BroadcastTile(self.operand).step_inputs

    def _copy(self, b: Builder, source: Columns, panel: Value, width: Value, term_bytes: Value) -> None:
        lanes, count = b.target.lanes(self.dtype), b.clamp(b.index(source.columns), 0, width)
        stride = self.dtype.size if self.dense else source.column_stride
        last, column_bytes = b.index(source.terms - 1), self._step * self.stored.size
        zeros = b.constant(floats.sum_type(b, self.dtype), 0)
        filled = (count + (lanes - 1)) & -lanes
        with b.loop(source.terms, self._step) as term:
            terms = [term + each for each in range(self._step)]
            rows = [
                Run(source.start + b.at_most(each, last) * source.term_stride, self.dtype, stride) for each in terms
            ]
            target = panel + term * term_bytes
            for span in spans(b, count, lanes):
                values = [row.load(b, span) for row in rows]
                values[1:] = [b.select(each > last, zeros, value) for each, value in zip(terms[1:], values[1:])]
                for row in rows:
                    b.prefetch(row.at(span.first) + source.term_stride * _TERMS_AHEAD, level=1)
                self._store(b, values, target + span.first * column_bytes)
            with b.loop(width - filled, lanes) as column:
                self._store(b, [zeros] * self._step, target + (filled + column) * column_bytes)

    def _transpose(self, b: Builder, source: Columns, panel: Value, width: Value, term_bytes: Value) -> None:
        """Columns that are missing repeat the last."""
        lanes, size = b.target.lanes(self.dtype), self.dtype.size
        with b.loop(width, lanes) as first:
            columns = [
                Run(source.start + b.at_most(first + lane, source.columns - 1) * source.column_stride, self.dtype, size)
                for lane in range(lanes)
            ]
            for span in spans(b, b.index(source.terms), lanes):
                rows = _transposed(b, [column.load(b, span) for column in columns])
                target = panel + (span.first * term_bytes + first * (self._step * self.stored.size))
                for term in range(0, lanes, self._step):
                    self._store(b, rows[term : term + self._step], target + term * term_bytes)

    def _store(self, b: Builder, terms: Sequence[Value], address: Value) -> None:
        if self._step == 1:
            floats.store(b, self.stored, terms[0], address)
            return
        if self.dtype != self.operand:
            terms = [floats.widen(b, self.operand, floats.narrow(b, self.operand, each)) for each in terms]
        b.store(BroadcastTile(self.operand).arrange(b, terms)[0], address)


def _transposed(b: Builder, rows: list[Value]) -> list[Value]:
    """Each round exchanges the corners of squares that are half the size of the last round's."""
    lanes = len(rows)
    for half in (lanes >> shift for shift in range(1, lanes.bit_length())):
        low = [lanes + lane - half if lane & half else lane for lane in range(lanes)]
        for index in (index for index in range(lanes) if not index & half):
            x, y = rows[index], rows[index + half]
            rows[index], rows[index + half] = b.shuffle(x, low, y), b.shuffle(x, [lane + half for lane in low], y)
    return rows
