"""The data gradient as a product that gives each pixel of dy a whole window, and a pass that adds the windows up.

The product's lanes are the channels under every tap. So an image of one or three channels fills them, as in a decoder's
last layer, and no padding is multiplied. The multipliers bound the speed, or where dy has few channels the second pass.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import CLOCK, Work
from dnnkit.backends.cpu.runs import Run, Span, lane_numbers, spans
from dnnkit.backends.cpu.values import I32, I64, Index, Value
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.core.overlap import overlaps_itself
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import AXES, Layer, layer_arguments, volume_strides
from dnnkit.ops.conv.cpu.relay import Relay
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

_MOST_TERMS = 1024  # of a cell, which are one chain of roundings
_MOST_BYTES = 64 << 20  # of one image's windows
_COLUMNS, _CHANNELS = 512, 16  # of a task


class _Adding(NamedTuple):
    """x has the windows, each laid out as the weights of one output are. The lanes run along a row of the result."""

    layer: Layer
    window_strides: tuple[int, ...]  # of the channel and of each of AXES

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        channels, type = layer.groups * layer.group_inputs, floats.sum_type(b, layer.dtype)
        table, parameters = b.stack(8 * _MOST_TERMS), layer.epilogue.activation_parameters(b, type)
        with b.tasks() as task:
            sizes = [b.argument(f"size.{name}") for name in AXES]
            counts: list[Index] = [0, *sizes[:2], b.argument("pieces"), ceil_div(channels, _CHANNELS)]
            image, plane, row, piece, block = unravel(task, counts)
            rows, first = self._list_rows(b, table, plane, row), piece * _COLUMNS
            with b.loop(b.at_most(channels - block * _CHANNELS, _CHANNELS)) as within:
                channel = block * _CHANNELS + within
                windows = layer.tensor(b, "x").moved([image]).start + self._channel_offset(channel)
                out = layer.tensor(b, "out").run([image, plane, row, first])
                line = Run(out.at(0, channel), out.dtype, out.pixel_stride)
                bias = layer.load_bias_of(b, channel)
                for span in spans(b, b.at_most(sizes[2] - first, _COLUMNS), layer.lanes):
                    total = self._sum(b, windows, table, rows, first + span.first)
                    layer.epilogue.write_span(b, total + bias, parameters, line, None, span)
        return b.module

    def _channel_offset(self, channel: Value) -> Value:
        inputs, group_bytes = self.layer.group_inputs, self.layer.group_inputs * self.layer.taps * self.layer.dtype.size
        return channel // inputs * group_bytes + channel % inputs * self.window_strides[0]

    def _list_rows(self, b: KernelBuilder, table: Value, plane: Value, row: Value) -> Value:
        """The offset of each row of windows that falls on that row of the result. Gives how many there are."""
        x, count = self.layer.tensor(b, "x"), b.variable(0)
        for taps in b.nest(self.layer.window[:2]):
            (z, has_z), (y, has_y) = (self._reader(b, *each) for each in zip(range(2), (plane, row), taps))
            with b.when(has_z & has_y):
                within = taps[0] * self.window_strides[1] + taps[1] * self.window_strides[2]
                b.store(within + x.offset([0, z, y]), table + 8 * count.get())
                count.set(count.get() + 1)
        return count.get()

    def _reader(self, b: KernelBuilder, axis: int, cell: Value, tap: Value) -> tuple[Value, Value]:
        """The pixel of dy whose tap is on that cell, and whether there is one."""
        window = self.layer.windows[axis]
        reach = cell + b.argument(f"before.{AXES[axis]}") - tap * window.dilation
        pixel = reach // window.stride
        return pixel, (reach >= 0) & (reach % window.stride).equals(0) & (pixel < b.argument(f"outputs.{AXES[axis]}"))

    def _sum(self, b: KernelBuilder, windows: Value, table: Value, rows: Value, column: Value) -> Value:
        """For a vector of cells from that column, over every window that overlaps it."""
        layer, (taps, stride, _), lanes = self.layer, self.layer.windows[2], self.layer.lanes
        cell, total = column + b.argument("before.column"), b.variable(b.constant(floats.sum_type(b, layer.dtype), 0))
        first, end = ((b.at_least(cell + reach, 0) + (stride - 1)) // stride for reach in (1 - taps, lanes))
        with b.loop(b.at_most(end, b.argument("outputs.column")) - first) as index:
            tap, start = cell - (first + index) * stride, windows + (first + index) * layer.tensor(b, "x").strides[3]
            live = (lane_numbers(b, I32.times(lanes)) + b.broadcast(b.convert(tap, I32), lanes)).in_range(taps)
            part = b.variable(b.constant(total.get().type, 0))
            with b.loop(rows) as row:
                run = Run(start + b.load(I64, table + 8 * row), layer.dtype, self.window_strides[3])
                part.set(part.get() + run.load(b, Span(tap, lanes, live=live)))
            total.set(total.get() + part.get())
        return total.get()


def _to_windows(forward: ConvProblem) -> ConvProblem:
    """A window of one cell, whose input channels are the weights of one output, as they lie."""
    w, dy, cells = forward.w, forward.out, (1,) * len(forward.axes)
    shape = (dy.shape[0], forward.in_channels * forward.taps, *dy.shape[2:])
    return replace(
        forward,
        x=ArraySpec.dense(shape, channels_last_order(len(shape)), forward.dtype.accumulator),
        w=replace(
            w, shape=(w.shape[0], w.size // w.shape[0], *cells), strides=(w.strides[0], w.dtype.size, *[0] * len(cells))
        ),
        axes=tuple(Axis(size) for size in dy.shape[2:]),
    )


def _applies(forward: ConvProblem) -> bool:
    of_one_output = replace(forward.w, shape=forward.w.shape[1:], strides=forward.w.strides[1:])
    is_dense = of_one_output.span == (0, of_one_output.nbytes) and not overlaps_itself(of_one_output)
    *outer, columns = forward.volume
    terms = math.prod(axis.window for axis in outer) * ceil_div(columns.window, columns.stride)
    nbytes = math.prod(forward.out.shape[2:]) * forward.in_channels * forward.taps * forward.dtype.accumulator.size
    fits = terms <= _MOST_TERMS and nbytes <= _MOST_BYTES
    return is_dense and fits and forward.taps > 1 and columns.extent == columns.window


def candidates(
    problem: DataGradientProblem,
    settings: Settings,
    products: Callable[[DataGradientProblem, Settings], list[Candidate]],
) -> list[Candidate]:
    """For padding with zeros. `products` gives the candidates for the first step."""
    if not _applies(problem.forward):
        return []
    relay = Relay.of(problem, settings, _to_windows)
    second, w = relay.second, problem.w
    layer, (*outer, columns) = Layer.of(second), second.volume
    strides = [stride // w.dtype.size * layer.dtype.size for stride in (w.strides[1], *volume_strides(w))]
    kernel = _Adding(layer, (*strides[:3], strides[3] or layer.dtype.size))

    rows, pieces = second.batch * math.prod(axis.size for axis in outer), ceil_div(columns.size, _COLUMNS)
    channels = second.out.shape[1]
    work = Work(kernel, rows * pieces * ceil_div(channels, _CHANNELS), layer_arguments(second) | {"pieces": pieces}, {})

    load = 2 if kernel.window_strides[3] == layer.dtype.size else 2 * layer.lanes
    store = 8 if layer.out.column_stride == layer.out.dtype.size else 8 + 2 * layer.lanes
    listed = math.prod(axis.window * axis.output / axis.size for axis in outer)
    windows = min((layer.lanes + columns.window - 1) / columns.stride, columns.output)
    vectors = rows * channels * ceil_div(columns.size, layer.lanes)
    cycles = vectors * (windows * (6 + load * listed) + store) + relay.nbytes / 8

    best = min(products(relay.first, relay.left_by(settings)), key=lambda each: each.seconds)
    joined = relay.joined(best, work, cycles, settings)
    return [replace(joined, variant="overlap-add", seconds=joined.seconds + costs.WORTH_A_KERNEL / CLOCK)]
