"""Intel's matrix unit: eight registers of 16 rows by 64 bytes, and one instruction that multiplies two into a third.

It makes 1,024 products of bytes in a cycle, or 512 of bfloat16. Registers go by number, since LLVM need not allocate
them, and their shapes are set once for a kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import I8, I16, VOID, Index, Value
from dnnkit.core.dtypes import BFLOAT16, DType

ROWS, ROW_BYTES = 16, 64  # the most that a register holds
CYCLES = 16  # from one multiplication to the next, however short the rows

_CONFIGURATION_BYTES = 64
_PALETTE, _ROW_BYTES_AT, _ROWS_AT = 1, 16, 48


class Shape(NamedTuple):
    rows: int
    row_bytes: int


class Unit:
    """`operand` is bfloat16, or uint8 for inputs that meet int8 weights."""

    def __init__(self, b: Builder, operand: DType, shapes: Sequence[Shape]) -> None:
        self.b, self.operand, self.shapes = b, operand, shapes

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Every thread has its own shapes. Released registers spare the system from saving 8 KB at each switch."""
        b, block = self.b, self.b.stack(_CONFIGURATION_BYTES)
        b.store(b.constant(I8.times(_CONFIGURATION_BYTES), 0), block)
        b.store(b.constant(I8, _PALETTE), block)
        for register, (rows, row_bytes) in enumerate(self.shapes):
            b.store(b.constant(I16, row_bytes), block + (_ROW_BYTES_AT + 2 * register))
            b.store(b.constant(I8, rows), block + (_ROWS_AT + register))
        b.intrinsic(VOID, "x86.ldtilecfg", block)
        yield
        b.intrinsic(VOID, "x86.tilerelease")

    def clear(self, register: int) -> None:
        self._emit("tilezero", [register])

    def load(self, register: int, start: Value, stride: Index, *, once: bool = False) -> None:
        """What is read `once` does not push other data out of the first-level cache."""
        self._emit("tileloaddt164" if once else "tileloadd64", [register], start, self.b.index(stride))

    def store(self, register: int, start: Value, stride: Index) -> None:
        self._emit("tilestored64", [register], start, self.b.index(stride))

    def multiply(self, sums: int, inputs: int, weights: int) -> None:
        """Row k of the weights has, in each lane of 4 bytes, those that meet lane k of every row of inputs."""
        self._emit("tdpbf16ps" if self.operand == BFLOAT16 else "tdpbusd", [sums, inputs, weights])

    def _emit(self, name: str, registers: Sequence[int], *rest: Value) -> None:
        self.b.intrinsic(VOID, f"x86.{name}", *(self.b.constant(I8, each) for each in registers), *rest)
