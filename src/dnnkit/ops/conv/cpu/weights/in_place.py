"""The tiled kernel for a 1x1 layer of few outputs, such as a segmentation head.

Each vector of x is used once, so it is read where it lies. Memory bounds the speed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.staging import Inputs, in_place
from dnnkit.ops.conv.cpu.weights import tiled


@dataclass(frozen=True)
class InPlace(tiled.Tiled):
    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        return in_place(b, self.layer, box, 0)

    def _offsets(self, b: KernelBuilder, box: Box, inputs: Inputs) -> Callable[[Value], Index]:
        return tiled.listed_offsets(b, box, inputs)

    # Planning

    @property
    def variant(self) -> str:
        return f"{super().variant} in place"

    def for_threads(self, threads: int, splits: int) -> Self:
        """It stays one part. A short last one would read beyond the channels of x."""
        return self

    def _copy_cycles(self, grid: Grid) -> float:
        return costs.staging(self.dy_staging, grid.box)
