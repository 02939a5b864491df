"""Direct convolution with no workspace at all, for a low `workspace_limit` and for windows too large to stage.

Output channels run along the lanes. Each step gathers a vector of weights from where the caller keeps them and uses
it for a tile of pixels; the gathers bound the speed. Sums are in float64, since nothing else limits their length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.epilogue import Cell
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import F64, Index, Value
from dnnkit.core.integers import ceil_div
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, DIMENSIONS, Layer, output_cells, output_sizes
from dnnkit.ops.conv.cpu.weight_reader import first_weight
from dnnkit.ops.conv.problem import ConvProblem

_COLUMNS = 6  # of a tile


def read_as_float64(b: KernelBuilder, pixels: Pixels, pixel: Index, channel: Index, count: int) -> Value:
    wide = floats.widen(b, pixels.dtype, b.resize(pixels.read(b, pixel, channel, count), b.target.lanes(pixels.dtype)))
    return b.convert(wide, wide.type.of(F64))


class Unpacked(NamedTuple):
    layer: Layer

    @property
    def group_blocks(self) -> int:
        return ceil_div(self.layer.group_outputs, self.layer.lanes)

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        with b.tasks() as task:
            sizes = [b.argument(f"outputs.{name}") for name in DIMENSIONS]
            counts = [*sizes[:3], b.argument("tiles"), *(b.argument(f"phases.{name}") for name in AXES)]
            *row, tile, deep, down, across, group, block = unravel(task, [*counts, layer.groups, self.group_blocks])
            phase, cells = (deep, down, across), [b.argument(f"cells.{name}") for name in AXES]
            outputs = [axis.cells_of(each, size) for axis, each, size in zip(layer.phases, phase, cells)]
            first = group * layer.group_outputs + block * layer.lanes
            columns = [b.at_most(tile * _COLUMNS + index, outputs[2] - 1) for index in range(_COLUMNS)]
            with b.when((row[1] < outputs[0]) & (row[2] < outputs[1]) & (tile * _COLUMNS < outputs[2])):
                for count in b.piece_length(block, layer.group_outputs, layer.lanes):
                    totals = self._sums(b, row, columns, phase, group, first, count)
                    plane, line = (row[1 + axis] * layer.phases[axis].stride + phase[axis] for axis in (0, 1))
                    places = [column * layer.phases[2].stride + across for column in columns]
                    self._finish(b, totals, [row[0], plane, line], places, first, count)
        return b.module

    def _sums(
        self,
        b: KernelBuilder,
        row: list[Value],
        columns: list[Value],
        phase: Sequence[Value],
        group: Value,
        first: Value,
        count: int,
    ) -> list[Value]:
        layer, bias = self.layer, self.layer.load_bias(b, first, count)
        double = bias.type.of(F64)
        x = layer.tensor(b, "x").moved(row[:1], group * layer.group_inputs)
        w_start = first_weight(b, b.array(ARRAYS.index("w")), layer.group_outputs, first)
        sums = [b.variable(b.convert(bias, double)) for _ in columns]
        own = [axis.taps_of(b, each) for axis, each in zip(layer.phases, phase)]

        for turns in b.nest([each.length for each in own]):
            taps = [each.first + turn * axis.step for each, turn, axis in zip(own, turns, layer.phases)]
            coarse = [each.first_coarse + turn * axis.coarse_step for each, turn, axis in zip(own, turns, layer.phases)]

            def source(axis: int, output: Value, taps: list[Value] = coarse) -> tuple[Value, Value]:
                return layer.source(b, axis, layer.cell(b, axis, output) + taps[axis] * layer.windows[axis].dilation)

            (plane, has_plane), (line, has_line) = source(0, row[1]), source(1, row[2])
            cells = [(cell, has_plane & has_line & inside) for cell, inside in (source(2, each) for each in columns)]
            start = sum((tap * b.argument(f"w.{name}") for tap, name in zip(taps, AXES)), w_start)
            weights = Pixels(start, layer.dtype, b.argument("w.channel"), b.argument("w.image"))
            # A cell in the padding reads the group's first pixel instead, and drops it.
            inputs = [x.run([0, *(b.select(inside, i, 0) for i in (plane, line, cell))]) for cell, inside in cells]
            with b.loop(layer.group_inputs) as channel:
                w = read_as_float64(b, weights, channel, 0, count)
                for total, pixel, (_, inside) in zip(sums, inputs, cells):
                    value = b.select(inside, b.lane(read_as_float64(b, pixel, 0, channel, 1), 0), 0)
                    total.set(b.fma(b.broadcast(value, layer.lanes), w, total.get()))
        return [b.convert(total.get(), bias.type) for total in sums]

    def _finish(
        self, b: KernelBuilder, totals: list[Value], row: list[Value], columns: list[Value], first: Value, count: int
    ) -> None:
        """The epilogue works on the stack, where channels are side by side whatever the caller's layout."""
        layer, type = self.layer, floats.stored_type(self.layer.out.dtype).times(count)

        def fetched(name: str, column: Value, *, read: bool) -> Value:
            slot = b.stack(layer.target.vector_bytes)
            if read:
                b.store(layer.tensor(b, name).run(row).read(b, column, first, count), slot)
            return slot

        cells = [
            Cell(total, count, fetched("out", column, read=layer.epilogue.reads_out), None)
            for total, column in zip(totals, columns)
        ]
        if layer.residual:
            cells = [cell._replace(residual=fetched("residual", c, read=True)) for cell, c in zip(cells, columns)]
        layer.epilogue.emit(b, cells, layer.out.dtype, layer.dtype)
        for cell, column in zip(cells, columns):
            layer.tensor(b, "out").run(row).write(b, b.load(type, cell.out), column, first)

    # Planning

    @property
    def variant(self) -> str:
        return "unpacked"

    def packing(self, w: ArraySpec) -> None:
        return None

    def cycles(self, problem: ConvProblem) -> float:
        """It is a last resort: were it to win on tiny images, they would compile a variant of their own."""
        return math.inf

    def work(self, problem: ConvProblem, threads: int) -> Work:
        *rows, columns = output_sizes(problem)
        tiles = ceil_div(columns, _COLUMNS)
        axes = zip(AXES, self.layer.phases, output_cells(problem))
        phases = {f"phases.{name}": min(axis.stride, cells) for name, axis, cells in axes}
        tasks = math.prod([*rows, tiles, *phases.values()]) * self.layer.groups * self.group_blocks
        return Work(self, tasks, {"tiles": tiles} | phases, {})
