"""Laying out a kernel in which each thread computes a small block of outputs from the patch of cells around it.

The *axes* are the dimensions that windows span, and the others are *passive*. A thread holds its cells in registers, as
a flat tuple in C order, so a cell that several windows share is loaded once. If a passive dimension is innermost in
memory, each cell is a vector along it. If the last axis is, its cells are loaded as vectors and taken apart.
patches.py has the kernel's side.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, divisors_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop
from dnnkit.core.spec import ArraySpec

_WARPS = 4

Groups = tuple[tuple[int, ...], ...]  # for each result, the places in a tuple of the cells that make it up


class Reach(NamedTuple):
    """The cells of one axis that a thread takes: block b has b * advance + c for each c, if it is below `end`."""

    advance: int
    cells: tuple[int, ...]
    end: int


class Lanes(NamedTuple):
    counts: Any  # of blocks along each loop, outermost first, as Divisors
    total: Any
    passive: Any  # the places of the passive loops among those
    axes: Any  # and those of the axes
    WIDTH: Any  # of a cell, along the innermost loop
    LANES: Any


class Patch(NamedTuple):
    start: Any
    stored: Any  # if not, it is a mere numbering, and a load gives the offsets
    passive_steps: Any
    steps: Any
    ends: Any
    advances: Any
    cells: Any  # on the last axis, those that start a run
    picks: Any  # the places of the wanted cells within a row's runs
    RUN: Any  # the cells of the last axis that one instruction moves


@dataclass(frozen=True)
class Layout:
    """Of a kernel's arrays, which differ in shape only along the axes. Threads follow the memory of the first."""

    specs: Sequence[ArraySpec]
    axes: Sequence[int]
    card: Card

    @cached_property
    def loops(self) -> list[Loop | int]:
        """Outermost first: the passive ones, merged where they can be, and the axes by their dimensions."""
        first, found = self.specs[0], list[Loop | int]()
        order = sorted(first.order, key=lambda d: first.shape[d] > 1)
        for is_axis, group in itertools.groupby(order, self.axes.__contains__):
            dimensions = list(group)
            found += dimensions if is_axis else nest.loops_over(first.shape, dimensions, [s.steps for s in self.specs])
        return found if len(found) > len(self.axes) else [Loop(1, (0,) * len(self.specs)), *found]

    @property
    def passive(self) -> list[Loop]:
        return [loop for loop in self.loops if isinstance(loop, Loop)]

    @property
    def is_planar(self) -> bool:
        """Whether an axis is innermost."""
        return not isinstance(self.loops[-1], Loop)

    @property
    def width(self) -> int:
        """The widest cell that moves as a vector."""
        return 1 if self.is_planar else self.vector(0, self.passive[-1].size, self.passive[-1].strides[0])

    def run(self, place: int, end: int) -> int:
        """The most cells of the last axis that move as a vector."""
        return self.vector(place, end, self.specs[place].steps[self.axes[-1]]) if self.is_planar else 1

    def vector(self, place: int, size: int, step: int) -> int:
        spec = self.specs[place]
        steps = [loop.strides[place] for loop in self.passive] + [spec.steps[d] for d in self.axes]
        if step != 1 or not spec.aligned:
            return 1
        steps.remove(1)
        return math.gcd(VECTOR_BYTES // spec.dtype.size, size, *steps)


@dataclass(frozen=True)
class Blocks:
    layout: Layout
    block: Sequence[int]  # the outputs along each axis
    width: int
    grid: Grid

    def __str__(self) -> str:
        return "x".join(map(str, self.block)) + f" of {self.width}"

    @property
    def counts(self) -> list[int]:
        layout = self.layout
        sizes = {d: ceil_div(layout.specs[0].shape[d], block) for d, block in zip(layout.axes, self.block)}
        *outer, inner = (loop.size if isinstance(loop, Loop) else sizes[loop] for loop in layout.loops)
        return [*outer, inner // self.width]

    @property
    def own(self) -> list[Reach]:
        """The block itself."""
        shape = self.layout.specs[0].shape
        return [Reach(block, tuple(range(block)), shape[d]) for d, block in zip(self.layout.axes, self.block)]

    def program(self, kernel: Any, **arguments: Any) -> Program:
        """The kernel also takes `grid` and `lanes`."""
        grid, loops, total = self.grid, self.layout.loops, math.prod(self.counts)
        lanes = Lanes(
            counts=divisors_of(self.counts, grid),
            total=grid.integer(total),
            passive=tuple(place for place, loop in enumerate(loops) if isinstance(loop, Loop)),
            axes=tuple(map(loops.index, self.layout.axes)),
            WIDTH=self.width,
            LANES=_WARPS * self.layout.card.warp_size,
        )
        arguments |= {"grid": grid, "lanes": lanes}
        return Program(kernel=kernel, arguments=arguments, count=ceil_div(total, lanes.LANES), warps=_WARPS)

    def patch(self, place: int, slot: int, reaches: Sequence[Reach]) -> Patch:
        """Of the layout's array at that place."""
        layout, spec = self.layout, self.layout.specs[place]
        run = math.gcd(layout.run(place, reaches[-1].end), reaches[-1].advance)
        passive, steps = [loop.strides[place] for loop in layout.passive], [spec.steps[d] for d in layout.axes]
        return self._patch(Pointer(slot, spec.dtype, spec.aligned), passive, steps, reaches, run)

    def numbering(self, steps: Sequence[int], reaches: Sequence[Reach]) -> Patch:
        return self._patch(0, [0], steps, reaches, 1)

    def _patch(
        self, start: Any, passive: Sequence[int], steps: Sequence[int], reaches: Sequence[Reach], run: int
    ) -> Patch:
        *outer, last = (reach.cells for reach in reaches)
        runs, vector = sorted({cell // run * run for cell in last}), run * self.width
        return Patch(
            start=start,
            stored=isinstance(start, Pointer),
            passive_steps=tuple(nest.step_of(step, vector, self.grid) for step in passive),
            steps=tuple(nest.step_of(step, vector, self.grid) for step in steps),
            ends=tuple(self.grid.integer(max(reach.end, 0)) for reach in reaches),
            advances=tuple(reach.advance for reach in reaches),
            cells=(*outer, tuple(runs)),
            picks=tuple(runs.index(cell // run * run) * run + cell % run for cell in last),
            RUN=run,
        )


def cells_of(windows: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Those that any of an axis's windows holds."""
    return tuple(sorted({cell for window in windows for cell in window}))


def groups(cells: Sequence[Sequence[int]], windows: Sequence[Sequence[Sequence[int]]]) -> Groups:
    """For a patch with these cells on each axis, and these windows of them."""
    places = {cell: place for place, cell in enumerate(itertools.product(*cells))}
    return tuple(tuple(map(places.__getitem__, itertools.product(*box))) for box in itertools.product(*windows))


def passes(windows: Sequence[Sequence[Sequence[int]]]) -> tuple[Groups, ...]:
    """The same one axis at a time, from the last. Neighbouring windows then share their partial results."""
    cells: list[Sequence[int]] = [cells_of(each) for each in windows]
    found = []
    for axis in reversed(range(len(windows))):
        found.append(groups(cells, [windows[a] if a == axis else singly(each) for a, each in enumerate(cells)]))
        cells[axis] = range(len(windows[axis]))
    return tuple(found)


def singly(cells: Sequence[int]) -> list[list[int]]:
    return [[cell] for cell in cells]
