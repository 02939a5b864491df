"""Convolution as an explicit matrix product: all threads write the matrix of patches, and then they multiply it.

Writing the matrix out and reading it back is what it costs beside `implicit_gemm`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import matrix, tiled
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.pixel_table import MOST_PIXELS
from dnnkit.ops.conv.cpu.staging import Inputs
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True, kw_only=True)
class FromMatrix(tiled.Tiled):
    room: float = field(default=matrix.ROOM, repr=False)  # for the matrix. The code does not depend on it.

    @property
    def slabs(self) -> int:
        return self.blocking.slabs

    @contextmanager
    def _tasks(self, b: KernelBuilder) -> Iterator[tuple[Value, Value]]:
        with matrix.boxes_of_round(b, self.blocking.blocks) as task:
            yield task

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        assert self.staging
        return self.staging.inputs(box, matrix.patches(b, number, slab, self.slabs))

    def work(self, problem: ConvProblem, threads: int) -> Work:
        assert self.staging
        work, grid = super().work(problem, threads), self._grid(problem, threads)
        rounds = matrix.Rounds.of(self.staging, self.slabs, grid, self._grid(problem, 1), self.room)
        return rounds.around(work._replace(tasks=rounds.boxes * self.blocking.blocks), self)

    def cycles(self, problem: ConvProblem) -> float:
        assert self.staging
        return super().cycles(problem) + problem.pixels * self.slabs * self.staging.nbytes((1, 1, 1, 1)) / 8


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    """It is never expected to win, so only the best register tile is worth the planning."""
    plain = min(tiled.kernels(Layer.of(problem), patches=True), key=lambda each: each.multiplying_cycles(MOST_PIXELS))
    room = matrix.room(settings, 0 if problem.w.packed else plain.weight_bytes)
    return offers(problem, settings, [FromMatrix(plain.layer, plain.blocking, (True,) * 3, room=room)])
