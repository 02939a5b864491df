"""The tiled kernel for windows that lie largely in the padding, as under a wide dilation or on a tiny image.

No box crosses from one zone into another, so a register tile whose taps are all in the padding skips the whole box.
The multipliers bound the speed, or in small zones the passes over the sums.
"""

import functools
import operator
from dataclasses import dataclass

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import Box, Grid, unravel
from dnnkit.ops.conv.cpu.weights import tiled
from dnnkit.ops.conv.cpu.weights.splits import splits_of
from dnnkit.ops.conv.cpu.zones import numbered_box, taps_inside, zoned_work, zones_of
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True)
class Zoned(tiled.Tiled):
    def _box(self, b: KernelBuilder, number: Value) -> Box:
        return numbered_box(b, number)

    def _pixels(self, b: KernelBuilder, box: Box, columns: list[Index]) -> Value:
        inside = [taps_inside(b, self.layer, box, axis) for axis in range(3)]

        def is_inside(column: Index) -> Value:
            tap = unravel(b.index(column) // self.part.vectors, self.layer.window)
            return functools.reduce(
                Value.__and__, ((t - own.first).in_range(own.length) for t, own in zip(tap, inside))
            )

        return b.select(functools.reduce(operator.or_, map(is_inside, columns)), b.index(box.pixels), 0)

    # Planning

    @property
    def variant(self) -> str:
        return f"{super().variant} zoned"

    def _grids(self, problem: ConvProblem) -> list[Grid]:
        return [tiled.grid_of(self, zone.size) for zone in zones_of(problem)]

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(self.part.parts, sum(grid.boxes for grid in self._grids(problem)), problem.pixels // 768)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        grids, kernel = self._grids(problem), self.for_threads(threads, splits)
        work = zoned_work(zones_of(problem), grids, [kernel.work_on(problem, grid, splits) for grid in grids])
        return work._replace(tasks=splits * kernel.part.parts)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        boxes = sum(
            self._box_cycles(grid, zone.taps / self.layer.taps) * zone.pixels / grid.pixels
            for zone, grid in zip(zones_of(problem), self._grids(problem))
        )
        return costs.WORTH_A_KERNEL + self.part.parts * (boxes + splits * self.products.nbytes / 8)
