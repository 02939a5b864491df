"""Many programs sum parts of each channel, a short launch merges the parts in order, and a last one reads x again.

The parts take the tiles in turn, so the sums cross the array from its start to its end. The last launch goes the other
way, and finds the end still in the L2 cache.
"""

from dataclasses import replace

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
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers, Layer, Tiling, layer_arguments
from dnnkit.ops.batch_norm.problem import BatchNormProblem
from dnnkit.ops.gpu_candidates import why_not as why_not

_MOST_TILES = 256  # the terms of a lane's sum
_DEEP_PIPELINE_BYTES = 160 << 10  # of shared memory, for two programs
_MERGED_CHANNELS = tl.constexpr(4)
PARTIALS = 4  # numbers for each part and channel
_REDUCTIONS = ("statistics", "sums")


def _is_light(problem: BatchNormProblem) -> bool:
    """Whether each element brings so few bytes that a thread needs more of them in flight."""
    narrow = all(problem.operands[role].dtype.size == 2 for role in ("x", "dy") if role in problem.operands)
    plain = not problem.recomputes and problem.operands.keys().isdisjoint(("mask", "residual", "dresidual"))
    return narrow and plain and problem.walk.across and _has_vectors(problem)


def _has_vectors(problem: BatchNormProblem) -> bool:
    return problem.x.aligned and problem.walk.columns.size % 8 == 0


def _storing(problem: BatchNormProblem) -> tuple[Tiling, int]:
    """With the tiles of a program, which share the loads of their channels' values."""
    lanes, share = (32, 1) if _is_light(problem) else (8, 2)
    return Tiling.of(problem, warps=4, lanes=lanes, widest=128), share


def _summing(problem: BatchNormProblem, step: str, card: Card) -> tuple[Tiling, int]:
    """With the number of parts. Across channels each has many sums to merge, so they are few, with more in flight."""
    lanes, stages, resident = 32 if problem.x.dtype.size <= 2 else 16, 1, 4
    if not problem.walk.across:
        lanes, resident = 16, 8
    elif step == "statistics" and _has_vectors(problem):
        stages, resident = 4, 2
    elif _is_light(problem) and card.shared_bytes >= _DEEP_PIPELINE_BYTES:
        stages, resident = 6, 2
    tiling = Tiling.of(problem, warps=4, lanes=lanes, widest=64, stages=stages)
    parts = max(resident * card.multiprocessors // max(tiling.blocks, 1), ceil_div(tiling.tiles, _MOST_TILES))
    return tiling, min(parts, tiling.tiles) if step == "sums" or problem.measures else 0


def candidates(problem: BatchNormProblem, settings: Settings) -> list[Candidate]:
    card, walk = card_of(problem.x.device), problem.walk
    launches = sum({"statistics": 1 + problem.measures, "sums": 2}.get(step, 1) for step in problem.steps)
    moved = problem.bytes_moved + 0.8 * problem.bytes_read_again
    seconds = (launches * cost.LAUNCH_NS + moved / (cost.MEMORY_BYTES_PER_NS * card.multiprocessors)) * 1e-9
    parts = max((_summing(problem, step, card)[1] for step in problem.steps if step in _REDUCTIONS), default=0)
    partial_bytes = 8 * PARTIALS * parts * walk.channels[0].size * walk.outer_channels
    variant = str(_storing(problem)[0])
    return [binding.as_candidate(problem, settings, variant, seconds, lambda: programs(problem, card), partial_bytes)]


def programs(problem: BatchNormProblem, card: Card) -> list[Program]:
    found = []
    for step in problem.steps:
        if step in _REDUCTIONS:
            tiling, parts = _summing(problem, step, card)
            merge = merging(problem, card, step, parts)
            found += [replace(merge, kernel=_sum, count=tiling.blocks * parts, warps=tiling.warps), merge]
        else:
            tiling, share = _storing(problem)
            arguments = layer_arguments(problem, tiling, card) | {"FORWARD": step == "forward", "TILES": share}
            count = tiling.blocks * ceil_div(tiling.tiles, share)
            found.append(Program(kernel=_store, arguments=arguments, count=count, warps=tiling.warps))
    return [program for program in found if program.count]


def merging(problem: BatchNormProblem, card: Card, step: str, parts: int) -> Program:
    """It finishes that step from partial sums in the slot after the problem's own."""
    arguments = layer_arguments(problem, _summing(problem, step, card)[0], card)
    arguments |= {
        "MOMENTS": step == "statistics",
        # With no parts nothing is read from there, and there may be no workspace to point to.
        "partials": Pointer(len(problem.slots) if parts else 0, FLOAT64, aligned=False),
        "parts": arguments["grid"].integer(parts),
        "PARTS": 512 if parts > 128 else 128,  # Each turn of its loop waits for memory.
    }
    count = ceil_div(arguments["layer"].channels.value, _MERGED_CHANNELS.value)
    return Program(kernel=_merge, arguments=arguments, count=count, warps=8)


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
    grid: Grid,
    layer: Layer,
    numbers: KernelNumbers,
    partials: tl.tensor,
    parts: tl.tensor,
    MOMENTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    channel = begin(grid) * _MERGED_CHANNELS + tl.arange(0, _MERGED_CHANNELS)[None, :]
    channels = tiles.digits(channel, layer.channel_sizes), channel < layer.channels
    where = partials + channel, channels[1], parts, layer.channels
    if not MOMENTS:
        reductions.store_sums(layer, numbers, channels, _added(where, 0.0, False, PARTS))
    elif layer.arrays.given_mean.present:
        reductions.store_given(layer, numbers, channels)
    else:
        pivot = tl.load(where[0] + 2 * parts * layer.channels, mask=channels[1] & (parts > 0), other=0.0)
        total, squares = _added(where, pivot, True, PARTS)
        if layer.arrays.x.start.dtype.element_ty == tl.float64:  # which has no digits to spare for a poor pivot
            pivot += total * layer.own_share
            total, squares = _added(where, pivot, True, PARTS)
        reductions.store_moments(layer, numbers, channels, (total, squares, pivot))


@triton.jit
def _added(where: tl.tuple, pivot: tl.tensor, MOMENTS: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """The two sums over every part. Moments are moved from each part's own pivot to this one."""
    start, alive, parts, pitch = where
    totals = tl.zeros((PARTS, _MERGED_CHANNELS), tl.float64)
    products = tl.zeros_like(totals)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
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
