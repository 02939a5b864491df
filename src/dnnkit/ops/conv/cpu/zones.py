"""Cutting the output into zones, in each of which every pixel has the same taps inside the image."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import I64, POINTER, Value
from dnnkit.core.arrays import numpy_address
from dnnkit.core.geometry import Axis
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.layer import DIMENSIONS, Layer
from dnnkit.ops.conv.cpu.phases import PhaseTaps
from dnnkit.ops.conv.problem import ConvProblem

_ENTRY_BYTES = 8 * (1 + 4 * len(DIMENSIONS))


class Zone(NamedTuple):
    first: tuple[int, ...]  # for each of DIMENSIONS
    size: tuple[int, ...]
    taps: int

    @property
    def pixels(self) -> int:
        return math.prod(self.size)


def zones_of(problem: ConvProblem) -> list[Zone]:
    """Those with the most taps come first, so that the last tasks are short."""
    found = []
    for bands in itertools.product([(0, problem.batch, 1)], *map(_bands, problem.volume)):
        first, size, taps = zip(*bands)
        found.append(Zone(first, size, math.prod(taps)))
    return sorted(found, key=lambda zone: -zone.taps)


def _bands(axis: Axis) -> list[tuple[int, int, int]]:
    """The first output of each, its outputs and its taps."""
    reaches = [reach for tap in range(axis.window) if (reach := axis.outputs_inside(tap))]
    edges = sorted({0, axis.output, *(edge for reach in reaches for edge in (reach.start, reach.stop))})
    return [(first, end - first, sum(first in reach for reach in reaches)) for first, end in itertools.pairwise(edges)]


def zoned_work(zones: Sequence[Zone], grids: Sequence[Grid], works: Sequence[Work]) -> Work:
    """From a grid for each zone, and the work on each by itself. It has the table that `numbered_box` reads."""
    rows = [(grid.boxes, *zone.first, *grid.outputs, *grid.box, *grid.counts) for zone, grid in zip(zones, grids)]
    table = np.array(rows, np.int64)
    arguments = {"zones": numpy_address(table), "boxes": sum(grid.boxes for grid in grids)}
    scratch = {name: max(work.scratch[name] for work in works) for name in works[0].scratch}
    return Work(works[0].kernel, sum(work.tasks for work in works), arguments, scratch, kept=table)


def numbered_box(b: KernelBuilder, number: Value) -> Box:
    """The boxes are numbered through one zone after another."""
    entry, within = b.variable(b.argument("zones", POINTER)), b.variable(number)
    with b.repeat() as leave_if:
        boxes = b.load(I64, entry.get())
        leave_if(within.get() < boxes)
        within.set(within.get() - boxes)
        entry.set(entry.get() + _ENTRY_BYTES)
    fields = [b.load(I64, entry.get() + offset) for offset in range(8, _ENTRY_BYTES, 8)]
    origin, outputs, sizes, counts = (
        fields[at : at + len(DIMENSIONS)] for at in range(0, len(fields), len(DIMENSIONS))
    )
    box = Box.in_grid(b, within.get(), outputs, sizes, counts)
    return box._replace(first=tuple(start + first for start, first in zip(origin, box.first)))


def taps_inside(b: KernelBuilder, layer: Layer, box: Box, axis: int) -> PhaseTaps:
    """Along that axis, for a box within one zone."""
    window, cell = layer.windows[axis], layer.cell(b, axis, box.first[1 + axis])
    first, end = (
        b.at_most((b.at_least(edge - cell, 0) + (window.dilation - 1)) // window.dilation, window.taps)
        for edge in (b.index(0), layer.cells_read(b, axis))
    )
    return PhaseTaps(end - first, first, first)
