"""The weights' gradient with no workspace at all, for a low `workspace_limit` and for windows too large to stage.

A task is one output, one tap and a vector of inputs, over every pixel. Its loads bound the speed. Sums are in float64,
since nothing else limits their length.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.epilogue import Cell
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.values import F64, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, DIMENSIONS, Layer, layer_arguments
from dnnkit.ops.conv.cpu.unpacked import read_as_float64
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem


class _Unbuffered(NamedTuple):
    layer: Layer
    dtype: DType  # of the result

    @property
    def counts(self) -> list[int]:
        layer = self.layer
        return [layer.groups * layer.group_outputs, *layer.window, ceil_div(layer.group_inputs, layer.lanes)]

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        with b.tasks() as task:
            output, *tap, vector = unravel(task, self.counts)
            start = b.array(ARRAYS.index("w")) + sum(t * b.argument(f"w.{name}") for t, name in zip(tap, AXES))
            dw, first = Pixels(start, self.dtype, b.argument("w.image"), b.argument("w.channel")), vector * layer.lanes
            for count in b.piece_length(vector, layer.group_inputs, layer.lanes):
                total = self._sum(b, output, tap, output // layer.group_outputs * layer.group_inputs + first, count)
                slot = b.stack(layer.target.vector_bytes)
                if layer.epilogue.reads_out:
                    b.store(dw.read(b, output, first, count), slot)
                layer.epilogue.emit(b, [Cell(total, count, slot, None)], self.dtype)
                dw.write(b, b.load(floats.stored_type(self.dtype).times(count), slot), output, first)
        return b.module

    def _sum(self, b: KernelBuilder, output: Value, tap: list[Value], input: Value, count: int) -> Value:
        layer, type = self.layer, floats.sum_type(b, self.layer.dtype)
        total, x, dy = b.variable(b.constant(type.of(F64), 0)), layer.tensor(b, "x"), layer.tensor(b, "out")
        for image, *pixel in b.nest([b.argument(f"outputs.{name}") for name in DIMENSIONS]):
            (plane, has_plane), (row, has_row), (column, has_column) = (
                layer.source(b, axis, layer.cell(b, axis, pixel[axis]) + tap[axis] * layer.windows[axis].dilation)
                for axis in range(3)
            )
            inputs = b.variable(b.constant(type.of(F64), 0))
            with b.when(has_plane & has_row & has_column):
                inputs.set(read_as_float64(b, x.run([image, plane, row, column]), 0, input, count))
            gradient = b.lane(read_as_float64(b, dy.run([image, *pixel]), 0, output, 1), 0)
            total.set(b.fma(b.broadcast(gradient, type.lanes), inputs.get(), total.get()))
        return b.convert(total.get(), type)


def candidate(problem: WeightGradientProblem, settings: Settings) -> Candidate:
    """It is a last resort: were it to win on tiny images, they would compile a variant of their own."""

    def build() -> Kernel:
        forward = replace(problem.forward, epilogue=problem.epilogue)
        kernel = _Unbuffered(Layer.of(forward), problem.out.dtype)
        work = Work(kernel, math.prod(kernel.counts), layer_arguments(forward), {})
        launch = Launch(work, len(ARRAYS), threads_for(problem.operations / 4), settings)
        return Kernel(lambda arrays, at: launch.run(0, at[1], at[2], 0, 0, at[0]), 0)

    return Candidate("unbuffered", math.inf, 0, build)
