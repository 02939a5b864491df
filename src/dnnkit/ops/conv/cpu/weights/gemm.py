"""All threads write a round of the matrix of patches, and then they multiply the transpose of dy by it.

Each round is split anew, and its sums are added to those of the rounds before.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import matrix
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.staging import Inputs
from dnnkit.ops.conv.cpu.weights import tiled
from dnnkit.ops.conv.cpu.weights.binding import offers, summed
from dnnkit.ops.conv.cpu.weights.splits import Stretch, stretches
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True)
class FromMatrix(tiled.Tiled):
    room: int = field(default=matrix.ROOM, repr=False)  # for the matrix. The code does not depend on it.

    def _stretches(self, b: KernelBuilder, split: Value) -> Iterator[Stretch]:
        first = b.argument("round") * b.argument("round_boxes")
        return stretches(b, split, first, b.at_most(b.argument("boxes") - first, b.argument("round_boxes")))

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        return self.staging.inputs(box, matrix.patches(b, number, slab, self.slabs))

    def _rounds(self, problem: ConvProblem) -> matrix.Rounds:
        grid = self._grid(problem)
        return matrix.Rounds.of(self.staging, self.slabs, grid, grid, self.room)

    def splits(self, problem: ConvProblem) -> int:
        return min(super().splits(problem), self._rounds(problem).boxes)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        """Its parts never shrink, since the rounds, and so the order of the sums, depend on them."""
        return self._rounds(problem).around(super().work(problem, splits, 1), self)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        rounds = self._rounds(problem)
        writing = rounds.grid.boxes * self.slabs * rounds.patches_bytes / 8
        return super().cycles(problem, splits * ceil_div(rounds.grid.boxes, rounds.boxes)) + writing


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    room = matrix.room(settings, (settings.workspace_limit or 0) // 4)
    kernels = tiled.kernels(summed(problem), patches=True)
    return offers(problem, settings, [FromMatrix(each.part, each.unfolded, each.flat, room) for each in kernels])
