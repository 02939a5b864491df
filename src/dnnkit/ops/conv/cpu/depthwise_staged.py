"""The depthwise tile on images whose channels do not lie side by side.

A task copies a box of one vector of channels, with its padding, so that its tiles have no edge cases. Its results pass
through scratch too. Transposing both bounds the speed, or in wide windows the multipliers.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Self

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.depthwise import Depthwise, tile_shape
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True)
class Staged(Depthwise):
    @classmethod
    def of(cls, layer: Layer) -> Self:
        """Its cells need no addresses of their own, so a tile can be larger than in place."""
        if layer.phase_count > 1:
            return cls(layer, tile_shape(layer))
        if layer.windows[1].taps == 1:
            return cls(layer, (1, 1, 8))
        return cls(layer, (1, 4, 3) if layer.target.registers > 16 else (1, 2, 4))

    @property
    def slab(self) -> int:
        return self.layer.lanes

    @property
    def staging(self) -> Staging:
        return Staging(self.layer, self.layer.dtype, self.slab, (False,) * 3)

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        with b.tasks() as task:
            box, slab = Box.numbered(b, task // self.slabs), task % self.slabs
            destination = Destination.of(b, layer, box.with_all_phases(b, layer), slab * self.slab, self.slab)
            inputs = self.staging.inputs(box, b.scratch("staged")).pixels
            for channels in b.piece_length(slab, layer.groups, self.slab):
                self.staging.stage(b, box, b.scratch("staged"), slab * self.slab, channels)
                with destination.open(b, channels):
                    for corner in self._corners(b, box):
                        cells = self.staging.span(box, inputs.moved(corner).start)
                        addresses = {cell: cells.moved([0, *cell]).start for cell in itertools.product(*self.cells)}
                        self._vector(b, addresses, destination, self._places(b, destination, corner), 0, channels)
        return b.module

    # Planning

    @property
    def variant(self) -> str:
        return f"{super().variant} staged"

    def _scratch(self, box: tuple[int, ...]) -> dict[str, int]:
        """`box` has whole tiles, so those that overhang the image read within the scratch."""
        results = destination_scratch(self.layer, math.prod(box) * self.layer.phase_count, self.slab)
        return results | {"staged": self.staging.nbytes(box)}

    def _fits(self, box: tuple[int, ...]) -> bool:
        return sum(self._scratch(box).values()) <= self.layer.target.cache_bytes // 3

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid = self._grid(problem, threads)
        return Work(self, grid.boxes * self.slabs, grid.arguments(), self._scratch(grid.box))

    def cycles(self, problem: ConvProblem) -> float:
        grid = self._grid(problem, 1)
        copying = costs.staging(self.staging, grid.box) * self.slabs * problem.pixels / grid.pixels
        return super().cycles(problem) + copying
