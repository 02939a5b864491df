"""The whole matrix of patches is built first, and then multiplied. It is there to be compared with `implicit_gemm`.

The matrix is [slab][pixel][tap][channel]. Writing it to memory and reading it back is what it costs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.layer import DIMENSIONS
from dnnkit.ops.conv.cpu.staging import Inputs
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.problem import QuantizedProblem


@dataclass(frozen=True, kw_only=True)
class FromMatrix(kernel.IntegerTiled):
    @property
    def patch_bytes(self) -> int:
        return self.layer.taps * self.blocking.slab_inputs * self.blocking.tile.operand.size

    def rows(self, b: KernelBuilder, box: Box, slab: Value) -> Value:
        """Where those of a box start. Its pixels are consecutive."""
        row = slab
        for first, name in zip(box.first, DIMENSIONS):
            row = row * b.argument(f"outputs.{name}") + first
        return b.shared() + row * self.patch_bytes

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        assert self.staging
        return self.staging.inputs(box, self.rows(b, box, slab))

    def _matrix_bytes(self, problem: ConvProblem) -> int:
        return self.blocking.slabs * problem.pixels * self.patch_bytes

    def work(self, problem: ConvProblem, threads: int) -> Work:
        work = super().work(problem, threads)
        return work._replace(
            scratch={name: size for name, size in work.scratch.items() if name != "staged"},
            shared_bytes=round_up(self._matrix_bytes(problem) + self.layer.target.vector_bytes, CACHE_LINE),
            before=Work(_ToMatrix(self), work.tasks // self.blocking.blocks * self.blocking.slabs, {}, {}),
        )

    def cycles(self, problem: ConvProblem) -> float:
        return super().cycles(problem) + self._matrix_bytes(problem) / 8


class _ToMatrix(NamedTuple):
    product: FromMatrix

    def generate(self) -> Module:
        b, slabs = KernelBuilder(Module(self.product.layer.target)), self.product.blocking.slabs
        with b.tasks() as task:
            box, slab = Box.numbered(b, task // slabs), task % slabs
            self.product.stage(b, box, slab, self.product.rows(b, box, slab))
        return b.module


def kernels(problem: QuantizedProblem, kind: type[FromMatrix] = FromMatrix) -> list[kernel.IntegerTiled]:
    return [replace(each, unfolded=(True,) * 3) for each in kernel.kernels(problem, patches=True, kind=kind)]


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernels(problem))
