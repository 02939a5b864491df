"""The packed form of whole matrices of weights, and the kernel that makes it: one panel after another."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.targets import Target
from dnnkit.core.arrays import CACHE_LINE, Packed, addresses
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.ops.matmul.cpu.batches import batch_arguments, batch_start
from dnnkit.ops.matmul.cpu.blocking import WIDEST, Blocking
from dnnkit.ops.matmul.cpu.panels import Columns, PanelWriter


class PackKernel(NamedTuple):
    target: Target
    writer: PanelWriter
    loops: int

    def generate(self) -> Module:
        """A task is a panel, which goes a strip of columns at a time."""
        b = KernelBuilder(Module(self.target))
        with b.tasks() as task:
            width, strip, sections = map(b.argument, ("width", "strip", "sections"))
            count, column_stride = b.argument("columns"), b.argument("column_stride")
            matrix = batch_start(b, task // b.argument("panels"), self.loops, 0) + b.argument("offset")
            column_bytes = self.writer.operand.accumulator.size * self.writer.stored.size // self.writer.operand.size
            with b.loop(width, strip) as within:
                place = task % b.argument("panels") * width + within
                section, first = place // WIDEST % sections, place // WIDEST // sections * WIDEST + place % WIDEST
                start = matrix + (section * count + first) * column_stride
                source = Columns(start, count - first, b.word(2), column_stride, b.argument("term_stride"))
                panel = b.array(1) + (task * b.argument("panel_bytes") + within * column_bytes)
                self.writer.write(b, source, panel, strip, width * self.writer.stored.size)
        return b.module


class Packing(NamedTuple):
    """Its repr names the form. Strides are in bytes.

    The gates of a recurrent cell are `sections` of the columns. They take turns in the panels, 16 columns each.
    """

    target: Target
    writer: PanelWriter
    width: int
    terms: int
    columns: int  # of a section
    term_stride: int
    column_stride: int
    batch: tuple[Loop, ...] = ()
    sections: int = 1
    offset: int = 0  # of the first element

    @classmethod
    def of(cls, blocking: Blocking, dtype: DType, terms: Loop, columns: Loop, **more: Any) -> "Packing":
        (term_stride,), (column_stride,) = terms.strides, columns.strides
        writer = PanelWriter.of(dtype, column_stride, term_stride, blocking.operand, blocking.stored)
        return cls(
            blocking.target, writer, blocking.width, terms.size, columns.size, term_stride, column_stride, **more
        )

    @property
    def panels(self) -> int:
        """Of one matrix."""
        columns = self.columns if self.sections == 1 else self.sections * round_up(self.columns, WIDEST)
        return ceil_div(columns, self.width)

    @property
    def panel_bytes(self) -> int:
        return round_up(round_up(self.terms, WIDEST) * self.width * self.writer.stored.size, CACHE_LINE)

    @property
    def nbytes(self) -> int:
        return self._tasks * self.panel_bytes

    @property
    def cycles(self) -> float:
        vectors = self._tasks * self.terms * self.width / self.target.lanes(self.writer.dtype)
        return vectors * self.writer.vector_cycles + self.nbytes / 16 * (self.nbytes > self.target.cache_bytes / 2)

    @property
    def _tasks(self) -> int:
        return math.prod(loop.size for loop in self.batch) * self.panels

    def packer(self, settings: Settings) -> "Packer":
        names = "width columns term_stride column_stride sections offset panels panel_bytes"
        arguments = {name: getattr(self, name) for name in names.split()} | batch_arguments(self.batch)
        arguments["strip"] = self.width if self.sections == 1 else math.gcd(self.width, WIDEST)
        work = Work(PackKernel(self.target, self.writer, len(self.batch)), self._tasks, arguments, {})
        launch = Launch(work, 3, threads_for(self.cycles), settings)
        return Packer(launch.run, self.terms, self.nbytes, repr((self, settings.flush_subnormals)))


class Packer(NamedTuple):
    launch: Callable[..., None]  # takes 0, the matrix, the panels, and the terms, which may be under the plan's
    terms: int
    nbytes: int
    key: str  # a string keeps its hash

    def panels(self, weights: Any, address: int, room: int) -> int:
        """Their address. Weights that may have changed since the last call are packed anew, into `room`."""
        if type(weights) is Packed:
            return weights.form(self.key, self._kept).address
        self.launch(0, address, room, self.terms)
        return room

    def _kept(self, snapshot: Any) -> memory.Block:
        block = memory.Block(self.nbytes)
        self.launch(0, *addresses([snapshot]), block.address, self.terms)
        return block
