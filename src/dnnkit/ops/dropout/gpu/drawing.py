"""Dropout that draws its mask, in one pass. Memory bounds it, with the generator's arithmetic not far behind.

A thread draws for a *segment*: a stretch of the loop that is consecutive in the stream. It packs its verdicts into a
word of bits, which is cheap to hand to the threads that move those elements. So the generator runs along the stream
and the loads along memory, whatever the layout. A program's lanes are neighbouring segments of neighbouring rows, where
the rows are the other loop that is innermost in `out`: the channels, if those come last.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer, Word
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, begin, grid_for
from dnnkit.backends.gpu.nest import Nest
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import reaches
from dnnkit.core.dtypes import INT32
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.loops import Loop
from dnnkit.ops.dropout.gpu import philox, xorwow
from dnnkit.ops.dropout.gpu.masking import kept_and_scaled
from dnnkit.ops.dropout.problem import DropoutProblem

_X, _OUT, _MASK, _STREAM = range(4)  # the order of each loop's strides


@dataclass(frozen=True)
class Tiling:
    problem: DropoutProblem
    card: Card
    warps: int
    batch: int  # the draws for which a thread's loads are in flight together
    warps_each: int = 0  # XORWOW's starts are dear, so its segments grow to leave a multiprocessor so many warps

    def __str__(self) -> str:
        return f"{self.batch} draws, {self.warps} warps" + f" of {self.warps_each}" * bool(self.warps_each)

    @cached_property
    def loops(self) -> tuple[list[Loop], Loop, Loop]:
        """The outer ones, that of the rows, and that of the segments."""
        problem, once = self.problem, Loop(1, (0, 0, 0, 0))
        steps = problem.x.steps, problem.out.steps, problem.mask.steps, problem.draw_strides
        *others, run = nest.loops_over(problem.x.shape, range(len(problem.x.shape)), steps) or [Loop(1, (0, 0, 0, 1))]
        rows = min(others, key=lambda loop: loop.strides[_OUT], default=once)
        return [loop for loop in others if loop is not rows], rows, run

    @property
    def draws(self) -> int:
        """In a word of bits."""
        return min(max(triton.next_power_of_2(self.loops[2].size), 4), self.batch, 32)

    @property
    def words(self) -> int:
        """In a batch."""
        return max(min(self.batch, triton.next_power_of_2(self.loops[2].size)) // self.draws, 1)

    @cached_property
    def segment(self) -> int:
        batch, run = self.words * self.draws, max(self.loops[2].size, 1)
        if not self.warps_each:
            return batch
        threads = self.warps_each * self.card.warp_size * self.card.multiprocessors
        segments = triton.next_power_of_2(max(threads * run // max(self.problem.x.size, 1), 1) + 1) // 2
        return round_up(ceil_div(run, segments), batch)

    @property
    def lanes(self) -> tuple[int, int]:
        """A program's segments and rows."""
        _, rows, run = self.loops
        threads = self.warps * self.card.warp_size
        filled = min(triton.next_power_of_2(ceil_div(max(run.size, 1), self.segment)), threads)
        if rows.size == 1:
            return threads, 1
        if rows.strides[_OUT] > run.strides[_OUT]:
            return filled, threads // filled
        height = max(min(triton.next_power_of_2(rows.size), 64, threads), threads // filled)
        return threads // height, height

    @property
    def apart(self) -> tuple[int, int]:
        """How far those lie from each other in the stream."""
        return self.segment, self.loops[1].strides[_STREAM]


class Strided(NamedTuple):
    start: Any  # None for the stream
    outer_steps: Any
    row_step: Any
    run_step: Any
    present: Any


class Arrays(NamedTuple):
    x: Any
    out: Any
    mask: Any
    stream: Any


class Chances(NamedTuple):
    scale: Any  # the bits of a float64
    least_kept: Any
    offset: Any
    seeded: Any  # Philox's key, or XORWOW's five words and counter
    jumps: Any  # XORWOW's tables
    polynomials: Any
    xorwow: Any


def program(tiling: Tiling) -> Program:
    """Its slots are the problem's arrays, and then the fields of Chances."""
    problem, (outer, rows, run), (segments, height) = tiling.problem, tiling.loops, tiling.lanes
    count = nest.count_of(outer) * ceil_div(rows.size, height) * ceil_div(run.size, segments * tiling.segment)
    grid = grid_for(tiling.card, [*reaches(problem.x, problem.out), count * segments * height * tiling.segment])
    vector, skips = VECTOR_BYTES // problem.x.dtype.size, problem.generator == "xorwow"

    def strided(place: int, start: Pointer | None) -> Strided:
        *steps, row_step, run_step = (nest.step_of(loop.strides[place], vector, grid) for loop in (*outer, rows, run))
        return Strided(start, tuple(steps) or (0,), row_step, run_step, start is not None)

    specs = {0: problem.x, 2: problem.out, 3: problem.mask}
    starts = [*(Pointer(slot, spec.dtype, spec.aligned) for slot, spec in specs.items()), None]
    tables = [Pointer(slot, INT32, True) if skips else None for slot in (13, 14)]
    seeded = tuple(map(Word, range(7, 13 if skips else 8)))
    arguments = {
        "grid": grid,
        "outer": nest.nest_of(outer, 1, 1, grid),
        "rows": nest.nest_of([rows], height, vector, grid),
        "run": nest.nest_of([run], tiling.draws, vector, grid),
        "segment": grid.integer(tiling.segment, min(vector, tiling.draws)),
        "arrays": Arrays(*map(strided, range(len(starts)), starts)),
        "chances": Chances(Word(4), Word(5), Word(6), seeded, tables[0], tables[1], skips),
        "SEGMENTS": segments,
        "WORDS": tiling.words,
        "RAGGED": rows.size == 1 and run.size % vector != 0,
    }
    return Program(kernel=_draw_and_drop, arguments=arguments, count=count, warps=tiling.warps)


@triton.jit
def _draw_and_drop(
    grid: Grid,
    outer: Nest,
    rows: Nest,
    run: Nest,
    segment: tl.tensor,
    arrays: Arrays,
    chances: Chances,
    SEGMENTS: tl.constexpr,
    WORDS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    program, lane = begin(grid), tl.arange(0, SEGMENTS * rows.TILE)
    row_tiles, run_tiles = tl.cdiv(rows.count, rows.TILE), tl.cdiv(run.count, SEGMENTS * segment)
    top, rest = program % row_tiles * rows.TILE, program // row_tiles
    left, block = rest % run_tiles * SEGMENTS * segment, rest // run_tiles
    row, cell = top + lane % rows.TILE, left + lane // rows.TILE * segment
    live = (row < rows.count) & (block < outer.count)

    first = _offsets(arrays.stream, outer, block, top, left)
    distance = _offsets(arrays.stream, outer, block, row, cell) - first
    position = chances.offset + first.to(tl.uint64)
    if chances.xorwow:
        state = xorwow.start(chances.seeded, chances.jumps, chances.polynomials, position, distance)
    else:
        state = position + distance.to(tl.uint64), ((position.to(tl.int32) | arrays.stream.row_step) & 3) == 0

    for done in range(0, segment if chances.xorwow else 1, WORDS * run.TILE):
        place = block, row[:, None], (cell + tl.multiple_of(done, run.TILE))[:, None] + tl.arange(0, run.TILE)
        if RAGGED and left + SEGMENTS * segment <= run.count:  # With no mask along it, any length moves as vectors.
            state = _batch(outer, run, arrays, chances, state, place, live[:, None], WORDS, True)
        else:
            state = _batch(outer, run, arrays, chances, state, place, live[:, None], WORDS, False)


@triton.jit
def _batch(
    outer: Nest,
    run: Nest,
    arrays: Arrays,
    chances: Chances,
    state: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    WORDS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    block, row, first = place
    tiles: tl.tuple = ()
    for word in tl.static_range(WORDS):
        cell = first + word * run.TILE
        inside = live if WHOLE else live & (cell < run.count)
        tiles += ((cell, inside, tl.load(arrays.x.start + _offsets(arrays.x, outer, block, row, cell), mask=inside)),)

    least_kept = chances.least_kept.to(tl.uint32)
    for word in tl.static_range(WORDS):
        cell, inside, x = tiles[word]
        if chances.xorwow:
            bits, state = xorwow.kept_bits(state, least_kept, run.TILE)
        else:
            bits = philox.kept_bits(chances.seeded[0], state[0] + word * run.TILE, least_kept, state[1], run.TILE)
        bits = tl.where(chances.scale == 0, 0, bits)
        kept = (bits[:, None] >> tl.arange(0, run.TILE).to(tl.uint32) & 1) != 0
        y = kept_and_scaled(x, kept, chances.scale).to(x.dtype)
        tl.store(arrays.out.start + _offsets(arrays.out, outer, block, row, cell), y, mask=inside)
        tl.store(arrays.mask.start + _offsets(arrays.mask, outer, block, row, cell), kept.to(tl.uint8), mask=inside)
    return state


@triton.jit
def _offsets(array: Strided, outer: Nest, block: tl.tensor, row: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return nest.offsets_along(array.outer_steps, outer, block) + row * array.row_step + cell * array.run_step
