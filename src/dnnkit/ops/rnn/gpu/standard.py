"""One launch for each step, which multiplies by w_hh and applies the cell. It takes every problem.

A program has all gates of a few units, for a tile of sequences, and both directions share the launch. The weights are
the product's left factor, so that even a few sequences get Hopper's large instructions. Small layers are bound by the
latency of a launch, and large ones by reading w_hh again from the L2 cache on every step.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.steps import Step
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.gather import multiply, unit_for
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.matmul.gpu.tiles import step_ns
from dnnkit.ops.rnn.gpu.binding import AnyProblem, as_candidate, network_of
from dnnkit.ops.rnn.gpu.cell_gradients import fetch_gradients, retreat
from dnnkit.ops.rnn.gpu.cells import advance, constants, fetch
from dnnkit.ops.rnn.gpu.layer import Layer, Place, factor_rows, has_work, layer_of, locate, weight_at
from dnnkit.ops.rnn.gpu.slots import STEP, Slots
from dnnkit.ops.rnn.gpu.sweep import Sweep

_HOST_NS = 3500  # that a launch takes
_MOST_CELLS = 8  # of a thread, whose registers hold all that it has fetched


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # sequences
    units: int
    width: int  # sums for each sequence: the gates of those units, and a spare one for a GRU

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.units > 128 * _MOST_CELLS or self.width > 64 else 4


def candidates(asked: AnyProblem, settings: Settings) -> list[Candidate]:
    problem = network_of(asked)
    gates, is_narrow = triton.next_power_of_2(problem.gates) if problem is asked else 1, problem.dtype.size == 2
    tiles = [Tile(rows, width // gates, width) for rows in (16, 32, 64, 128) for width in (16, 32, 64, 128)]
    return [
        as_candidate(asked, settings, f"step {tile.rows}x{tile.units}", functools.partial(_sweeping, tile))
        for tile in tiles
        if tile.rows < max(2 * problem.batch, 17) and tile.units < max(2 * problem.hidden, 17) and tile.units >= 8
        if tile.rows * tile.units <= 256 * _MOST_CELLS and (is_narrow or max(tile.rows, tile.width) <= 64)
    ]


def _sweeping(tile: Tile, whole: Sweep) -> Variant:
    launches = [(sweep, phase) for sweep in whole.launched_together() for phase in whole.phases]
    seconds = whole.steps * sum(_seconds(tile, *each) for each in launches)
    return Variant("step", seconds, lambda: [step for each in launches for step in _launch(tile, *each)])


def _count(tile: Tile, sweep: Sweep) -> int:
    problem = sweep.call.problem
    return len(sweep.directions) * ceil_div(problem.batch, tile.rows) * ceil_div(problem.hidden, tile.units)


def _has_vectors(sweep: Sweep) -> bool:
    w_hh = sweep.weights("w_hh")[0].spec
    whole = sweep.call.problem.hidden * w_hh.dtype.size % VECTOR_BYTES == 0
    return whole and w_hh.aligned and 1 in w_hh.steps and max(w_hh.strides) % VECTOR_BYTES == 0


def _pipeline(tile: Tile, sweep: Sweep, phase: int) -> tuple[int, int]:
    """The terms in one turn of the product's loop, and the turns that are in flight. Long turns are the fastest."""
    size, card, has_vectors = sweep.call.problem.dtype.size, sweep.call.card, _has_vectors(sweep)
    term_bytes = (tile.rows + tile.width) * size
    stage_bytes = min(card.shared_bytes // 4, (48 if size == 2 else 20) << 10) if has_vectors else 4096 * size
    depth = min(
        triton.next_power_of_2(stage_bytes // term_bytes + 1) // 2, triton.next_power_of_2(sweep.shape(phase)[1])
    )
    return max(min(depth, 512), 16), 4 if has_vectors else 2


def _seconds(tile: Tile, sweep: Sweep, phase: int) -> float:
    problem, card, (depth, stages) = sweep.call.problem, sweep.call.card, _pipeline(tile, sweep, phase)
    size, unit = problem.dtype.size, unit_for(problem.dtype, card, sweep.call.settings)
    fetched = min(tile.rows, problem.batch) + tile.width
    turn_ns = step_ns(unit, size, (tile.rows, tile.width, depth), fetched, _has_vectors(sweep))
    turns, cell_ns = ceil_div(sweep.shape(phase)[1], depth), 500 + tile.rows * tile.units * problem.gates / 4
    seconds = cost.seconds(
        card,
        programs=_count(tile, sweep),
        resident=min(card.shared_bytes // (stages * depth * (tile.rows + tile.width) * size), 2),
        busy_ns=turns * turn_ns + cell_ns,
        alone_ns=turns * (turn_ns + (63 if size == 2 else 190)) + cell_ns + 1000,
        memory_bytes=0,
    )
    return max(seconds, _HOST_NS * 1e-9 + seconds / 100)


def _launch(tile: Tile, sweep: Sweep, phase: int) -> list[Step]:
    call, slots, (depth, stages) = sweep.call, Slots(sweep.call), _pipeline(tile, sweep, phase)
    arguments = {
        "layer": layer_of(sweep, slots, phase),
        "step": slots.given(STEP),
        "programs": slots.integer(_count(tile, sweep)),
        "ROWS": tile.rows,
        "UNITS": tile.units,
        "GATES": triton.next_power_of_2(sweep.shape(phase)[0]),
        "DEPTH": depth,
        "PRECISION": unit_for(call.problem.dtype, call.card, call.settings).precision,
    }
    return slots.launch(_step, arguments, count=_count(tile, sweep), warps=tile.warps, stages=stages)


@triton.jit
def _step(
    grid: Grid,
    layer: Layer,
    step: tl.tensor,
    programs: tl.tensor,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    GATES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    program, down, across = begin(grid), tl.cdiv(layer.timeline.batch, ROWS), tl.cdiv(layer.hidden, UNITS)
    direction, top = layer.first_direction + program // (down * across), program // across % down * ROWS
    if (program < programs) & has_work(layer, direction, step, top):
        first_unit = program % across * UNITS
        unit = first_unit + tl.arange(0, UNITS)[None, :]
        at = locate(layer, direction, step, top + tl.arange(0, ROWS)[:, None])
        fixed = constants(layer, direction, unit)
        fetched = fetch_gradients(layer, at, unit) if layer.backward else fetch(layer, at, unit)
        sums = _by_gate(_product(layer, at, first_unit, UNITS, GATES, DEPTH, PRECISION), UNITS, GATES)
        tl.debug_barrier()  # The cell overwrites what it has fetched, perhaps from other threads.
        if layer.backward:
            retreat(layer, at, unit, fixed[2], fetched, sums[0])
        else:
            advance(layer, at, step, unit, fixed, fetched, sums)


@triton.jit
def _product(
    layer: Layer,
    at: Place,
    first_unit: tl.tensor,
    UNITS: tl.constexpr,
    GATES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """With a row for each gate and unit, and a column for each sequence."""
    SUM: tl.constexpr = layer.gates.start.dtype.element_ty
    rows, has_row = factor_rows(layer, at)
    index = tl.arange(0, GATES * UNITS)[:, None]
    gate, unit = index // UNITS, first_unit + index % UNITS
    has_sum = (gate < layer.product.sums) & (unit < layer.hidden)
    sums = tl.zeros((GATES * UNITS, rows.shape[0]), tl.float64 if PRECISION == "float64" else SUM)
    for first in range(0, layer.product.terms, DEPTH):
        term = first + tl.arange(0, DEPTH)[None, :]
        has_term = term < layer.product.terms
        factors = tl.load(rows + term, mask=has_row & has_term, other=0.0)
        pointers = weight_at(layer.product.w, at.direction, gate * layer.hidden + unit, term)
        sums = multiply(tl.load(pointers, mask=has_sum & has_term, other=0.0), factors.trans(), sums, PRECISION)
    return sums.to(SUM)


@triton.jit
def _by_gate(sums: tl.tensor, UNITS: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    """A tile of sequences by units for each gate."""
    ROWS: tl.constexpr = sums.shape[1]
    if GATES == 1:
        gates: tl.tuple = (sums.trans(),)
    elif GATES == 2:
        gates = tl.split(sums.reshape(2, UNITS, ROWS).permute(2, 1, 0))
    else:
        even, odd = tl.split(sums.reshape(2, 2, UNITS, ROWS).permute(3, 2, 0, 1))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        gates = first, second, third, fourth
    return gates
