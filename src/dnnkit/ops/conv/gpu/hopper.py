"""Which problems the Hopper kernel takes, how they are cut into boxes, and what that costs."""

import functools
import itertools
import math
from dataclasses import dataclass

import triton

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import TRITON_TYPES, VECTOR_BYTES, TensorMap
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import kernel_epilogue
from dnnkit.backends.gpu.grid import grid_for, is_wide
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import vector_length
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import BIAS, OUT, RESIDUAL, W, X, coordinates
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem

KNOWN_TRITON = ("3.6.", "3.7.", "3.8.", "3.9.")  # the releases whose code for this kernel has run on a card

_DEPTH = 64  # channels in one step: a row of 128 bytes, which is the widest swizzle
_BARRIER_BYTES = 1024
_MOST_STAGES = 8

# The copy engine's limits.
_LONGEST_BOX = 256
_WIDEST_SPACING = 8
_STRIDE_LIMIT = 1 << 40


@dataclass(frozen=True, slots=True)
class _Tile:
    pixels: int
    filters: int
    teams: int  # The multiplying warps form two teams of 4, or one of 8 for a tile that needs all their registers.


_TILES = (_Tile(128, 128, 2), _Tile(128, 256, 1), _Tile(256, 64, 2), _Tile(64, 128, 2), _Tile(64, 64, 2))


def runs_on(card: Card) -> bool:
    return card.architecture == 90 and triton.__version__.startswith(KNOWN_TRITON)


def variants(problem: ConvProblem, card: Card) -> list[Variant]:
    if not (runs_on(card) and _accepts(problem)):
        return []
    found = []
    for tile in _TILES:
        spans_groups = problem.groups > 1 and problem.group_outputs % tile.filters
        if not spans_groups and tile.filters <= round_up(problem.group_outputs, 64) and _stages(card, tile) >= 3:
            box = _box(problem, tile.pixels)
            program = functools.partial(_program, problem, card, tile, box)
            found.append(Variant(f"hopper {tile.pixels}x{tile.filters}", _seconds(problem, card, tile, box), program))
    return found


def _accepts(problem: ConvProblem) -> bool:
    return (
        all(_can_be_mapped(spec) for spec in (problem.x, problem.w, problem.residual, problem.out) if spec)
        and problem.group_inputs % _DEPTH == 0  # The engine is slow at filling part of a row with zeros.
        and problem.padding_mode == "zeros"
        and problem.epilogue.beta == 0
        and all(axis.stride <= _WIDEST_SPACING for axis in problem.axes)
        and not is_wide(_magnitudes(problem))
    )


def _can_be_mapped(spec: ArraySpec) -> bool:
    strides = [stride for size, stride in zip(spec.shape, spec.strides) if size > 1]
    return vector_length(spec) == 8 and all(0 < stride < _STRIDE_LIMIT for stride in strides)


def _magnitudes(problem: ConvProblem) -> list[int]:
    """Coordinates and counters are 32-bit. Offsets are the engine's affair, so an array may be larger."""
    most_steps = problem.pixels * problem.w.size // (64 * 64 * _DEPTH)
    bias_reach = problem.bias.span[1] if problem.bias else 0
    return [problem.pixels, problem.w.size, problem.out.size // 64, most_steps, bias_reach, *coordinates(problem)]


def _stages(card: Card, tile: _Tile) -> int:
    free_bytes = card.shared_bytes - _BARRIER_BYTES - 2 * tile.teams * tile.pixels * tile.filters
    return min(free_bytes // (2 * (tile.pixels + tile.filters) * _DEPTH), _MOST_STAGES)


def _count(problem: ConvProblem, tile: _Tile, box: tuple[int, ...]) -> int:
    boxes = math.prod(map(ceil_div, (problem.batch, *problem.out.shape[2:]), box))
    return boxes * problem.groups * ceil_div(problem.group_outputs, tile.filters)


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, box: tuple[int, ...]) -> float:
    # Weights cost less than inputs, because many multiprocessors ask for the same ones together.
    step_ns = max(tile.pixels * tile.filters / 52, 1.6 * tile.pixels + 1.2 * tile.filters)
    products_ns = problem.taps * problem.group_inputs // _DEPTH * step_ns
    epilogue_ns = 400 + tile.pixels * tile.filters / 30
    tile_ns = max(products_ns, (products_ns + epilogue_ns) / tile.teams)
    count = _count(problem, tile, box)
    seconds = cost.seconds(
        card, programs=count, resident=1, busy_ns=tile_ns, alone_ns=tile_ns, memory_bytes=problem.bytes_moved
    )
    return seconds + (epilogue_ns * 1e-9 if tile.teams > 1 else 0)  # Nothing hides the last epilogue.


def _box(problem: ConvProblem, pixels: int) -> tuple[int, ...]:
    """The images and the extents, all powers of two, that cover the output in the fewest tiles of that many pixels."""
    sizes = (problem.batch, *(axis.output for axis in problem.axes))
    powers = [1 << bit for bit in range(pixels.bit_length())]
    choices = [[side for side in powers if side * axis.stride <= _LONGEST_BOX] for axis in problem.axes]
    boxes = [(pixels // area, *sides) for sides in itertools.product(*choices) if (area := math.prod(sides)) <= pixels]
    # Among equals, wide boxes make the longest runs in memory.
    return min(boxes, key=lambda box: (math.prod(map(ceil_div, sizes, box)), [-side for side in reversed(box)]))


def _program(problem: ConvProblem, card: Card, tile: _Tile, box: tuple[int, ...]) -> Program:
    from dnnkit.ops.conv.gpu.hopper_kernel import Maps, Tiling, hopper_conv

    grid = grid_for(card, _magnitudes(problem))
    ones = (1,) * len(box)
    maps = Maps(
        x=_tensor_map(X, problem.x, box, _DEPTH, (1, *(axis.stride for axis in problem.axes))),
        w=_tensor_map(W, problem.w, (tile.filters, *ones[1:]), _DEPTH, ones),
        residual=problem.residual and _tensor_map(RESIDUAL, problem.residual, box, tile.filters, ones),
        out=_tensor_map(OUT, problem.out, box, tile.filters, ones),
    )
    boxes = [ceil_div(axis.output, side) for axis, side in zip(problem.axes, box[1:])]
    group_blocks, chunks = ceil_div(problem.group_outputs, tile.filters), problem.group_inputs // _DEPTH
    tiles = _count(problem, tile, box)
    tiling = Tiling(
        tiles=grid.integer(tiles),
        box=tuple(map(grid.integer, box)),
        boxes=tuple(map(grid.integer, boxes)),
        axes=kernel_axes(problem.axes, "zeros", grid),
        blocks=problem.groups * group_blocks,
        group_blocks=group_blocks,
        group_inputs=problem.group_inputs,
        chunks=chunks,
        steps=problem.taps * chunks,
        outputs=problem.out_channels,
    )
    arguments = {
        "grid": grid,
        "maps": maps,
        "tiling": tiling,
        "epilogue": kernel_epilogue(problem.epilogue, problem.dtype, BIAS, problem.bias, grid),
        "STAGES": _stages(card, tile),
        "TEAMS": tile.teams,
    }
    count = min(tiles, card.multiprocessors)
    return Program(kernel=hopper_conv, arguments=arguments, count=count, warps=8 // tile.teams)


def _tensor_map(slot: int, spec: ArraySpec, box: tuple[int, ...], channels: int, spacing: tuple[int, ...]) -> TensorMap:
    """For a block of `channels`, which Triton moves in pieces of _DEPTH."""
    order = (0, *range(2, len(spec.shape)))
    block = [1] * (len(box) - 1) + [math.prod(box), channels]
    layout = f"NVMMASharedLayout(128, 16, rank={len(block)})"
    return TensorMap(
        slot=slot,
        dtype=spec.dtype,
        shape=(*(spec.shape[d] for d in order), spec.shape[1]),
        strides=(*(spec.strides[d] or VECTOR_BYTES for d in order), spec.dtype.size),
        box=(*box, _DEPTH),
        spacing=(*spacing, 1),
        type=f"tensordesc<{TRITON_TYPES[spec.dtype.name]}{block},{layout}>",
    )
