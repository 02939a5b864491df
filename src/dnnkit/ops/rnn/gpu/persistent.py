"""Which networks the persistent kernel takes, its tiles, and what they cost."""

import functools
import itertools
import math
from dataclasses import dataclass

import triton

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.steps import Step
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.hopper import KNOWN_TRITON
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.rnn.gpu.binding import AnyProblem, as_candidate, network_of
from dnnkit.ops.rnn.gpu.layer import layer_of
from dnnkit.ops.rnn.gpu.slots import Slots
from dnnkit.ops.rnn.gpu.sweep import Sweep

_MOST_REGISTERS = 196  # of a thread's 255, for the product; the cell needs the others
_MOST_LOADED = 64  # of those, for the factors
_CACHED_BYTES = 32 << 20  # of a projection that is still in the L2 cache when its steps come


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # sequences that are multiplied at once
    units: int
    warps: int
    depth: int  # terms that a warp has in one chunk

    def __str__(self) -> str:
        return f"{self.rows}x{self.units}"


def why_not(asked: AnyProblem, settings: Settings) -> str | None:
    problem, card = network_of(asked), card_of(asked.out.device)
    if not (card.runs_ptx and triton.__version__.startswith(KNOWN_TRITON)):
        return f"needs an NVIDIA card and Triton 3.6 to 3.9, got {card.architecture} and {triton.__version__}"
    if not problem.linear_before_reset:
        return "needs one product in a step, and a GRU with linear_before_reset=False has two"
    if not tiles(asked, card):
        size = problem.passes[0].w_hh.spec.nbytes
        return f"needs w_hh to fit the registers of {card.multiprocessors} multiprocessors, got {size} bytes"
    return card.why_not()


def candidates(asked: AnyProblem, settings: Settings) -> list[Candidate]:
    return [
        as_candidate(asked, settings, f"persistent {tile}", functools.partial(_sweeping, tile))
        for tile in tiles(asked, card_of(asked.out.device))
    ]


def tiles(asked: AnyProblem, card: Card) -> list[Tile]:
    problem = network_of(asked)
    sums, terms = (problem.gates, problem.hidden) if problem is asked else (1, problem.gates * problem.hidden)
    size, sums = problem.dtype.size, triton.next_power_of_2(sums)
    heights, widths = ((8, 16, 32), (16, 32, 64)) if size == 2 else ((1, 2, 4, 8), (8, 16, 32, 64))
    warps = 4 if terms * size <= 512 else 8
    found = []
    for rows, width in itertools.product(heights, widths):
        is_useful = rows == heights[0] or rows < 2 * problem.batch
        if is_useful and ceil_div(problem.hidden, width // sums) <= card.multiprocessors:
            choices = [Tile(rows, width // sums, warps, (64 << shift) // size) for shift in range(5)]
            if fitting := [tile for tile in choices if _fits(tile, width, terms, size)]:
                # Each chunk waits for its own loads.
                found.append(min(fitting, key=lambda tile: ceil_div(terms, warps * tile.depth)))
    return found


def _factors(tile: Tile, size: int) -> int:
    """That a thread has in one chunk: a quarter of its warp's terms, and on the tensor cores one sequence in 8."""
    return tile.depth // 4 * (tile.rows // 8 if size == 2 else tile.rows)


def _fits(tile: Tile, width: int, terms: int, size: int) -> bool:
    weights = width * round_up(terms, tile.warps * tile.depth) * size // (4 * 32 * tile.warps)
    loaded, sums = _factors(tile, size) * size // 4, width * tile.rows * (1 if size == 2 else size) // 32
    return loaded <= _MOST_LOADED and weights + loaded + sums <= _MOST_REGISTERS


def _sweeping(tile: Tile, whole: Sweep) -> Variant:
    launches = whole.launched_together(whole.call.card.multiprocessors // _members(tile, whole))
    seconds = sum(_seconds(tile, sweep) for sweep in launches)
    return Variant("persistent", seconds, lambda: [step for sweep in launches for step in _launch(tile, sweep)])


def _members(tile: Tile, sweep: Sweep) -> int:
    """The programs of a team, which together hold one direction's w_hh."""
    return ceil_div(sweep.call.problem.hidden, tile.units)


def _teams(tile: Tile, sweep: Sweep) -> int:
    """In each direction. No multiprocessor gets more than one program, so the card always has room for them all."""
    places = sweep.call.card.multiprocessors // (_members(tile, sweep) * len(sweep.directions))
    return min(places, ceil_div(sweep.call.problem.batch, tile.rows))


def _seconds(tile: Tile, sweep: Sweep) -> float:
    problem, (sums, terms) = sweep.call.problem, sweep.shape()
    turns = ceil_div(problem.batch, tile.rows * max(_teams(tile, sweep), 1))
    size, width = problem.dtype.size, tile.units * triton.next_power_of_2(sums)
    loads_per_vector = VECTOR_BYTES // math.gcd(VECTOR_BYTES, problem.hidden * size)
    chunks = ceil_div(terms, tile.warps * tile.depth)
    byte_ns = tile.rows * loads_per_vector / 67 + min(tile.rows, problem.batch) / 230
    fetch_ns = chunks * (160 + tile.warps * tile.depth * size * byte_ns)
    multiply_ns = 0 if size == 2 else tile.rows * width * terms * size / 270
    cell_ns = tile.rows * width * tile.warps / 22 + (0 if sweep.backward else tile.rows * tile.units / 1.5)
    turn_ns = 630 + fetch_ns + multiply_ns + cell_ns
    crowding_ns = _members(tile, sweep) * math.sqrt(terms * size) / 7  # of programs that wait on the same lines
    return (3 * cost.LAUNCH_NS + sweep.steps * (crowding_ns + turns * turn_ns)) * 1e-9


def _launch(tile: Tile, sweep: Sweep) -> list[Step]:
    from dnnkit.ops.rnn.gpu.persistent_kernel import Tiling, persistent_sweep

    slots, teams, (sums, terms) = Slots(sweep.call), _teams(tile, sweep), sweep.shape()
    size, chunk = sweep.call.problem.dtype.size, tile.depth * tile.warps
    run = min(VECTOR_BYTES // size, tile.depth // (8 if size == 2 else 4))
    tiling = Tiling(
        teams=slots.integer(teams),
        rows=tile.rows,
        units=tile.units,
        gates=triton.next_power_of_2(sums),
        depth=tile.depth,
        chunks=ceil_div(terms, chunk),
        overhangs=terms % chunk != 0,
        run=run,
        vector=math.gcd(run, sweep.call.problem.hidden),
        count=_factors(tile, size),
        tensor_cores=size == 2,
        prefetches=not sweep.backward and sweep.gates.spec.nbytes > _CACHED_BYTES,
    )
    count = len(sweep.directions) * teams * _members(tile, sweep)
    arguments = {"layer": layer_of(sweep, slots), "tiling": tiling}
    return slots.launch(persistent_sweep, arguments, count=count, warps=tile.warps, cooperates=True)
