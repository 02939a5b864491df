"""Cutting the weights into parts, whose sums stay in a core's own cache while the pixels pass.

A part is some outputs by some inputs of one group, or several whole groups. Its sums have a row for each output, and
the inputs along the lanes. Narrow groups share a vector: they are a bundle, and a row holds one output of each.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.copy import Pixels, copy_pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.problem import ConvProblem

_SLAB_VECTORS = 4  # of channels, so that a strided walk over the pixels takes several cache lines from each
_ROWS_AHEAD = 2  # by which the result is fetched. A part writes too little of each for the processor to follow.

Channels = Iterator[tuple[Value, int]]  # the first and how many; a loop over it emits its body for each length


class Place(NamedTuple):
    """Which part it is, along each of three ways to cut. Parts that share their inputs have the same `slab`."""

    groups: Value
    inputs: Value
    outputs: Value
    slab: Value


class Row(NamedTuple):
    """The sums of one output: for each tap, the inputs side by side. Strides are in bytes."""

    start: Value
    line_stride: int  # from one row of the window to the next, and on through its depth
    column_stride: int


class Part(NamedTuple):
    layer: Layer
    inputs_last: bool  # whether the result is channels-last rather than contiguous
    bundle_groups: int
    bundles: int
    outputs: int  # of a group
    inputs: int

    @classmethod
    def largest(cls, problem: ConvProblem, sums: int, taps: int, *, one_group: bool = False) -> Self:
        """With at most about so many sums, `taps` of them for a pair of channels. Square ones read the least."""
        layer, pairs = Layer.of(problem), max(sums // taps, 1)
        lanes, inputs, outputs = layer.lanes, layer.group_inputs, layer.group_outputs
        order = inputs_last(problem)
        sharing = 1 if one_group else layer.groups_in_a_vector
        bundle_pairs = outputs * round_up(sharing * inputs, lanes)
        if bundle_pairs <= pairs or sharing > 1:
            most = 1 if one_group else min(_SLAB_VECTORS * lanes // (sharing * inputs), pairs // bundle_pairs)
            return cls(layer, order, sharing, even_share(ceil_div(layer.groups, sharing), most), outputs, inputs)
        side = max(math.isqrt(pairs), pairs // outputs)
        unit = _SLAB_VECTORS * lanes if side >= _SLAB_VECTORS * lanes * 3 // 4 else lanes
        inputs = inputs if one_group else _share(inputs, max(side, unit), unit)
        return cls(layer, order, 1, 1, _share(outputs, pairs // round_up(inputs, lanes), lanes), inputs)

    def at_least(self, count: int) -> "Part":
        """A smaller one, if it takes that to make so many. No sum depends on the part that it is in."""
        part, lanes = self, self.layer.lanes
        while part.parts < count:
            if part.bundles > 1:
                part = part._replace(bundles=ceil_div(part.bundles, 2))
            elif part.inputs > max(part.outputs, _SLAB_VECTORS * lanes):
                part = part._replace(inputs=round_up(ceil_div(part.inputs, 2), _SLAB_VECTORS * lanes))
            elif part.outputs > 2 * lanes:
                part = part._replace(outputs=round_up(ceil_div(part.outputs, 2), lanes))
            else:
                break
        return part

    @property
    def name(self) -> str:
        return f"{self.outputs}x{self.inputs}" + " spread" * (self.bundle_groups > 1)

    @property
    def groups(self) -> int:
        return min(self.bundles * self.bundle_groups, self.layer.groups)

    @property
    def vectors(self) -> int:
        """Of a bundle's inputs."""
        return ceil_div(self.bundle_groups * self.inputs, self.layer.lanes)

    @property
    def cuts(self) -> list[int]:
        layer = self.layer
        pairs = (layer.groups, self.groups), (layer.group_inputs, self.inputs), (layer.group_outputs, self.outputs)
        return [ceil_div(*pair) for pair in pairs]

    @property
    def parts(self) -> int:
        """How many there are."""
        return math.prod(self.cuts)

    @property
    def slabs(self) -> int:
        return math.prod(self.cuts[:2])

    def place(self, number: Value) -> Place:
        groups, inputs, outputs = unravel(number, self.cuts)
        return Place(groups, inputs, outputs, number // self.cuts[2])

    def input_channels(self, b: KernelBuilder, slab: Value) -> Channels:
        return self._channels(b, slab // self.cuts[1], slab % self.cuts[1], self.layer.group_inputs, self.inputs)

    def output_channels(self, b: KernelBuilder, place: Place) -> Channels:
        return self._channels(b, place.groups, place.outputs, self.layer.group_outputs, self.outputs)

    def _channels(self, b: KernelBuilder, groups: Value, piece: Value, width: int, size: int) -> Channels:
        first = groups * (self.groups * width) + piece * size
        if self.groups > 1:
            counts = b.piece_length(groups, self.layer.groups * width, self.groups * width)
        else:
            counts = b.piece_length(piece, width, size)
        return ((first, count) for count in counts)

    @property
    def line_bytes(self) -> int:
        """Of the scratch "line", where a row is put in the result's order."""
        return self.layer.taps * self.vectors * self.layer.target.vector_bytes

    def write(
        self, b: KernelBuilder, place: Place, split: Value, adds: Value, row_of: Callable[[Value, Value], Row]
    ) -> None:
        """Into that split's sums. `row_of` takes a bundle and an output, and may emit code."""
        layer, size = self.layer, self.layer.dtype.accumulator.size
        first_group, first_output = place.groups * self.groups, place.outputs * self.outputs
        groups = b.at_most(layer.groups - first_group, self.groups)
        outputs = b.at_most(layer.group_outputs - first_output, self.outputs)
        first_input = place.inputs * (self.inputs * (1 if self.inputs_last else layer.taps))
        sums = b.array(ARRAYS.index("w")) + (split * b.argument("split_bytes") + first_input * size)
        with b.loop(groups, self.bundle_groups) as bundle_start, b.loop(outputs) as output:
            runs = self._in_order(b, row_of(bundle_start // self.bundle_groups, output))
            sharing = b.at_most(groups - bundle_start, self.bundle_groups) if self.bundle_groups > 1 else 1
            with b.loop(sharing) as group:
                channel = (first_group + bundle_start + group) * layer.group_outputs + first_output + output
                target = sums + channel * (layer.group_inputs * layer.taps * size)
                for inputs in b.piece_length(place.inputs, layer.group_inputs, self.inputs):
                    for source, offset, length in runs(group * self.inputs, inputs):
                        self._copy(b, source, target + offset * size, length, adds)

    def _in_order(self, b: KernelBuilder, row: Row) -> Callable[[Value, int], Iterator[tuple[Value, Index, int]]]:
        """For some inputs, the runs that lie in order: their address, their place in the result, and their length."""
        layer, wide, width = self.layer, self.layer.dtype.accumulator, self.layer.window[2]
        lines = layer.taps // width

        def by_tap(first: Value, inputs: int) -> Iterator[tuple[Value, Index, int]]:
            for line, column in b.nest([lines, width]):
                offset = line * row.line_stride + column * row.column_stride + first * wide.size
                yield row.start + offset, (line * width + column) * layer.group_inputs, inputs

        if self.inputs_last or layer.taps == 1:
            return by_tap
        line, inputs = b.scratch("line"), self.bundle_groups * self.inputs
        runs, taps = (1, layer.taps) if lines == 1 or row.line_stride == width * row.column_stride else (lines, width)
        with b.loop(runs) as run:
            source = Pixels(row.start + run * row.line_stride, wide, row.column_stride, wide.size)
            target = Pixels(line + run * (taps * wide.size), wide, wide.size, layer.taps * wide.size)
            copy_pixels(b, source, target, taps, inputs)
        return lambda first, count: iter([(line + first * (layer.taps * wide.size), 0, count * layer.taps)])

    def _copy(self, b: KernelBuilder, source: Value, target: Value, length: int, adds: Value) -> None:
        wide = self.layer.dtype.accumulator
        ahead = _ROWS_AHEAD * self.layer.group_inputs * self.layer.taps * wide.size
        for adding in b.either(adds):
            for first, count in b.pieces(length, self.layer.lanes, unroll=4):
                value, slot = floats.load(b, wide, source + first * wide.size, count), target + first * wide.size
                b.prefetch(slot + ahead)
                floats.store(b, wide, value + floats.load(b, wide, slot, count) if adding else value, slot, count)


def inputs_last(problem: ConvProblem) -> bool:
    return problem.taps > 1 and problem.group_inputs > 1 and problem.w.is_unit_stride(1)


def _share(total: int, most: int, unit: int) -> int:
    """An even one, in whole units where there is room for one."""
    if total <= most or most < unit:
        return even_share(total, most)
    return min(even_share(ceil_div(total, unit), most // unit) * unit, total)
