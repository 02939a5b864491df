"""One program makes every pass over its block of channels, so x comes from memory once if the L2 cache holds it.

It takes one launch, but only as many programs as there are blocks.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.batch_norm.gpu import binding, elements, reductions, tiles
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers, Layer, Tiling, layer_arguments
from dnnkit.ops.batch_norm.problem import BatchNormProblem

_MOST_TILES = 1024  # the terms of a lane's sum
_CACHE_BYTES_A_MULTIPROCESSOR = 300_000  # that are still in L2 when they are read again
_TILE_NS = 700  # a trip to memory


def why_not(problem: BatchNormProblem, settings: Settings) -> str | None:
    if (tiling := tiling_of(problem)).tiles > _MOST_TILES:
        most = _MOST_TILES * tiling.rows * (1 if problem.walk.across else tiling.columns)
        return f"sums about {most} elements a channel at the most, and this has {problem.count}"
    return card_of(problem.out.device).why_not()


def tiling_of(problem: BatchNormProblem) -> Tiling:
    backward, walk = "dy" in problem.operands, problem.walk
    # Planes that are no whole vectors are loaded singly, which takes more threads unless the channels are many.
    singly = not walk.across and walk.columns.size % 2 == 1 and 2048 < problem.count <= 8192
    warps = 16 if problem.count > 8192 else 8 if problem.count > 2048 and backward else 4
    if singly and walk.channels[0].size <= 1024:
        warps = 8
    lanes, widest = 8 if singly and backward else 16, max(32 // problem.x.dtype.size, 8)
    return Tiling.of(problem, min(warps, 8) if problem.x.dtype.size == 8 else warps, lanes, widest)


def candidates(problem: BatchNormProblem, settings: Settings) -> list[Candidate]:
    card, tiling = card_of(problem.x.device), tiling_of(problem)
    resident = 32 // tiling.warps
    at_once = min(ceil_div(tiling.blocks, card.multiprocessors), resident)
    cached = at_once * problem.bytes_read_again <= _CACHE_BYTES_A_MULTIPROCESSOR * tiling.blocks
    moved = problem.bytes_moved + problem.bytes_read_again // (3 if cached else 1)
    busy_ns = moved / max(tiling.blocks, 1) / cost.CACHE_BYTES_PER_NS
    alone_ns = problem.reads * (tiling.tiles + 2) * _TILE_NS
    if problem.walk.across and tiling.columns < problem.walk.columns.size:
        moved += moved // 3  # for pieces of cache lines
    seconds = cost.seconds(
        card, programs=tiling.blocks, resident=resident, busy_ns=busy_ns, alone_ns=alone_ns, memory_bytes=moved
    )
    return [binding.as_candidate(problem, settings, str(tiling), seconds, lambda: programs(problem, card))]


def programs(problem: BatchNormProblem, card: Card) -> list[Program]:
    tiling = tiling_of(problem)
    steps = {step.upper(): step in problem.steps for step in ("statistics", "sums", "forward", "backward")}
    arguments = layer_arguments(problem, tiling, card) | steps
    return [Program(kernel=_single_pass, arguments=arguments, count=tiling.blocks, warps=tiling.warps)]


@triton.jit
def _single_pass(
    grid: Grid,
    layer: Layer,
    numbers: KernelNumbers,
    STATISTICS: tl.constexpr,
    SUMS: tl.constexpr,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Each step leaves its results in memory, where a barrier lets the program's other threads see them."""
    block = begin(grid)
    if block < layer.blocks:
        channels, zero = tiles.channels_of(layer, block), block * 0
        if STATISTICS:
            if layer.arrays.given_mean.present:
                reductions.store_given(layer, numbers, channels)
            else:
                reductions.store_moments(layer, numbers, channels, reductions.moments(layer, block, zero, 1))
            tl.debug_barrier()
        if SUMS:
            reductions.store_sums(layer, numbers, channels, reductions.gradient_sums(layer, numbers, block, zero, 1))
            tl.debug_barrier()
        if FORWARD:
            elements.forward(layer, numbers, block, zero, layer.tiles)
        if BACKWARD:
            elements.backward(layer, numbers, block, zero, layer.tiles)
