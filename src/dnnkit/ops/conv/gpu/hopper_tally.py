"""Batch norm's sums, taken from the Hopper kernel's tiles while they wait in shared memory. It saves a pass over them.

A team reads its tile back with 8 channels in each thread, so its running sums take few registers. It meets one block
of filters only, and stores its sums once, as a part that batch norm's two-stage kernel merges. The work hides under the
other team's products, or under the trip to memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# It was renamed after Triton 3.6.
team_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class KernelTally(NamedTuple):
    partials: Any  # or None, for a launch that takes no sums
    x: Any  # With this and the next three, the result is a gradient. Otherwise they are None.
    mask: Any
    mean: Any
    inv_std: Any
    sizes: Any  # the batch, then the output on each axis
    shifts: Any  # the logarithms of a box's sides
    channels: Any


@gluon.constexpr_function
def _layout(filters: int, warps: int) -> Any:
    """Of a tile as turns, rows, vectors and the channels in a vector."""
    return gl.BlockedLayout([1, 1, 1, 8], [1, 256 // filters, filters // 8, 1], [1, warps, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _matrix_layout(filters: int, warps: int) -> Any:
    """The same threads hold the same elements."""
    return gl.BlockedLayout([1, 8], [256 // filters, filters // 8], [warps, 1], [1, 0])


@gluon.jit
def _rows(PIXELS: gl.constexpr, FILTERS: gl.constexpr) -> gl.tensor:
    """Of each vector."""
    ROWS: gl.constexpr = 256 * gl.num_warps() // FILTERS
    LAYOUT: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, _layout(FILTERS, gl.num_warps())))
    turn, row = gl.arange(0, PIXELS // ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))
    return (turn[:, None] * ROWS + row[None, :])[:, :, None]


@gluon.jit
def _vectors(block: gl.tensor, FILTERS: gl.constexpr) -> gl.tensor:
    """Counted over all channels."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, gl.SliceLayout(3, _layout(FILTERS, gl.num_warps()))))
    return block * (FILTERS // 8) + gl.arange(0, FILTERS // 8, LAYOUT)[None, :][None, :, :]


@gluon.jit
def _lanes(FILTERS: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, gl.SliceLayout(0, _layout(FILTERS, gl.num_warps()))))
    return gl.arange(0, 8, LAYOUT)[None, :][None, :, :][None, :, :, :]


@gluon.jit
def _channels(block: gl.tensor, FILTERS: gl.constexpr) -> gl.tensor:
    return 8 * _vectors(block, FILTERS)[:, :, :, None] + _lanes(FILTERS)


@gluon.jit
def start(tally: KernelTally, block: gl.tensor, FILTERS: gl.constexpr) -> gl.tuple:
    """Each row's two sums, the value that they are taken about, and the pixels so far."""
    LAYOUT: gl.constexpr = _layout(FILTERS, gl.num_warps())
    zeros = gl.zeros((1, 256 * gl.num_warps() // FILTERS, FILTERS // 8, 8), gl.float32, LAYOUT)
    pivot = gl.zeros((1, 1, FILTERS // 8, 8), gl.float32, LAYOUT)
    if tally.x is not None:
        channel = _channels(block, FILTERS)
        pivot = gl.load(tally.mean + channel, mask=channel < tally.channels, other=0.0)
    return zeros, zeros, pivot, block * 0


@gluon.jit
def add(
    tally: KernelTally, sums: gl.tuple, tile: gl.shared_memory_descriptor, origin: gl.tuple, block: gl.tensor
) -> gl.tuple:
    """The team has just stored the tile. A gradient is also taken back through its activation there."""
    total, product, pivot, count = sums
    PIXELS: gl.constexpr = tile.shape[0]
    FILTERS: gl.constexpr = tile.shape[1]
    ROWS: gl.constexpr = total.shape[1]
    LAYOUT: gl.constexpr = _layout(FILTERS, gl.num_warps())
    row = _rows(PIXELS, FILTERS)
    pixel, live, pixels = _pixels(tally, origin, row)
    if tally.x is not None:
        vector, lane = _vectors(block, FILTERS), _lanes(FILTERS)
        live, offsets = live & (8 * vector < tally.channels), pixel * (tally.channels // 8) + vector
        bits = gl.load(tally.mask + offsets, mask=live, other=0).to(gl.int32)[:, :, :, None]
        x = gl.load(tally.x + (8 * offsets[:, :, :, None] + lane), mask=live[:, :, :, None], other=0.0)
    team_barrier()
    stored = tile.load(_matrix_layout(FILTERS, gl.num_warps())).reshape((PIXELS // ROWS, ROWS, FILTERS // 8, 8))
    stored = gl.convert_layout(stored, LAYOUT, assert_trivial=True)
    if tally.x is not None:
        stored = gl.where(bits & (1 << lane) != 0, stored, gl.zeros_like(stored))
        matrix = stored.reshape((PIXELS, FILTERS))
        tile.store(gl.convert_layout(matrix, _matrix_layout(FILTERS, gl.num_warps()), assert_trivial=True))
        values = stored.to(gl.float32)
        factors = x.to(gl.float32) - pivot
    else:
        if count == 0:  # Any sample is near enough to the mean that the squares do not cancel.
            pivot = _over_rows(gl.sum(gl.where(row[:, :, :, None] == 0, stored.to(gl.float32), 0.0), 0, keep_dims=True))
        values = gl.where(live[:, :, :, None], stored.to(gl.float32) - pivot, 0.0)
        factors = values
    total += gl.sum(values, 0, keep_dims=True)
    return total, product + gl.sum(values * factors, 0, keep_dims=True), pivot, count + pixels


@gluon.jit
def store(tally: KernelTally, sums: gl.tuple, block: gl.tensor, part: gl.tensor, parts: gl.tensor) -> None:
    total, product, pivot, count = sums
    channel = _channels(block, 8 * total.shape[2])
    live, at, pitch = channel < tally.channels, tally.partials + part * tally.channels + channel, parts * tally.channels
    gl.store(at, _over_rows(total).to(gl.float64), mask=live)
    product = _over_rows(product).to(gl.float64)
    if tally.x is not None:
        product *= gl.load(tally.inv_std + channel, mask=live).to(gl.float64)
    else:
        gl.store(at + 2 * pitch, pivot.to(gl.float64), mask=live)
        gl.store(at + 3 * pitch, count.to(gl.float64), mask=live)
    gl.store(at + pitch, product, mask=live)


@gluon.jit
def _over_rows(values: gl.tensor) -> gl.tensor:
    return gl.sum(values, 1, keep_dims=True)


@gluon.jit
def _pixels(tally: KernelTally, origin: gl.tuple, row: gl.tensor) -> gl.tuple:
    """Each row's number among all pixels, whether it is within the output, and how many are."""
    pixel, live, pitch, count = row * 0, row >= 0, 1, 1
    for axis in gl.static_range(len(origin) - 1, -1, -1):
        side, size = 1 << tally.shifts[axis], tally.sizes[axis]
        cell = origin[axis] + (row & (side - 1))
        pixel, live, row = pixel + cell * pitch, live & (cell < size), row >> tally.shifts[axis]
        pitch, count = pitch * size, count * gl.minimum(size - origin[axis], side)
    return pixel, live, count
