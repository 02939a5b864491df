"""The kernel's side of blocks.py. A cell is a tile with a row for each thread, and a patch is a tuple of cells.

A place is a triple: the index along each passive loop, the block along each axis, and which threads have work.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import triton
import triton.language as tl

from dnnkit.backends.gpu.blend import Blend, widened
from dnnkit.backends.gpu.blocks import Lanes, Patch
from dnnkit.backends.gpu.grid import Grid, begin, divided
from dnnkit.backends.gpu.views import load_or


@triton.jit
def begin_blocks(grid: Grid, lanes: Lanes) -> tl.tuple:
    """`begin`, and the place of each thread's block."""
    number = begin(grid) * lanes.LANES + tl.arange(0, lanes.LANES)[:, None]
    live = number < lanes.total
    digits: tl.tuple = ()
    for loop in tl.static_range(len(lanes.counts) - 1, 0, -1):
        number, digit = divided(number, lanes.counts[loop])
        if loop == len(lanes.counts) - 1 and lanes.WIDTH > 1:
            digit = digit * lanes.WIDTH + tl.arange(0, lanes.WIDTH)[None, :]
        digits = (digit,) + digits
    digits = (number,) + digits
    return picked(digits, lanes.passive), picked(digits, lanes.axes), live


@triton.jit
def picked(cells: tl.tuple, places: tl.tuple) -> tl.tuple:
    found: tl.tuple = ()
    for each in tl.static_range(len(places)):
        found += (cells[places[each]],)
    return found


@triton.jit
def summed(cells: tl.tuple, passes: tl.tuple) -> tl.tuple:
    """The sum of each window."""
    for step in tl.static_range(len(passes)):
        sums: tl.tuple = ()
        for group in tl.static_range(len(passes[step])):
            total = cells[passes[step][group][0]] if len(passes[step][group]) else tl.zeros_like(cells[0])
            for term in tl.static_range(1, len(passes[step][group])):
                total = total + cells[passes[step][group][term]]
            sums += (total,)
        cells = sums
    return cells


@triton.jit
def load(patch: Patch, place: tl.tuple, other: tl.tensor = 0) -> tl.tuple:
    """The cells, with `other` outside the array. Floating ones are widened."""
    addresses, masks = _runs(patch, place)
    ROW: tl.constexpr = len(patch.cells[len(patch.cells) - 1])
    cells: tl.tuple = ()
    for first in tl.static_range(0, len(masks), ROW):
        row: tl.tuple = ()
        for run in tl.static_range(first, first + ROW):
            if not patch.stored:
                row += (tl.where(masks[run], addresses[run], other),)
            else:
                row += _apart(load_or(addresses[run], masks[run], other), patch.RUN)
        for each in tl.static_range(len(patch.picks)):
            cell = row[patch.picks[each]]
            cells += (cell if cell.dtype == tl.int64 else widened(cell),)
    return cells


@triton.jit
def store(patch: Patch, place: tl.tuple, cells: tl.tuple, blend: Blend | None = None) -> None:
    addresses, masks = _runs(patch, place)
    for run in tl.static_range(len(masks)):
        parts: tl.tuple = ()
        for each in tl.static_range(run * patch.RUN, (run + 1) * patch.RUN):
            parts += (cells[each],)
        result = _together(parts)
        if blend is not None:
            if blend.scales:
                result *= blend.alpha
            if blend.reads:
                result += blend.beta * widened(tl.load(addresses[run], mask=masks[run]))
        tl.store(addresses[run], result.to(patch.start.dtype.element_ty), mask=masks[run])


@triton.jit
def _runs(patch: Patch, place: tl.tuple) -> tl.tuple:
    """The address of each, and whether it lies within the array."""
    passive, blocks, live = place
    corner = 0
    for axis in tl.static_range(len(blocks)):
        corner += blocks[axis] * patch.advances[axis] * patch.steps[axis]
    if patch.stored:
        for loop in tl.static_range(len(passive)):
            corner += passive[loop] * patch.passive_steps[loop]
        corner += patch.start
    if patch.RUN > 1:
        corner += tl.arange(0, patch.RUN)[None, :]

    UNSIGNED: tl.constexpr = tl.uint64 if patch.ends[0].dtype == tl.int64 else tl.uint32  # for one comparison, not two
    addresses: tl.tuple = (corner,)
    masks: tl.tuple = (live,)
    for axis in tl.static_range(len(blocks)):
        outer_addresses, outer_masks = addresses, masks
        inside: tl.tuple = ()
        for each in tl.static_range(len(patch.cells[axis])):
            cell = blocks[axis] * patch.advances[axis] + patch.cells[axis][each]
            inside += (cell.to(UNSIGNED) < patch.ends[axis].to(UNSIGNED),)
        addresses, masks = (), ()
        for outer in tl.static_range(len(outer_masks)):
            for each in tl.static_range(len(inside)):
                addresses += (outer_addresses[outer] + patch.cells[axis][each] * patch.steps[axis],)
                masks += (outer_masks[outer] & inside[each],)
    return addresses, masks


@triton.jit
def _apart(tile: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """The columns of a run, which stay in their registers."""
    parts: tl.tuple = (tile,)
    for _ in tl.static_range(4):
        if len(parts) < RUN:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for each in tl.static_range(len(parts)):
                even, odd = parts[each].reshape(tile.shape[0], RUN // len(parts) // 2, 2).split()
                evens, odds = evens + (even,), odds + (odd,)
            parts = evens + odds
    return parts


@triton.jit
def _together(parts: tl.tuple) -> tl.tensor:
    for _ in tl.static_range(4):
        if len(parts) > 1:
            pairs: tl.tuple = ()
            for each in tl.static_range(len(parts) // 2):
                pairs += (tl.interleave(parts[each], parts[each + len(parts) // 2]),)
            parts = pairs
    return parts[0]
