"""Many programs sum parts of each channel, a short launch merges the parts in order, and a last one reads x again.

The parts take the tiles in turn, so the sums cross the array from its start to its end. The last launch goes the other
way, and finds the end still in the L2 cache.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.core.dtypes import FLOAT64
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.batch_norm.gpu import binding, elements, reductions, tiles
from dnnkit.ops.batch_norm.gpu.binding import why_not
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers, Layer, Tiling, layer_arguments
from dnnkit.ops.batch_norm.problem import BatchNormProblem

__all__ = ["candidates", "why_not"]

_SUMMING_PROGRAMS = 4  # on each multiprocessor
_MOST_TILES = 256  # the terms of a lane's sum
_TILES_A_PROGRAM = 2  # in the last launch, which share the loads of their channels' values
_MERGED_PARTS, _MERGED_CHANNELS = tl.constexpr(128), tl.constexpr(4)
_PARTIALS = 4


def summing_tiling(problem: BatchNormProblem) -> Tiling:
    return Tiling.of(problem, 4, 32 if problem.x.dtype.size <= 2 else 16, 64)


def storing_tiling(problem: BatchNormProblem) -> Tiling:
    return Tiling.of(problem, 4, 16, 64)


def _parts(problem: BatchNormProblem, card: Card) -> int:
    tiling = summing_tiling(problem)
    filling = _SUMMING_PROGRAMS * card.multiprocessors // max(tiling.blocks, 1)
    wanted = max(filling, ceil_div(tiling.tiles, _MOST_TILES))
    return min(wanted, tiling.tiles) if problem.measures or "sums" in problem.steps else 0


def candidates(problem: BatchNormProblem, settings: Settings) -> list[Candidate]:
    card, walk = card_of(problem.x.device), problem.walk
    launches = sum({"statistics": 1 + problem.measures, "sums": 2}.get(step, 1) for step in problem.steps)
    memory_ns = (problem.bytes_moved + 0.8 * problem.bytes_read_again) / (
        cost.MEMORY_BYTES_PER_NS * card.multiprocessors
    )
    seconds = (launches * 1.5 * cost.LAUNCH_NS + memory_ns) * 1e-9
    partial_bytes = 8 * _PARTIALS * _parts(problem, card) * walk.channels[0].size * walk.outer_channels
    variant = str(storing_tiling(problem))
    return [binding.as_candidate(problem, settings, variant, seconds, lambda: programs(problem, card), partial_bytes)]


def programs(problem: BatchNormProblem, card: Card) -> list[Program]:
    summing, storing, parts = summing_tiling(problem), storing_tiling(problem), _parts(problem, card)
    sums, stores = (layer_arguments(problem, tiling, card) for tiling in (summing, storing))
    # With no parts nothing is read from there, and there may be no workspace to point to.
    sums |= {
        "partials": Pointer(len(problem.slots) * bool(parts), FLOAT64, False),
        "parts": sums["grid"].integer(parts),
    }
    merging = ceil_div(sums["layer"].channels.value, _MERGED_CHANNELS.value)
    found = []
    for step in problem.steps:
        if step in ("statistics", "sums"):
            arguments = sums | {"MOMENTS": step == "statistics"}
            if step == "sums" or problem.measures:
                found.append(
                    Program(kernel=_sum, arguments=arguments, count=summing.blocks * parts, warps=summing.warps)
                )
            found.append(Program(kernel=_merge, arguments=arguments, count=merging, warps=4))
        else:
            arguments = stores | {"FORWARD": step == "forward", "TILES": _TILES_A_PROGRAM}
            count = storing.blocks * ceil_div(storing.tiles, _TILES_A_PROGRAM)
            found.append(Program(kernel=_store, arguments=arguments, count=count, warps=storing.warps))
    return found


@triton.jit
def _sum(
    grid: Grid, layer: Layer, numbers: KernelNumbers, partials: tl.tensor, parts: tl.tensor, MOMENTS: tl.constexpr
) -> None:
    program = begin(grid)
    block, part = program % layer.blocks, program // layer.blocks
    if part < parts:
        if MOMENTS:
            sums = reductions.moments(layer, block, part, parts)
        else:
            sums = reductions.gradient_sums(layer, numbers, block, part, parts)
        index, live = tiles.channels_of(layer, block)
        channel = index[len(index) - 1]
        for loop in tl.static_range(len(index) - 2, -1, -1):
            channel = channel * layer.channel_sizes[loop] + index[loop]
        for kind in tl.static_range(len(sums)):
            tl.store(partials + (kind * parts + part) * layer.channels + channel, sums[kind], mask=live)


@triton.jit
def _merge(
    grid: Grid, layer: Layer, numbers: KernelNumbers, partials: tl.tensor, parts: tl.tensor, MOMENTS: tl.constexpr
) -> None:
    channel = begin(grid) * _MERGED_CHANNELS + tl.arange(0, _MERGED_CHANNELS)[None, :]
    channels = tiles.digits(channel, layer.channel_sizes), channel < layer.channels
    where = partials + channel, channels[1], parts, layer.channels
    if not MOMENTS:
        reductions.store_sums(layer, numbers, channels, _added(where, 0.0, False))
    elif layer.arrays.given_mean.present:
        reductions.store_given(layer, numbers, channels)
    else:
        pivot = tl.load(where[0] + 2 * parts * layer.channels, mask=channels[1] & (parts > 0), other=0.0)
        total, squares = _added(where, pivot, True)
        if layer.arrays.x.start.dtype.element_ty == tl.float64:  # which has no digits to spare for a poor pivot
            pivot += total * layer.own_share
            total, squares = _added(where, pivot, True)
        reductions.store_moments(layer, numbers, channels, (total, squares, pivot))


@triton.jit
def _added(where: tl.tuple, pivot: tl.tensor, MOMENTS: tl.constexpr) -> tl.tuple:
    """The two sums over every part. Moments are moved from each part's own pivot to this one."""
    start, alive, parts, pitch = where
    totals = tl.zeros((_MERGED_PARTS, _MERGED_CHANNELS), tl.float64)
    products = tl.zeros_like(totals)
    for first in range(0, parts, _MERGED_PARTS):
        part = first + tl.arange(0, _MERGED_PARTS)[:, None]
        pointers, live = start + part * pitch, alive & (part < parts)
        total = tl.load(pointers, mask=live, other=0.0)
        product = tl.load(pointers + parts * pitch, mask=live, other=0.0)
        if MOMENTS:
            distance = tl.where(live, tl.load(pointers + 2 * parts * pitch, mask=live) - pivot, 0.0)
            moved = tl.load(pointers + 3 * parts * pitch, mask=live, other=0.0) * distance
            total, product = total + moved, product + distance * (2 * total + moved)
        totals += total
        products += product
    return tl.sum(totals, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True)


@triton.jit
def _store(grid: Grid, layer: Layer, numbers: KernelNumbers, FORWARD: tl.constexpr, TILES: tl.constexpr) -> None:
    program = begin(grid)
    block, end = program % layer.blocks, layer.tiles - program // layer.blocks * TILES
    if FORWARD:
        elements.forward(layer, numbers, block, tl.maximum(end - TILES, 0), end)
    else:
        elements.backward(layer, numbers, block, tl.maximum(end - TILES, 0), end)
