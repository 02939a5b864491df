"""The tiled kernel for bfloat16, where the target has its dot product: two images go through it at once.

Each lane holds a cell from the first half of the batch beside the same cell from the second. So the staged boxes are
laid out as in float32, and one instruction takes both products.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import I16, I32, Value
from dnnkit.core.dtypes import BFLOAT16
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.cpu.weights import tiled
from dnnkit.ops.conv.cpu.weights.parts import Channels
from dnnkit.ops.conv.cpu.weights.products import Products
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True)
class Paired(tiled.Tiled):
    """Its boxes are those of the first half of the batch."""

    @property
    def products(self) -> Products:
        return super().products._replace(paired=True)

    def _boxes_read(self, b: KernelBuilder, box: Box) -> Iterator[Box]:
        """In an odd batch, the last image of the first half has no partner."""
        with b.loop(2) as half:
            first = box.first[0] + half * b.argument("outputs.image")
            yield Box((first, *box.first[1:]), (b.at_most(b.argument("images") - first, box.size[0]), *box.size[1:]))

    def _copy(
        self, b: KernelBuilder, staging: Staging, box: Box, start: Value, channels: Callable[[], Channels]
    ) -> None:
        narrow, lanes = staging._replace(dtype=BFLOAT16), self.layer.lanes
        image_bytes, type = b.index(narrow.inputs(box, start).pixels.strides[0]), I16.times(lanes)
        nbytes, target = image_bytes * box.size[0], b.variable(b.scratch("halves"))
        for half in self._boxes_read(b, box):
            for first, count in channels():
                narrow.stage(b, half, target.get(), first, count)
            filled = target.get() + image_bytes * half.size[0]
            with b.loop(nbytes - image_bytes * half.size[0], 2 * lanes) as offset:
                b.store(b.constant(type, 0), filled + offset)
            target.set(target.get() + nbytes)
        with b.loop(nbytes, 2 * lanes) as offset:
            low, high = (b.load(type, b.scratch("halves") + (offset + each)) for each in (0, nbytes))
            b.store(b.convert(low, type.of(I32)) | b.convert(high, type.of(I32)) << 16, start + 2 * offset)

    # Planning

    @property
    def variant(self) -> str:
        return f"{super().variant} paired"

    def _grid(self, problem: ConvProblem) -> Grid:
        return super()._grid(_first_half(problem))

    def work_on(self, problem: ConvProblem, grid: Grid, splits: int) -> Work:
        work = super().work_on(problem, grid, splits)
        images = {"images": problem.batch, "outputs.image": grid.outputs[0]}
        halves = max(work.scratch["staged"], work.scratch["dy"])
        return work._replace(arguments={**work.arguments, **images}, scratch={**work.scratch, "halves": halves})

    def _copy_cycles(self, grid: Grid) -> float:
        return 2.5 * super()._copy_cycles(grid)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        slowness = 4 if self.layer.target.amx else 1  # There pairing about doubles the time, not halves it.
        return slowness * super().cycles(problem, splits) * ceil_div(problem.batch, 2) / problem.batch


def _first_half(problem: ConvProblem) -> ConvProblem:
    return replace(problem, x=replace(problem.x, shape=(ceil_div(problem.batch, 2), *problem.x.shape[1:])))
