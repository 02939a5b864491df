"""Which problems the Hopper kernel takes, its tiles, and what they cost."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import kernel_epilogue
from dnnkit.backends.gpu.grid import Grid, grid_for, is_wide
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.dtypes import FLOAT32, FLOAT64, UINT8
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.conv.gpu.boxes import DEPTH, WIDEST_SPACING, best_box, box_count, can_be_mapped, tensor_map
from dnnkit.ops.conv.gpu.layer import BIAS, OUT, RESIDUAL, Phase, W, X, coordinates
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem

# The releases whose code for this kernel has run on a card. The other Gluon kernels keep to the same ones.
KNOWN_TRITON = ("3.6.", "3.7.", "3.8.", "3.9.")

BARRIER_BYTES = 1024
MOST_STAGES = 8

Estimate = Callable[[int, int, int], float]  # a caller's own, from a tile's pixels, filters and teams


@dataclass(frozen=True, slots=True)
class _Tile:
    pixels: int
    filters: int
    teams: int  # The multiplying warps form two teams of 4, or one of 8 for a tile that needs all their registers.

    def __str__(self) -> str:
        return f"hopper {self.pixels}x{self.filters}"


class Tallying(NamedTuple):
    """A launch that also takes batch norm's sums of its result. It has the further slots below."""

    name: str
    seconds: float
    parts: int
    program: Callable[[], Program]


# The partial sums. For a gradient, the batch norm's input, its activation's mask, and its statistics follow.
PARTIALS, NORMALIZED, MASK, MEAN, INV_STD = range(OUT + 1, OUT + 6)

_TILES = (_Tile(128, 128, 2), _Tile(128, 256, 1), _Tile(256, 64, 2), _Tile(64, 128, 2), _Tile(64, 64, 2))


def runs_on(card: Card) -> bool:
    return card.architecture == 90 and triton.__version__.startswith(KNOWN_TRITON)


def variants(problem: ConvProblem, card: Card, estimate: Estimate | None = None) -> list[Variant]:
    found = []
    for tile in _tiles(problem, card):
        box = best_box(problem, tile.pixels)
        seconds = estimate(tile.pixels, tile.filters, tile.teams) if estimate else _seconds(problem, card, tile, box)
        found.append(Variant.of(problem, str(tile), seconds, functools.partial(_program, problem, card, tile, box)))
    return found


def tallying(problem: ConvProblem, card: Card) -> list[Tallying]:
    """The sums of a Phase are those of a gradient, whose x and mask must be channels-last without gaps."""
    found = []
    for tile in [] if is_wide([problem.out.size]) else _tiles(problem, card):
        box, blocks = best_box(problem, tile.pixels), _blocks(problem, tile)
        if blocks <= card.multiprocessors and _stages(card, tile, tallies=True) >= 3:
            parts = _programs(problem, card, tile, box, tallies=True) // blocks * tile.teams
            program = functools.partial(_program, problem, card, tile, box, tallies=True)
            found.append(Tallying(str(tile), _seconds(problem, card, tile, box, tallies=True), parts, program))
    return found


def _tiles(problem: ConvProblem, card: Card) -> list[_Tile]:
    return [
        tile
        for tile in (_TILES if runs_on(card) and _accepts(problem) else ())
        if not (problem.groups > 1 and problem.group_outputs % tile.filters)
        and tile.filters <= round_up(problem.group_outputs, 64)
        and _stages(card, tile) >= 3
    ]


def _accepts(problem: ConvProblem) -> bool:
    return (
        all(can_be_mapped(spec) for spec in (problem.x, problem.w, problem.residual, problem.out) if spec)
        and problem.group_inputs % DEPTH == 0  # The engine is slow at filling part of a row with zeros.
        and problem.padding_mode == "zeros"
        and not (problem.epilogue.beta and problem.residual)  # Shared memory has room for one of the two.
        and all(axis.stride <= WIDEST_SPACING for axis in problem.axes)
        and not is_wide(_magnitudes(problem))
    )


def _magnitudes(problem: ConvProblem) -> list[int]:
    """Coordinates and counters are 32-bit. Offsets are the engine's affair, so an array may be larger."""
    most_steps = problem.pixels * problem.w.size // (64 * 64 * DEPTH)
    bias_reach = problem.bias.span[1] if problem.bias else 0
    return [problem.pixels, problem.w.size, problem.out.size // 64, most_steps, bias_reach, *coordinates(problem)]


def _stages(card: Card, tile: _Tile, *, tallies: bool = False) -> int:
    free_bytes = card.shared_bytes - BARRIER_BYTES - 2 * tile.teams * tile.pixels * tile.filters
    free_bytes -= tallies * 8 * 4 * tile.filters  # for adding the sums of 8 warps
    return min(free_bytes // (2 * (tile.pixels + tile.filters) * DEPTH), MOST_STAGES)


def _blocks(problem: ConvProblem, tile: _Tile) -> int:
    return problem.groups * ceil_div(problem.group_outputs, tile.filters)


def _count(problem: ConvProblem, tile: _Tile, box: tuple[int, ...]) -> int:
    return box_count(problem, box) * _blocks(problem, tile)


def _multiprocessors(problem: ConvProblem, card: Card, tile: _Tile, tallies: bool) -> int:
    """Those that get a program. To take sums they are a multiple of the blocks, so that each keeps to one block."""
    return card.multiprocessors - (card.multiprocessors % _blocks(problem, tile) if tallies else 0)


def _programs(problem: ConvProblem, card: Card, tile: _Tile, box: tuple[int, ...], *, tallies: bool) -> int:
    return min(_count(problem, tile, box), _multiprocessors(problem, card, tile, tallies))


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, box: tuple[int, ...], *, tallies: bool = False) -> float:
    # Weights cost less than inputs, because many multiprocessors ask for the same ones together.
    step_ns = max(tile.pixels * tile.filters / 52, 1.6 * tile.pixels + 1.2 * tile.filters)
    products_ns = problem.taps * problem.group_inputs // DEPTH * step_ns
    epilogue_ns = 400 + tile.pixels * tile.filters / 30
    if tallies:
        share = tile.pixels * tile.filters / tile.teams / 8192  # A large one runs short of registers.
        epilogue_ns += (3000 if problem.residual else 2000) * share**2
    card = replace(card, multiprocessors=_multiprocessors(problem, card, tile, tallies))
    tile_ns = max(products_ns, (products_ns + epilogue_ns) / tile.teams)
    count = _count(problem, tile, box)
    seconds = cost.seconds(
        card, programs=count, resident=1, busy_ns=tile_ns, alone_ns=tile_ns, memory_bytes=problem.bytes_moved
    )
    return seconds + (epilogue_ns * 1e-9 if tile.teams > 1 else 0)  # Nothing hides the last epilogue.


def _program(problem: ConvProblem, card: Card, tile: _Tile, box: tuple[int, ...], *, tallies: bool = False) -> Program:
    from dnnkit.ops.conv.gpu.hopper_kernel import Maps, Tiling, hopper_conv

    grid = grid_for(card, _magnitudes(problem))
    ones = (1,) * len(box)
    backwards = isinstance(problem, Phase)
    rows, columns = (DEPTH, tile.filters) if backwards else (tile.filters, DEPTH)
    addend = (OUT, problem.out) if problem.epilogue.beta else problem.residual and (RESIDUAL, problem.residual)
    maps = Maps(
        x=tensor_map(X, problem.x, box, DEPTH, (1, *(axis.stride for axis in problem.axes))),
        w=tensor_map(W, problem.w, (rows, *ones[1:]), columns, ones),
        addend=addend and tensor_map(*addend, box, tile.filters, ones),
        out=tensor_map(OUT, problem.out, box, tile.filters, ones),
    )
    boxes = [ceil_div(axis.output, side) for axis, side in zip(problem.axes, box[1:])]
    group_blocks, chunks = ceil_div(problem.group_outputs, tile.filters), problem.group_inputs // DEPTH
    tiles = _count(problem, tile, box)
    tiling = Tiling(
        tiles=grid.integer(tiles),
        box=tuple(map(grid.integer, box)),
        boxes=tuple(map(grid.integer, boxes)),
        axes=kernel_axes(problem.axes, "zeros", grid),
        blocks=_blocks(problem, tile),
        group_blocks=group_blocks,
        group_inputs=problem.group_inputs,
        chunks=chunks,
        steps=problem.taps * chunks,
        outputs=problem.out_channels,
        backwards=backwards,
    )
    arguments = {
        "grid": grid,
        "maps": maps,
        "tiling": tiling,
        "epilogue": kernel_epilogue(problem.epilogue, problem.dtype, BIAS, problem.bias, grid),
        "tally": _tally(problem, grid, box, tallies),
        "STAGES": _stages(card, tile, tallies=tallies),
        "TEAMS": tile.teams,
    }
    count = _programs(problem, card, tile, box, tallies=tallies)
    return Program(kernel=hopper_conv, arguments=arguments, count=count, warps=8 // tile.teams)


def _tally(problem: ConvProblem, grid: Grid, box: tuple[int, ...], tallies: bool) -> Any:
    from dnnkit.ops.conv.gpu.hopper_tally import KernelTally

    if not tallies:
        return KernelTally(*[None] * len(KernelTally._fields))
    read = {
        "x": (NORMALIZED, problem.dtype),
        "mask": (MASK, UINT8),
        "mean": (MEAN, FLOAT32),
        "inv_std": (INV_STD, FLOAT32),
    }
    return KernelTally(
        partials=Pointer(PARTIALS, FLOAT64, aligned=True),
        **{name: Pointer(*each, aligned=True) if isinstance(problem, Phase) else None for name, each in read.items()},
        sizes=tuple(map(grid.integer, (problem.batch, *problem.out.shape[2:]))),
        shifts=tuple(grid.integer(side.bit_length() - 1) for side in box),
        channels=problem.out_channels,
    )
