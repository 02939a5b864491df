"""Overlap-save: the image is cut into tiles that overlap by a window, and each gives the outputs that do not wrap."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.fft_transform import Schedule, complex_shape, cycles_a_cell, radices
from dnnkit.ops.conv.cpu.layer import AXES, Layer, output_sizes
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.problem import ConvProblem

_ROOM = 8 << 20
_WIDTHS = (1.25, 2, 3, 5, 8)  # of a tile, in windows
MOST_CELLS = 1 << 17  # of a tile
AHEAD = 32  # pixels to prefetch by. A tile takes one line of each, and the processor misses such a stream.


class Tiling(NamedTuple):
    shape: tuple[int, ...]  # the cells of a tile in depth, down and across
    grid: Grid  # of its outputs

    @classmethod
    def choices(cls, problem: ConvProblem) -> list[Self]:
        """From the smallest."""
        first, found = next(index for index, axis in enumerate(problem.volume) if axis.window > 1), {}
        for width in _WIDTHS:
            axes = [
                _along(axis, math.ceil(width * axis.extent), 1 + (index == first), problem.padding_mode)
                for index, axis in enumerate(problem.volume)
            ]
            shape, outputs = zip(*axes)
            if math.prod(shape) <= MOST_CELLS:
                found[shape] = cls(shape, Grid(output_sizes(problem), (1, *outputs)))
        return list(found.values())

    @property
    def name(self) -> str:
        return "x".join(str(size) for size in self.shape if size > 1)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    def spectrum_bytes(self, layer: Layer) -> int:
        return odd_lines(self.cells * layer.target.vector_bytes)

    def transform_cycles(self, layer: Layer) -> float:
        """With the filling or the emptying of its tile."""
        passes = sum(cycles_a_cell(radices(size) or ()) for size in complex_shape(self.shape))
        spilled = 2 * self.spectrum_bytes(layer) / layer.target.cache_bytes
        return self.cells * (passes + 4) * min(max(spilled, 1), 1.5) + 200

    def schedule(self, layer: Layer) -> Schedule:
        return Schedule.of(self.shape, layer.dtype.accumulator, layer.target.vector_bytes)

    def arguments(self, layer: Layer, schedule: Schedule) -> dict[str, float]:
        sizes = {f"tile.{name}": size for name, size in zip(AXES, self.shape)} | {"tiles": self.grid.boxes}
        spectrum = {"spectrum": self.spectrum_bytes(layer), "fft.scale": 2 / self.cells}
        return {**self.grid.arguments(), **schedule.arguments, **sizes, **spectrum}


def _along(axis: Axis, most: int, multiple: int, mode: str) -> tuple[int, int]:
    """The cells of a tile and its outputs. A lone tile may wrap into the zeros at its own start."""
    if axis.window == 1:
        return 1, 1
    outputs = even_share(axis.output, (most - axis.extent) // axis.stride + 1)
    cells, whole = ((count - 1) * axis.stride + axis.extent for count in (outputs, axis.output))
    if mode == "zeros" and axis.before > 0:
        whole = max(min(whole, axis.before + axis.size), whole - axis.before, axis.extent, whole - axis.extent + 1)
    if whole <= most:
        cells, outputs = whole, axis.output
    if cells > MOST_CELLS:
        return cells, outputs
    return multiple * next(n for n in itertools.count(ceil_div(cells, multiple)) if radices(n) is not None), outputs


def room_for_spectra(settings: Settings) -> int:
    """A thread's, unless a batch of one tile needs more."""
    return _ROOM if settings.workspace_limit is None else min(_ROOM, settings.workspace_limit // 2)


def why_not_tiles(problem: ConvProblem) -> str | None:
    if problem.taps == 1:
        return f"needs a window of more than one tap, got {problem.w.shape[2:]}"
    if not Tiling.choices(problem):
        extents = tuple(axis.extent for axis in problem.axes)
        return f"has tiles of at most {MOST_CELLS} cells, too few for a window that spans {extents}"
    return None


def cell_offset(b: KernelBuilder, place: Sequence[Index], steps: Sequence[int]) -> Value:
    """In a tile."""
    depth, row, column = (index * step for index, step in zip(place, steps))
    return ((depth * b.argument("tile.row") + row) * b.argument("tile.column") + column) * b.target.vector_bytes


def clear(b: KernelBuilder, layer: Layer, tile: Value) -> None:
    with b.loop(2 * b.argument("fft.half"), layer.target.vector_bytes) as offset:
        fill_zeros(b, tile + offset, layer.dtype.accumulator, layer.lanes)


def read_tile(b: KernelBuilder, layer: Layer, box: Box, tile: Value, first_channel: Value, channels: int) -> None:
    """The cells of x for that box of outputs. Spare lanes get zeros, since old values there could be slow ones."""
    cellwise = layer._replace(windows=(Window(1, 1, 1),) * 3)
    first = box.first[0], *(start * window.stride for start, window in zip(box.first[1:], layer.windows))
    if channels < layer.lanes:
        clear(b, layer, tile)
    cells = Box(first, (1, *(b.argument(f"tile.{name}") for name in AXES)))
    Staging(cellwise, layer.dtype.accumulator, layer.lanes, (False,) * 3, AHEAD).stage(
        b, cells, tile, first_channel, channels
    )
