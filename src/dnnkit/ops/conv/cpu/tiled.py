"""The kernel of `direct` and `implicit_gemm`, which differ in how they stage their inputs.

A task is a box of pixels by a block of output channels. The box's inputs and the block's weights stay in the core's
own cache while register tiles pass over them, so the multipliers bound the speed. A long sum is cut into segments:
that keeps its weights in the cache, and its rounding error small. A strided data gradient takes each phase in turn.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import Lookahead, Stream, Sums, row_tiles, tile_count, whole_sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.forking import cached_property, import_module
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs, sweeps
from dnnkit.ops.conv.cpu.binding import Weights
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.ends import Ends, FloatEnds
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_cells, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.phases import PhaseTaps
from dnnkit.ops.conv.cpu.pixel_table import MOST_PIXELS, PixelTable
from dnnkit.ops.conv.cpu.staging import Inputs, Staging, in_place
from dnnkit.ops.conv.cpu.sweeps import Loop
from dnnkit.ops.conv.problem import ConvProblem

_LONGEST_CHAIN = 1024  # of additions. With equal terms every rounding errs the same way, to 1e-5 over so many.
_INPUTS_A_FETCH = 64


@dataclass(frozen=True)
class Tiled:
    layer: Layer
    blocking: Blocking
    unfolded: tuple[bool, ...] | None  # None if the inputs are read in place
    merged: int = 0  # the last axes whose taps lie so close that they count as further input channels

    @cached_property
    def outer_taps(self) -> int:
        return math.prod(self.layer.window[: 3 - self.merged])

    @property
    def _taps_in_a_sum(self) -> int:
        return self.outer_taps

    @cached_property
    def turn_inputs(self) -> int:
        return self.blocking.turn_inputs

    @cached_property
    def run(self) -> int:
        """The inputs of one outer tap, which lie side by side, up to whole turns."""
        return round_up(self.layer.taps // self.outer_taps * self.layer.group_inputs, self.blocking.turn_inputs)

    @cached_property
    def segment(self) -> int:
        """As much of a run as keeps the weights within a quarter of the cache, and a chain of roundings short."""
        terms = self.layer.target.cache_bytes // 4 // self.blocking.input_bytes
        most = (terms if self.layer.dtype.is_integer else min(terms, _LONGEST_CHAIN)) // self._taps_in_a_sum
        return round_up(even_share(self.run, most), self.blocking.turn_inputs)

    @cached_property
    def segments(self) -> int:
        return ceil_div(self.run, self.segment)

    @cached_property
    def panel_bytes(self) -> int:
        """The weights of one block and segment."""
        return self.outer_taps * self.segment * self.blocking.input_bytes

    @cached_property
    def staging(self) -> Staging | None:
        """A step may reach past a group's inputs. An integer there vanishes against its weight; a NaN would not."""
        operand, channels = self.blocking.tile.operand, self.blocking.slab_inputs
        room = channels if operand.is_integer else max(channels, self.run)
        return Staging(self.layer, operand, room, self.unfolded, pads=True) if self.unfolded else None

    def generate(self) -> Module:
        b, layer, blocking = KernelBuilder(Module(self.layer.target)), self.layer, self.blocking
        table = self._table(b)
        with self._tasks(b) as (number, block):
            box = self._box(b, number)
            inputs = self._inputs(b, box, number, block // blocking.slab_blocks)
            inputs = inputs._replace(pixels=inputs.pixels.moved(channel=blocking.input_in_slab(block)))
            whole = Destination.of(
                b, layer, box.with_all_phases(b, layer), blocking.first_output(block), blocking.width
            )
            for outputs in blocking.outputs(b, block):
                with whole.open(b, outputs):
                    for destination, taps in self._phases(b, box, whole):
                        with b.when_changed("table", _table_key(b, layer, number, box, destination.box)):
                            table.fill(inputs.pixels, destination)
                        self._block(b, table, inputs, taps, destination, block, outputs)
        return b.module

    def _box(self, b: KernelBuilder, number: Value) -> Box:
        return Box.numbered(b, number)

    def _table(self, b: KernelBuilder) -> PixelTable:
        return PixelTable(b, self.blocking.rows)

    @contextmanager
    def _tasks(self, b: KernelBuilder) -> Iterator[tuple[Value, Value]]:
        """The number of each one's box, and its block."""
        with b.tasks() as task:
            yield task // self.blocking.blocks, task % self.blocking.blocks

    def _phases(self, b: KernelBuilder, box: Box, whole: Destination) -> Iterator[tuple[Destination, list[PhaseTaps]]]:
        """Those that have cells in the box. Only a strided data gradient has several."""
        axes = self.layer.phases
        counts = [b.at_most(b.index(n), a.stride) if a.stride > 1 else 1 for a, n in zip(axes, whole.box.size[1:])]
        for phase in b.nest(counts):
            yield whole.of_phase(box, phase), [axis.taps_of(b, each) for axis, each in zip(axes, phase)]

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        if not self.staging:
            return in_place(b, self.layer, box, slab * self.blocking.slab_inputs)
        with b.when_changed("staged", number * self.blocking.slabs + slab):
            self.stage(b, box, slab, b.scratch("staged"))
        return self.staging.inputs(box, b.scratch("staged"))

    def stage(self, b: KernelBuilder, box: Box, slab: Value, start: Value) -> None:
        assert self.staging
        if self.staging.channels > self.blocking.slab_inputs:
            self.staging.clear(b, box, start, self.blocking.slab_inputs)
        for channels in b.piece_length(slab, self.layer.groups * self.layer.group_inputs, self.blocking.slab_inputs):
            self.staging.stage(b, box, start, slab * self.blocking.slab_inputs, channels)

    def _ends(self, b: KernelBuilder, destination: Destination, block: Value, outputs: int) -> Ends:
        return FloatEnds(b, self.blocking, destination, outputs)

    def _block(
        self,
        b: KernelBuilder,
        table: PixelTable,
        inputs: Inputs,
        taps: list[PhaseTaps],
        destination: Destination,
        block: Value,
        outputs: int,
    ) -> None:
        blocking, ends = self.blocking, self._ends(b, destination, block, outputs)
        first_input, first_weight = self._first_tap(inputs, taps)
        with b.loop(self.segments) as segment:
            panel, loops = block * self.segments + segment, self._loops(b, inputs, taps, segment)
            start = inputs.pixels.moved(channel=segment * self.segment).start + first_input
            panel_start = b.array(ARRAYS.index("w")) + (panel * self.panel_bytes + first_weight)
            ahead = self._lookahead(b, destination.box, panel)

            for first, rows in row_tiles(b, b.index(destination.box.pixels), blocking.rows):
                with b.when(segment.equals(self.segments - 1)):
                    destination.prefetch(b, table.places(first, rows), outputs)
                sweep = functools.partial(
                    sweeps.turns, b, loops, [start + offset for offset in table.inputs(first, rows)]
                )
                sums = ends.start(segment, rows, sweep)
                with self._short_chains(b, sums) as after_turn:
                    for sources, weights in sweep(panel_start):
                        blocking.turn(b, sums, sources, weights)
                        for _ in range(self._fetches):
                            ahead.fetch()
                        after_turn()
                totals = [total for row in sums for total in blocking.tile.finish(b, row)]
                for whole in self._whole_sums(b, totals, first, segment):
                    ends.finish(whole, table.places(first, rows))

    def _first_tap(self, inputs: Inputs, taps: list[PhaseTaps]) -> tuple[Index, Index]:
        """The offsets of that of a phase: in the inputs, and in a panel."""
        _, height, width = self.layer.window
        tap = (taps[0].first * height + taps[1].first) * width + taps[2].first
        offset = sum((each.first_coarse * stride for each, stride in zip(taps, inputs.tap_strides)), 0)
        return offset, tap * (self.segment * self.blocking.input_bytes)

    @contextmanager
    def _short_chains(self, b: KernelBuilder, sums: Sums) -> Iterator[Callable[[], None]]:
        """Where the taps alone make too long a chain, the sums are put aside every so many turns and start afresh."""
        terms = self.outer_taps * self.segment
        if self.layer.dtype.is_integer or self.outer_taps <= _LONGEST_CHAIN:
            yield lambda: None
            return
        period, turns = ceil_div(math.isqrt(terms), self.blocking.turn_inputs), b.variable(0)
        pairs = [(total, b.variable(b.constant(total.get().type, 0))) for row in sums for total in row]

        def after_turn() -> None:
            turns.set(turns.get() + 1)
            with b.when(turns.get().equals(period)):
                turns.set(0)
                for total, aside in pairs:
                    aside.set(aside.get() + total.get())
                    total.set(0)

        yield after_turn
        for total, aside in pairs:
            total.set(total.get() + aside.get())

    def _whole_sums(self, b: KernelBuilder, totals: list[Value], first: Value, segment: Value) -> Iterator[list[Value]]:
        """The body runs after the last segment. Until then, the totals wait in scratch."""
        if self.segments == 1:
            yield totals
            return
        size = self.layer.target.vector_bytes
        start = b.scratch("partial") + first * (self.blocking.vectors * size)
        slots = [start + index * size for index in range(len(totals))]
        yield from whole_sums(b, totals, slots, segment > 0, segment.equals(self.segments - 1))

    def _loops(self, b: KernelBuilder, inputs: Inputs, taps: list[PhaseTaps], segment: Value) -> list[Loop]:
        turn, run, input_bytes = self.turn_inputs, self.run, self.blocking.input_bytes
        channels = b.at_most(run - segment * self.segment, self.segment) if run % self.segment else self.segment
        inner = Loop(channels // turn, turn * self.blocking.tile.operand.size, turn * input_bytes)
        axes = list(zip(self.layer.phases[: 3 - self.merged], taps, inputs.tap_strides))
        return sweeps.over_taps(inner, axes, self.segment * input_bytes)

    @property
    def _fetches(self) -> int:
        """Those of one turn, so that a long turn keeps up."""
        return ceil_div(self.turn_inputs, _INPUTS_A_FETCH)

    def _lookahead(self, b: KernelBuilder, box: Box, panel: Value) -> Lookahead:
        """The next panel of weights, or this panel's share of the next box's inputs."""
        layer, blocking, pixels = self.layer, self.blocking, b.index(box.pixels)
        panels = blocking.blocks * self.segments
        weights = Stream(b.array(ARRAYS.index("w")) + (panel + 1) % panels * self.panel_bytes, self.panel_bytes)
        last_taps = [layer.cell(b, axis, box.first[1 + axis]) + (w.extent - 1) for axis, w in enumerate(layer.windows)]
        beyond = layer.tensor(b, "x").moved([box.first[0], *last_taps]).start + pixels * b.argument("ahead.x")
        first, second = (image_stream(b, "x", beyond, pixels, 2 * panel + half, 2 * panels) for half in (0, 1))
        turns = tile_count(pixels, blocking.rows) * (self.outer_taps * self.segment // self.turn_inputs)
        return lookahead(b, weights, (first, second), turns * self._fetches)

    # Planning

    @property
    def variant(self) -> str:
        return self.blocking.name

    @cached_property
    def weight_bytes(self) -> int:
        return self.blocking.blocks * self.segments * self.panel_bytes

    def packing(self, w: ArraySpec) -> Weights:
        return Packing.of(w, self.layer, self.blocking, self.segment)

    @property
    def large_box_bytes(self) -> int:
        """Of its inputs, where the weights come from afar."""
        return self.layer.target.cache_bytes // 2

    def _grid(self, problem: ConvProblem, threads: int) -> Grid:
        return grid_of(self, output_sizes(problem), output_cells(problem), threads)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid = self._grid(problem, threads)
        arguments = grid.arguments() | lookahead_arguments(problem, self.layer, self.weight_bytes, grid.pixels)
        return Work(self, grid.boxes * self.blocking.blocks, arguments, self._scratch(problem, grid))

    def _scratch(self, problem: ConvProblem, grid: Grid) -> dict[str, int]:
        blocking, vector_bytes = self.blocking, self.layer.target.vector_bytes
        scratch = destination_scratch(self.layer, _cells(self.layer, output_cells(problem), grid.box), blocking.width)
        if staging := self.staging:
            scratch["staged"] = staging.nbytes(grid.box) + vector_bytes  # which the last step may reach into
        if self.segments > 1:
            scratch["partial"] = (grid.pixels + blocking.rows) * blocking.vectors * vector_bytes
        return scratch

    def multiplying_cycles(self, pixels: int) -> float:
        return self.outer_taps * self.run // self.blocking.tile.step_inputs * costs.block_step(self.blocking, pixels)

    def cycles(self, problem: ConvProblem) -> float:
        grid = self._grid(problem, 1)
        return self._box_cycles(grid) * problem.pixels / grid.pixels

    def _box_cycles(self, grid: Grid, share_of_taps: float = 1) -> float:
        blocking, layer = self.blocking, self.layer
        finishing = grid.pixels * blocking.blocks * (blocking.vectors + 1) * self.segments * layer.phase_count
        staging = costs.staging(self.staging, grid.box) * blocking.slabs if self.staging else 0
        multiplying, streaming = self.multiplying_cycles(grid.pixels), costs.streaming(layer, self.weight_bytes)
        transposing = 0 if layer.out.interleaved else 8 * grid.pixels * blocking.blocks * blocking.vectors
        return max(share_of_taps * multiplying + finishing, share_of_taps * streaming, transposing) + staging


@functools.lru_cache(maxsize=16)
def grid_of(kernel: Tiled, outputs: tuple[int, ...], cells: tuple[int, ...], threads: int) -> Grid:
    """Small boxes share out evenly. But each reads all the weights, so if those come from afar it is large."""
    layer, blocking, staging, cache = kernel.layer, kernel.blocking, kernel.staging, kernel.layer.target.cache_bytes
    near = costs.stays_in_cache(layer, kernel.weight_bytes)
    budget, tasks_a_thread = (cache // 5, 8) if near else (kernel.large_box_bytes, 3)
    boxes = ceil_div(tasks_a_thread * threads, blocking.blocks) if threads > 1 else 1
    few = 4 * blocking.rows
    most = min(MOST_PIXELS // (min(layer.phase_count, 4) if near else 1), max(ceil_div(math.prod(outputs), boxes), few))
    cell_bytes = blocking.slab_inputs * blocking.tile.operand.size
    # Phases make the staged output of a box larger than any count of pixels shows.
    out_bytes = sum(destination_scratch(layer, 1, blocking.width).values()) * (layer.phase_count > 1)

    def fits(box: Sequence[int]) -> bool:
        if (pixels := math.prod(box)) > most:
            return False
        held = (staging.cells(box) if staging else pixels) * cell_bytes
        return held + (out_bytes and out_bytes * _cells(layer, cells, box)) <= (budget if pixels > few else 4 * cache)

    return Grid.cut(outputs, fits)


def _cells(layer: Layer, cells: Sequence[int], box: Sequence[int]) -> int:
    """Those of the output that a box stands for, in all its phases."""
    return box[0] * math.prod(min(n * phases.stride, most) for n, phases, most in zip(box[1:], layer.phases, cells))


def _table_key(b: KernelBuilder, layer: Layer, number: Value, box: Box, of_phase: Box) -> Value:
    """Phases share their table, but at the image's edge some have a cell less."""
    for phases, coarse, size in zip(layer.phases, box.size[1:], of_phase.size[1:]):
        if phases.stride > 1:
            number = 2 * number + (coarse - size)
    return number


def unfolding(layer: Layer, blocking: Blocking, *, patches: bool, in_place: bool = True) -> tuple[bool, ...] | None:
    """With `patches`, every axis is unfolded. Otherwise only those whose windows do not overlap. None is no staging."""
    as_they_lie = (
        layer.x.interleaved and layer.padding_mode is None and (not patches or all(w.taps == 1 for w in layer.windows))
    )
    if in_place and as_they_lie and layer.dtype == blocking.tile.operand and not blocking.reads_past_inputs:
        return None
    return tuple(patches or window.stride >= window.taps for window in layer.windows)


def columns_follow_on(layer: Layer, unfolded: tuple[bool, ...] | None) -> bool:
    """Whether the taps of one row lie side by side once staged. The taps of another unfolded axis would part them."""
    assert unfolded
    others = any(apart and window.taps > 1 for apart, window in zip(unfolded[:2], layer.windows))
    return unfolded[2] or (layer.windows[2].dilation == 1 and not others)


def kernels(layer: Layer, *, patches: bool) -> Iterator[Tiled]:
    for blocking in blockings(layer, transformed=False):
        yield Tiled(layer, blocking, unfolding(layer, blocking, patches=patches))


def every_kind(problem: ConvProblem, layer: Layer, *, patches: bool) -> Iterator[Tiled]:
    """`kernels`, those on AMX, and those that skip padding. A call waits only for the modules that it may use."""
    yield from kernels(layer, patches=patches)
    if layer.target.amx:
        yield from import_module("dnnkit.ops.conv.cpu.amx_tiled").kernels(problem, layer, patches=patches)
    if layer.phase_count == 1 and costs.wastes_much_on_padding(problem):
        yield from import_module("dnnkit.ops.conv.cpu.zoned").kernels(problem, layer, patches=patches)
