"""The kernel that packs weights into the order in which tiles read them: [block][segment][tap][input][lane].

A task transposes a piece of one block into scratch, so that output channels run along the lanes. There it is
arranged for its tile. Writing the result to memory bounds the speed.
"""

import math
from typing import NamedTuple, Self

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu.binding import Packer, packer_of
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.weight_reader import Panel, WeightReader

_PIECE_BYTES = 36 << 10


class Packing(NamedTuple):
    """Takes the arrays (w, packed). Equal ones make the same form, which `dk.pack` keeps."""

    target: Target
    blocking: Blocking
    source: WeightReader
    segment: int  # input channels

    @classmethod
    def of(cls, w: ArraySpec, layer: Layer, blocking: Blocking, segment: int) -> Self:
        return cls(layer.target, blocking._replace(rows=0), WeightReader.of(w, layer), segment)

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def window(self) -> tuple[int, ...]:
        return self.source.window

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def segments(self) -> int:
        return ceil_div(self.blocking.group_inputs, self.segment)

    @property
    def segment_bytes(self) -> int:
        return self.taps * self.segment * self.blocking.input_bytes

    @property
    def block_bytes(self) -> int:
        return self.segments * self.segment_bytes

    @property
    def nbytes(self) -> int:
        return self.blocking.blocks * self.block_bytes

    @property
    def cycles(self) -> float:
        return self.nbytes / 8

    @property
    def _piece(self) -> int:
        """The input channels of a task: whole steps, and few enough for the first-level cache where that can be."""
        most = _PIECE_BYTES // (math.prod(self.window) * self._row_bytes)
        return round_up(even_share(self.blocking.group_inputs, most), self.blocking.tile.step_inputs)

    @property
    def _pieces(self) -> int:
        return ceil_div(self.blocking.group_inputs, self._piece)

    @property
    def _row_bytes(self) -> int:
        return self.blocking.vectors * self.target.vector_bytes

    @property
    def scratch_bytes(self) -> int:
        return self._work({}).scratch_bytes

    def packer(self, arguments: dict[str, float], threads: int, settings: Settings) -> Packer:
        return packer_of(self._work(arguments), self.cycles, threads, settings)

    def _work(self, arguments: dict[str, float]) -> Work:
        scratch = {"plain": self.taps * self._piece * self._row_bytes}
        return Work(self, self.blocking.blocks * self._pieces, arguments, scratch)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        with b.tasks() as task:
            block, first = task // self._pieces, task % self._pieces * self._piece
            inputs = b.at_most(self.blocking.group_inputs - first, self._piece)
            panel = self._transpose(b, block, first, inputs)
            self._arrange(b, panel, first, inputs, b.array(1) + block * self.block_bytes)
        return b.module

    def _transpose(self, b: KernelBuilder, block: Value, first: Value, inputs: Value) -> Panel:
        taps, blocking = math.prod(self.window), self.blocking
        panel = self.source.panel(b.scratch("plain"), self._row_bytes, self._piece)
        for outputs in blocking.outputs(b, block):
            if outputs < blocking.width or blocking.padded_inputs > blocking.group_inputs:
                fill_zeros(b, panel.start, self.dtype.accumulator, taps * self._piece * blocking.width)
            self.source.read(b, b.array(0), blocking.first_output(block), outputs, first, inputs, panel)
        return panel

    def _arrange(self, b: KernelBuilder, panel: Panel, first: Value, inputs: Value, packed: Value) -> None:
        tile, type, vector_bytes = self.blocking.tile, floats.sum_type(b, self.dtype), self.target.vector_bytes
        with b.loop(self.taps) as tap, b.loop(inputs, tile.step_inputs) as input:
            segment, within = (first + input) // self.segment, (first + input) % self.segment
            source = panel.at(tap, input)
            target = packed + ((segment * self.taps + tap) * self.segment + within) * self.blocking.input_bytes
            for offset in range(0, self._row_bytes, vector_bytes):
                rows = [b.load(type, source + (i * panel.input_stride + offset)) for i in range(tile.step_inputs)]
                for index, value in enumerate(tile.arrange(b, rows)):
                    b.store(value, target + (index * self._row_bytes + offset))
