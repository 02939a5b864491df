"""Softmax on a CPU. Memory is read once, and the exponential bounds the speed of what fits the caches.

A task takes whole rows, and its later passes find them in the cache. The pass that computes most fetches the next rows.
Rows too long for that, or too few for the threads, are cut in parts: one stage measures those, and a second merges the
measures and writes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Span, partial_span, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.softmax.cpu.passes import Backward, Fetch, Forward, Measures, Stash
from dnnkit.ops.softmax.cpu.rows import Cell, Group, Shape

MOST_MEASURES = 3


class Softmax(NamedTuple):
    """Its levels are the outermost loop within a row, which parts cut; the loop that groups cut; and the rest."""

    target: Target
    shape: Shape
    passes: Forward | Backward
    stash: str
    stage: str  # "whole", "measure" or "write"
    fetched: tuple[tuple[int, ...], tuple[int, ...]]  # the arrays that measuring fetches ahead, and that writing does
    levels: int

    def generate(self) -> Module:
        b, shape, arrays = KernelBuilder(Module(self.target)), self.shape, range(len(self.shape.dense))
        grid, inner = tiles.Grid(b, self.levels, len(arrays)), tiles.Grid(b, shape.row_loops - 1, len(arrays), "inner")
        scratch, row_strides = tiles.room(b, "stash"), [strides[1] for strides in grid.strides]
        ahead = [b.argument(f"ahead{place}") for place in arrays]
        with b.tasks() as slot:
            task = slot + b.argument("round") * b.argument("round_tasks")
            with b.when(task < b.argument("tasks")):
                starts, (length, rows, *_) = grid.tile(task)
                corners = [b.array(place) + grid.offset(place, starts) for place in arrays]
                strides = [[*inner.strides[place], grid.strides[place][0]] for place in arrays]
                for span in self._groups(b, rows):
                    first = [corner + span.first * stride for corner, stride in zip(corners, row_strides)]
                    group = Group(b, shape, first, row_strides, span, [*inner.sizes, length], strides)
                    self._emit(group, Stash(b, self.stash, scratch), slot, grid.blocks[0], ahead)
        return b.module

    def _groups(self, b: KernelBuilder, rows: Value) -> Iterator[Span]:
        count = self.shape.rows
        if self.shape.across:
            yield from spans(b, rows, count)
            return
        with b.loop(rows, count) as first:
            yield Span(first, 1) if count == 1 else partial_span(b, first, count, rows - first)

    def _emit(self, group: Group, stash: Stash, slot: Value, parts: Value, ahead: list[Value]) -> None:
        b, type = group.b, self.shape.type.times(self.shape.rows)
        size = type.lanes * type.bits // 8

        def fetch(places: Sequence[int]) -> Fetch:
            def emit(cell: Cell) -> None:
                for place in places:
                    cell.prefetch(place, ahead[place])

            return emit

        def stored(slot: Value) -> list[Value]:
            return [b.shared() + (slot * MOST_MEASURES + index) * size for index in range(MOST_MEASURES)]

        def each_part() -> Iterator[Measures]:
            first = slot - slot % parts
            with b.loop(parts) as part:
                yield [b.load(type, address) for address in stored(first + part)]

        while_measuring, while_writing = map(fetch, self.fetched)
        if self.stage == "write":
            own = [b.load(type, address) for address in stored(slot)]
            self.passes.write(group, self.passes.merge(b, self.shape, each_part), stash, while_writing, own)
        elif self.stage == "measure":
            for measure, address in zip(self.passes.measure(group, stash, while_measuring), stored(slot)):
                b.store(measure, address)
        else:
            self.passes.write(group, self.passes.measure(group, stash, while_measuring), stash, while_writing)
