"""The tiled kernel on AMX, for bfloat16 and for bytes. Boxes, staging and packed weights are those of the vector tiles.

A step loads two strips of inputs and two panels of weights, and makes their four products. The sums leave the unit
through memory, and the vector units finish one pair of strips while the unit multiplies the next.
Loading 4 KB a step bounds the speed of a long sum, and the epilogue that of a short one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from dnnkit.backends.cpu import amx, floats
from dnnkit.backends.cpu.gemm_tile import BroadcastTile
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import BFLOAT16, DType
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs, sweeps
from dnnkit.ops.conv.cpu.binding import Weights
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.destination import Destination
from dnnkit.ops.conv.cpu.ends import Ends, FloatEnds
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.cpu.mirrored import MirroredProblem
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.phases import PhaseTaps
from dnnkit.ops.conv.cpu.pixel_table import PixelTable
from dnnkit.ops.conv.cpu.staging import Inputs, Staging
from dnnkit.ops.conv.cpu.strips import SLOTS, Strips, strip_count
from dnnkit.ops.conv.cpu.tiled import Tiled, columns_follow_on, unfolding
from dnnkit.ops.conv.problem import ConvProblem

_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the registers
_NEAR_BYTES = 32 << 10  # of the first-level cache, for one operand
_GATHERING_CYCLES = 6  # for each cell of a patch, beside the moves of its channels
_MOST_FLOAT_TERMS = 1 << 15  # which are one chain of roundings, and still err far less than bfloat16 does


@dataclass(frozen=True)
class AmxTiled(Tiled):
    """Its blocking's tile says only how the weights are packed."""

    @cached_property
    def _cell(self) -> int:
        """The inputs of one tap. Floats come in pairs, of which the last may end in a zero."""
        return self.layer.group_inputs if self.layer.dtype.is_integer else self.blocking.padded_inputs

    @cached_property
    def turn_inputs(self) -> int:
        """Integers may run past their end, against zero weights. Floats may not, since a NaN could lie there."""
        tile, terms = self.blocking.tile, self.layer.taps // self.outer_taps * self._cell
        most = amx.ROW_BYTES // tile.operand.size
        if self.layer.dtype.is_integer:
            return round_up(even_share(terms, most), tile.step_inputs)
        return next(count for count in range(most, 0, -tile.step_inputs) if terms % count == 0)

    @cached_property
    def run(self) -> int:
        return round_up(self.layer.taps // self.outer_taps * self._cell, self.turn_inputs)

    @cached_property
    def segment(self) -> int:
        return self.run

    @cached_property
    def staging(self) -> Staging | None:
        room = max(self.blocking.slab_inputs, self._cell)
        return (
            Staging(self.layer, self.blocking.tile.operand, room, self.unfolded, pads=True) if self.unfolded else None
        )

    @property
    def _spacing(self) -> int:
        """The bytes from one row of a strip to the next."""
        return self.staging.steps((1, 1, 1, 1))[-1] if self.staging else self.run * self.layer.dtype.size

    @property
    def _steps(self) -> int:
        return self.outer_taps * self.run // self.turn_inputs

    @property
    def _panels(self) -> int:
        """Those of a step."""
        return min(self.blocking.vectors, 2)

    @property
    def _slot_bytes(self) -> int:
        """A pixel's sums, and then those of its inputs alone."""
        return ((self.blocking.vectors + self._panels) | 1) * self.layer.target.vector_bytes

    def _unit(self, b: KernelBuilder) -> amx.Unit:
        operand, vector_bytes = self.blocking.tile.operand, self.layer.target.vector_bytes
        depth = self.turn_inputs * operand.size
        sums, inputs, weights = (amx.ROWS, vector_bytes), (amx.ROWS, depth), (depth // 4, vector_bytes)
        return amx.Unit(b, operand, [amx.Shape(*each) for each in (*[sums] * 4, inputs, inputs, weights, weights)])

    def _ends(self, b: KernelBuilder, destination: Destination, block: Value, outputs: int) -> Ends:
        return FloatEnds(b, self.blocking, destination, outputs, may_flush=True)

    def _table(self, b: KernelBuilder) -> Strips:
        return Strips(b, None if self.staging else b.array(ARRAYS.index("x")) + b.argument("x.last_strip"))

    @contextmanager
    def _tasks(self, b: KernelBuilder) -> Iterator[tuple[Value, Value]]:
        with self._unit(b).configured(), super()._tasks(b) as task:
            yield task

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
        strips, ends, size = cast(Strips, table), self._ends(b, destination, block, outputs), b.target.vector_bytes
        vectors, done = len(self.blocking.lane_counts(outputs)), b.variable(0)
        passes, needs_input_sums, ones = ceil_div(vectors, self._panels), *ends.ones()
        first_input, first_weight = self._first_tap(inputs, taps)
        panel = b.array(ARRAYS.index("w")) + (block * self.panel_bytes + first_weight)
        fetch = self._fetcher(b, block, (strips.count + 1) // 2 * (passes * self._steps))

        def finish_until(end: Value) -> None:
            first = done.get()
            with b.loop(end - first) as index:
                slot = b.scratch("sums") + strips.slot(first + index) * self._slot_bytes
                sums = [b.load(floats.sum_type(b, self.layer.dtype), slot + v * size) for v in range(vectors)]
                ends.finish(ends.completed(sums, slot + passes * self._panels * size), strips.places(first + index, 1))
            done.set(end)

        with b.loop(strips.count + 2, 2) as strip:
            ready = strips.first_pixel(strip)

            def meanwhile() -> None:
                fetch()
                finish_until(b.at_most(done.get() + ceil_div(2 * amx.ROWS, passes * self._steps), ready))

            with b.when(strip < strips.count), b.loop(b.select(needs_input_sums, passes + 1, passes)) as each:
                column = each * (self._panels * size)
                self._multiply(
                    b,
                    self._loops(b, inputs, taps, b.index(0)),
                    [inputs.pixels.start + (first_input + strips.offset(strip + second)) for second in (0, 1)],
                    strip + 1 < strips.count,
                    b.select(each < passes, panel + column, ones),
                    b.scratch("sums") + (strip * amx.ROWS % SLOTS * self._slot_bytes + column),
                    meanwhile,
                )
            finish_until(ready)

    def _multiply(
        self,
        b: KernelBuilder,
        loops: list[sweeps.Loop],
        strips: list[Value],
        has_second: Value,
        weights: Value,
        slots: Value,
        meanwhile: Callable[[], None],
    ) -> None:
        """The whole sums of one or two strips, for one or two vectors of outputs."""
        unit, size, panels = self._unit(b), b.target.vector_bytes, range(self._panels)
        # Whichever operand cannot stay in the first-level cache should not push the other out.
        streams_weights = self.panel_bytes > _NEAR_BYTES
        streams_inputs = not streams_weights and self.layer.taps == 1 and self.panel_bytes > _NEAR_BYTES // 2
        for row in _SUMS:
            for v in panels:
                unit.clear(row[v])
        for sources, step in sweeps.turns(b, loops, strips, weights):
            unit.load(_INPUTS[0], sources[0], self._spacing, once=streams_inputs)
            for v in panels:
                unit.load(_WEIGHTS[v], step + v * size, self.blocking.vectors * size, once=streams_weights)
                unit.multiply(_SUMS[0][v], _INPUTS[0], _WEIGHTS[v])
            with b.when(has_second):
                unit.load(_INPUTS[1], sources[1], self._spacing, once=streams_inputs)
                for v in panels:
                    unit.multiply(_SUMS[1][v], _INPUTS[1], _WEIGHTS[v])
            meanwhile()
        for second, row in enumerate(_SUMS):
            for v in panels:
                unit.store(row[v], slots + (second * amx.ROWS * self._slot_bytes + v * size), self._slot_bytes)

    def _fetcher(self, b: KernelBuilder, block: Value, steps: Value) -> Callable[[], None]:
        """What asks for one step's share of the next block's weights."""
        at = b.variable(b.array(ARRAYS.index("w")) + (block + 1) % self.blocking.blocks * self.panel_bytes)
        pace = (self.panel_bytes + steps) // (steps + 1)

        def fetch() -> None:
            with b.loop(pace, CACHE_LINE) as line:
                b.prefetch(at.get() + line)
            at.set(at.get() + pace)

        return fetch

    # Planning

    @property
    def variant(self) -> str:
        return f"{self.blocking.name} amx"

    def packing(self, w: ArraySpec) -> Weights:
        return Packing.of(w, self.layer, self.blocking, self._cell)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        work = super().work(problem, threads)
        arguments, scratch = dict(work.arguments), {**work.scratch, "sums": SLOTS * self._slot_bytes}
        if self.staging:  # which the last strip may reach past
            scratch["staged"] += amx.ROWS * self._spacing + self.run
        else:
            arguments["x.last_strip"] = problem.x.nbytes - amx.ROWS * self._spacing
        return work._replace(arguments=arguments, scratch=scratch)

    @property
    def _gathers(self) -> bool:
        return self.layer.taps > 1 and all(self.unfolded or [False])

    @property
    def _product_cycles(self) -> float:
        """The unit waits for its loads, and longer for each operand that the first-level cache cannot keep."""
        inputs = 2 * amx.ROWS * self.run * (self.outer_taps if self._gathers else 1) * self.blocking.tile.operand.size
        if self.panel_bytes <= _NEAR_BYTES:
            return 1.5 * amx.CYCLES
        skipping = 1.1 if self.blocking.vectors > self._panels else 1  # a pass reads half of each row of weights
        return (2.1 if inputs > _NEAR_BYTES else 1.5) * skipping * amx.CYCLES

    def cycles(self, problem: ConvProblem) -> float:
        grid, blocking = self._grid(problem, 1), self.blocking
        strips = (
            strip_count(grid.box, self.staging.steps(grid.box)) if self.staging else ceil_div(grid.pixels, amx.ROWS)
        )
        vectors = blocking.bundles * round_up(ceil_div(blocking.group_outputs, blocking.lanes), self._panels)
        products = strips * vectors * (self._steps + 2 * self.layer.phase_count)
        finishing = grid.pixels * blocking.blocks * (2 * blocking.vectors + 4) * self.layer.phase_count
        multiplying, staging = products * self._product_cycles, 0.0
        if self.staging:
            gathering = _GATHERING_CYCLES * self.staging.cells(grid.box) * self._gathers
            staging = (costs.staging(self.staging, grid.box) + gathering) * blocking.slabs
        box = max(multiplying + finishing, costs.streaming(self.layer, self.weight_bytes)) + staging
        return box * problem.pixels / grid.pixels


def _is_matrix(problem: ConvProblem, operand: DType) -> bool:
    """Whether x as it lies is the matrix of patches, with whole steps in each row and rows enough for a strip."""
    whole = problem.groups == 1 and problem.group_inputs * operand.size % amx.ROW_BYTES == 0
    dense = problem.x.dtype == operand and problem.x.is_channels_last and problem.pixels >= amx.ROWS
    return problem.is_pointwise and whole and dense and not isinstance(problem, MirroredProblem)


def forms(
    problem: ConvProblem, layer: Layer, operand: DType, *, patches: bool
) -> Iterator[tuple[Blocking, tuple[bool, ...] | None, int]]:
    """The blocking, the unfolded axes and the merged ones of each kernel."""
    shape, needed = (layer.groups, layer.group_inputs, layer.group_outputs), ceil_div(layer.group_outputs, layer.lanes)
    # Where the inputs do not fill whole steps, as in a stem or in narrow groups, a step runs on into the next tap.
    runs_on = not layer.mirrored and layer.group_inputs * operand.size % amx.ROW_BYTES > 0
    for vectors in sorted({min(needed, 2), min(round_up(needed, min(needed, 2)), 4)}):
        blocking = Blocking(BroadcastTile(operand), vectors, 2 * amx.ROWS, layer.lanes, *shape)
        if runs_on:  # one group at a time, so that its taps follow on
            blocking = blocking._replace(slab_vectors=0)
        unfolded = unfolding(layer, blocking, patches=patches, in_place=_is_matrix(problem, operand))
        yield blocking, unfolded, 0 if not runs_on else 3 if patches else int(columns_follow_on(layer, unfolded))


def kernels(problem: ConvProblem, layer: Layer, *, patches: bool) -> list[AmxTiled]:
    paired = layer.groups == 1 or layer.group_inputs % 2 == 0
    if (
        not layer.target.amx
        or layer.dtype != BFLOAT16
        or not paired
        or layer.taps * layer.group_inputs > _MOST_FLOAT_TERMS
    ):
        return []
    return [AmxTiled(layer, *form) for form in forms(problem, layer, BFLOAT16, patches=patches)]
