"""Which gradients of the weights the Hopper kernel takes, its tiles, and what they cost."""

import functools
from dataclasses import dataclass, replace

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import divisors_of, grid_for, is_wide
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.boxes import DEPTH, WIDEST_SPACING, best_box, box_count, can_be_mapped, tensor_map
from dnnkit.ops.conv.gpu.hopper import BARRIER_BYTES, MOST_STAGES, runs_on
from dnnkit.ops.conv.gpu.layer import OUT, W, X, cells_reached, coordinates
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, counts_to_try, split
from dnnkit.ops.conv.problem import ConvProblem

_PIXELS = 64  # in one step


@dataclass(frozen=True, slots=True)
class _Tile:
    filters: int
    columns: int


_TILES = (*(_Tile(filters, columns) for filters in (128, 64) for columns in (256, 192, 128, 64)), _Tile(256, 64))


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    if not (runs_on(card) and _accepts(problem)):
        return []
    box, found = best_box(problem, _PIXELS), []
    steps, least = box_count(problem, box), ceil_div(problem.pixels, MOST_TERMS)
    for tile in _TILES:
        if tile.filters <= round_up(_bundle(problem)[1], 64) and tile.columns <= _strips(problem) * DEPTH:
            variant = split(
                problem,
                card,
                settings,
                name=f"hopper {tile.filters}x{tile.columns}",
                counts=counts_to_try(steps, _tiles(problem, tile), card.multiprocessors, least),
                seconds=functools.partial(_seconds, problem, card, tile, steps),
                program=functools.partial(_program, card, tile, box),
                stores_anywhere=False,
            )
            found.append(variant)
    return found


def _accepts(problem: ConvProblem) -> bool:
    return (
        can_be_mapped(problem.x)
        and can_be_mapped(problem.out)
        and all(channels % 8 == 0 for channels in _bundle(problem))  # A copy starts on a vector.
        and problem.padding_mode == "zeros"
        and all(axis.stride <= WIDEST_SPACING and cells_reached(axis) > axis.before for axis in problem.axes)
        and not is_wide(_magnitudes(problem))
    )


def _magnitudes(problem: ConvProblem) -> list[int]:
    most_splits = ceil_div(problem.pixels, MOST_TERMS)
    return [2 * problem.pixels, 4 * most_splits * problem.w.size, *coordinates(problem)]


def _bundle(problem: ConvProblem) -> tuple[int, int]:
    """The inputs and outputs that are multiplied together: those of a group, or of small groups that fill a strip."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    return (DEPTH, DEPTH) if inputs == outputs and DEPTH % inputs == 0 else (inputs, outputs)


def _strips(problem: ConvProblem) -> int:
    """A strip of columns is one copy: 64 channels under one tap."""
    return problem.taps * ceil_div(_bundle(problem)[0], DEPTH)


def _tiles(problem: ConvProblem, tile: _Tile) -> int:
    across = ceil_div(_strips(problem) * DEPTH, tile.columns)
    outputs = _bundle(problem)[1]
    return ceil_div(problem.out_channels, outputs) * ceil_div(outputs, tile.filters) * across


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, steps: int, splits: int) -> float:
    area = tile.filters * tile.columns
    edges = tile.filters + tile.columns
    step_ns = max(area / 50, 0.83 * edges + area / 160, 1.55 * edges)  # tensor cores, shared memory, L2 cache
    if _strips(problem) == problem.taps > 1:
        # Strips that overlap in memory arrive no faster than this. A bundle's rows are only parts of the pixels.
        step_ns = max(step_ns, 2.3 * tile.columns + 35 if problem.groups > 1 else 2.55 * tile.columns - 18)
    if problem.in_channels % DEPTH:
        step_ns *= 1.4  # The engine is slow at filling part of a row with zeros.
    busy_ns = ceil_div(steps, splits) * step_ns + 300
    moved = problem.bytes_moved + splits * problem.w.nbytes
    programs = _tiles(problem, tile) * splits
    return cost.seconds(card, programs=programs, resident=1, busy_ns=busy_ns, alone_ns=busy_ns, memory_bytes=moved)


def _program(card: Card, tile: _Tile, box: tuple[int, ...], problem: ConvProblem, splits: int) -> Program:
    from dnnkit.ops.conv.gpu.weight_gradient.hopper_kernel import Tiling, hopper_weights

    grid, steps = grid_for(card, _magnitudes(problem)), box_count(problem, box)
    # A box may overhang dy, and its zeros there would not stop a NaN in cells of x that lie past the last window.
    sizes = [min(axis.size, cells_reached(axis) - axis.before) for axis in problem.axes]
    x = replace(problem.x, shape=(*problem.x.shape[:2], *sizes))
    inputs, outputs = _bundle(problem)
    tiling = Tiling(
        steps=grid.integer(steps),
        share=grid.integer(ceil_div(steps, splits)),
        box=tuple(map(grid.integer, box)),
        boxes=divisors_of(map(ceil_div, problem.out.shape[2:], box[1:]), grid),
        axes=kernel_axes(problem.axes, "zeros", grid),
        bundles=ceil_div(problem.out_channels, outputs),
        bundle_inputs=inputs,
        bundle_outputs=outputs,
        outputs=problem.out_channels,
        group_inputs=problem.group_inputs,
        group_outputs=problem.group_outputs,
        taps=problem.taps,
        chunks=ceil_div(inputs, DEPTH),
        STRIPS=tile.columns // DEPTH,
        WIDE=1 << (tile.columns // DEPTH).bit_length() - 1,
    )
    arguments = {
        "grid": grid,
        "x": tensor_map(X, x, box, DEPTH, (1, *(axis.stride for axis in problem.axes))),
        "dy": tensor_map(OUT, problem.out, box, tile.filters, (1,) * len(box)),
        "partials": Pointer(W, problem.w.dtype, aligned=True),
        "tiling": tiling,
        "STAGES": min(
            (card.shared_bytes - BARRIER_BYTES) // (2 * _PIXELS * (tile.filters + tile.columns)), MOST_STAGES
        ),
    }
    count = _tiles(problem, tile) * splits
    return Program(kernel=hopper_weights, arguments=arguments, count=count, warps=4 if tile.filters == 64 else 8)
