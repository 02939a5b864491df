"""Winograd's transform of the weights, into the order in which tiles read them.

That is [block][segment][term down][term along][tap in depth][input][lane], with the terms that each scheme keeps.
A piece of a block is transposed into scratch, and transformed down its columns and then along its rows. Writing the
result bounds the speed.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.cpu.binding import Packer, packer_of
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.weight_reader import Panel, WeightReader
from dnnkit.ops.conv.cpu.winograd_scheme import Tile

_PIECE_BYTES = 10 << 10  # so that it stays in the first-level cache, beside its half-transformed copy


class TransformedWeights(NamedTuple):
    """As a kernel, it takes the arrays (w, packed). Equal ones make the same form, which `dk.pack` keeps."""

    target: Target
    blocking: Blocking
    source: WeightReader
    tile: Tile
    segment: int  # input channels

    @property
    def segments(self) -> int:
        return ceil_div(self.blocking.group_inputs, self.segment)

    @property
    def panel_bytes(self) -> int:
        """For one term and tap in depth. One input more keeps the panels from sharing the sets of a cache."""
        return (self.segment | 1) * self.blocking.input_bytes

    @property
    def row_bytes(self) -> int:
        """For one term down."""
        return self.tile.columns.kept * self.source.window[0] * self.panel_bytes

    @property
    def segment_bytes(self) -> int:
        return self.tile.rows.kept * self.row_bytes

    @property
    def block_bytes(self) -> int:
        return self.segments * self.segment_bytes

    @property
    def nbytes(self) -> int:
        return self.blocking.blocks * self.block_bytes

    @property
    def cycles_in_cache(self) -> float:
        plain = (
            self.blocking.blocks * self.blocking.group_inputs * self.blocking.vectors * math.prod(self.source.window)
        )
        return 6 * plain + 2 * self.nbytes / self.target.vector_bytes

    @property
    def cycles(self) -> float:
        return self.cycles_in_cache + self.nbytes / 16

    @property
    def _piece(self) -> int:
        """Input channels, in whole steps."""
        most = _PIECE_BYTES // (math.prod(self.source.window) * self.blocking.input_bytes)
        return round_up(even_share(self.segment, most), self.blocking.tile.step_inputs)

    @property
    def scratch(self) -> dict[str, int]:
        (depths, height, width), tap_bytes = self.source.window, self._piece * self.blocking.input_bytes
        halfway = self.tile.rows.kept * width * (self._piece | 1) * self.blocking.input_bytes
        return {"plain": depths * height * width * tap_bytes, "halfway": halfway}

    @property
    def scratch_bytes(self) -> int:
        return self._work({}).scratch_bytes

    def _work(self, arguments: dict[str, float]) -> Work:
        return Work(self, self.blocking.blocks * self.segments, arguments, self.scratch)

    def packer(self, arguments: dict[str, float], threads: int, settings: Settings) -> Packer:
        return packer_of(self._work(arguments), self.cycles, threads, settings)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        with b.tasks() as task:
            self.emit(
                b, b.array(0), task // self.segments, task % self.segments, b.array(1) + task * self.segment_bytes
            )
        return b.module

    def emit(self, b: KernelBuilder, w: Value, block: Value, segment: Value, packed: Value) -> None:
        """Those of one segment of a block."""
        blocking, wide, taps = self.blocking, self.source.dtype.accumulator, math.prod(self.source.window)
        length = b.at_most(blocking.group_inputs - segment * self.segment, self.segment)
        plain = self.source.panel(b.scratch("plain"), blocking.input_bytes, self._piece)
        with b.loop(length, self._piece) as first:
            inputs = b.at_most(length - first, self._piece)
            for outputs in blocking.outputs(b, block):
                if outputs < blocking.width:
                    fill_zeros(b, plain.start, wide, taps * self._piece * blocking.width)
                self.source.read(
                    b, w, blocking.first_output(block), outputs, segment * self.segment + first, inputs, plain
                )
            if blocking.tile.step_inputs > 1:
                self._arrange(b, plain, inputs)
            with b.loop(self.source.window[0]) as depth:
                self._transform(
                    b, plain, depth, inputs, packed + (depth * self.panel_bytes + first * blocking.input_bytes)
                )

    def _arrange(self, b: KernelBuilder, plain: Panel, inputs: Value) -> None:
        """For groups that share one vector. It only moves lanes, and so may come before the transform."""
        tile, type = self.blocking.tile, floats.sum_type(b, self.source.dtype)
        with b.loop(math.prod(self.source.window)) as tap, b.loop(inputs, tile.step_inputs) as input:
            places = [plain.at(tap, input + step) for step in range(tile.step_inputs)]
            for value, place in zip(tile.arrange(b, [b.load(type, place) for place in places]), places):
                b.store(value, place)

    def _transform(self, b: KernelBuilder, plain: Panel, depth: Value, inputs: Value, packed: Value) -> None:
        type, size = floats.sum_type(b, self.source.dtype), self.target.vector_bytes
        depths, height, width = self.source.window
        down, along = ([scheme.of_weights()[term] for term in scheme.kept_terms] for scheme in self.tile)
        input_bytes = self.blocking.input_bytes
        halfway = Panel(b.scratch("halfway"), (self._piece | 1) * input_bytes, input_bytes)
        for x, input in b.nest([width, inputs]):
            source, target = plain.at(depth * (height * width) + x, input), halfway.at(x, input)
            for offset in range(0, input_bytes, size):
                values = [b.load(type, source + (y * width * plain.tap_stride + offset)) for y in range(height)]
                for y, value in enumerate(combine(b, down, values)):
                    b.store(value, target + (y * width * halfway.tap_stride + offset))
        with b.loop(len(down)) as row, b.loop(inputs * input_bytes, size) as at:
            source, target = halfway.at(row * width, 0) + at, packed + (row * self.row_bytes + at)
            values = [b.load(type, source + tap * halfway.tap_stride) for tap in range(width)]
            for term, value in enumerate(combine(b, along, values)):
                b.store(value, target + term * depths * self.panel_bytes)
