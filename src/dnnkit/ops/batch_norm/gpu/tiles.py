"""Finding, loading and storing a block's tiles and its channels' values.

A place is a pair: the index into each loop, and which lanes lie within the arrays.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import triton
import triton.language as tl

from dnnkit.ops.batch_norm.gpu.layer import Layer, Operand


@triton.jit
def digits(number: tl.tensor, sizes: tl.tuple, FIRST: tl.constexpr = 0) -> tl.tuple:
    """The index into each loop from the FIRST on, innermost first."""
    found: tl.tuple = ()
    for loop in tl.static_range(FIRST, len(sizes)):
        if loop == len(sizes) - 1:
            found += (number,)
        else:
            found += (number % sizes[loop],)
            number //= sizes[loop]
    return found


@triton.jit
def channels_of(layer: Layer, block: tl.tensor, SPACING: tl.constexpr = 1) -> tl.tuple:
    """The place of a block's channels: a row of them, or just one. With a SPACING of 8, columns are a mask's bytes."""
    if layer.across:
        spread = tl.cdiv(layer.columns, layer.COLUMNS)
        column = block % spread * (layer.COLUMNS // SPACING) + tl.arange(0, layer.COLUMNS // SPACING)[None, :]
        index, live = (column,) + digits(block // spread, layer.channel_sizes, 1), column * SPACING < layer.columns
    else:
        index, live = digits(block, layer.channel_sizes), block < layer.blocks
    return index, live


@triton.jit
def corner_of(layer: Layer, tile: tl.tensor) -> tl.tuple:
    """How many tiles lie above this one, and how many along the run before it."""
    if layer.across:
        down, along = tile, tile * 0
    else:
        spread = tl.cdiv(layer.columns, layer.COLUMNS)
        down, along = tile // spread, tile % spread
    return down, along


@triton.jit
def place_of(layer: Layer, block: tl.tensor, tile: tl.tensor, SPACING: tl.constexpr = 1) -> tl.tuple:
    index, live = channels_of(layer, block, SPACING)
    down, along = corner_of(layer, tile)
    if not layer.across:
        column = along * (layer.COLUMNS // SPACING) + tl.arange(0, layer.COLUMNS // SPACING)[None, :]
        index, live = index + (column,), column * SPACING < layer.columns
    row = down * layer.ROWS + tl.arange(0, layer.ROWS)[:, None]
    return index + digits(row, layer.row_sizes), live & (row < layer.rows)


@triton.jit
def count_of(layer: Layer, tile: tl.tensor) -> tl.tensor:
    """The elements that a tile holds of each of its channels."""
    down, along = corner_of(layer, tile)
    count = tl.minimum(layer.rows - down * layer.ROWS, layer.ROWS)
    if not layer.across:
        count *= tl.minimum(layer.columns - along * layer.COLUMNS, layer.COLUMNS)
    return count


@triton.jit
def channel_sums(layer: Layer, values: tl.tensor) -> tl.tensor:
    """Of a tile, shaped like the place of its channels."""
    return tl.sum(values, 0, keep_dims=True) if layer.across else tl.sum(values)


@triton.jit
def folded(layer: Layer, values: tl.tensor) -> tl.tensor:
    """Adds the rows of a tile that one thread holds, so that running sums take fewer registers."""
    return tl.sum(values.reshape(layer.FOLD, layer.ROWS // layer.FOLD, layer.COLUMNS), 0)


@triton.jit
def offsets_of(operand: Operand, index: tl.tuple) -> tl.tensor:
    offsets = index[0] * operand.steps[0]
    for loop in tl.static_range(1, len(operand.steps)):
        offsets = offsets + index[loop] * operand.steps[loop]
    return offsets


@triton.jit
def load(operand: Operand, place: tl.tuple, LAST: tl.constexpr = False, KEEP: tl.constexpr = False) -> tl.tensor:
    """As float32 or float64, with 0 outside the array.

    LAST tells the cache that nothing will read it again, and KEEP that something soon will.
    """
    POLICY: tl.constexpr = "evict_first" if LAST else "evict_last" if KEEP else ""
    stored = tl.load(operand.start + offsets_of(operand, place[0]), mask=place[1], other=0.0, eviction_policy=POLICY)
    return stored.to(tl.float64 if stored.dtype == tl.float64 else tl.float32)


@triton.jit
def store(operand: Operand, place: tl.tuple, values: tl.tensor, YIELDS: tl.constexpr = False) -> None:
    """Unless nobody wants it. A result that YIELDS leaves the cache before the inputs that are yet to be read again."""
    if operand.present:
        ELEMENT: tl.constexpr = operand.start.dtype.element_ty
        values = values.to(tl.float64 if tl.float64 == ELEMENT else tl.float32)
        if tl.int8 == ELEMENT:  # Beside 1.5 * 2**23 a float has no fraction.
            values = tl.minimum(tl.where(values > -128, values, -128.0), 127.0) + 12582912.0 - 12582912.0
        pointers = operand.start + offsets_of(operand, place[0])
        tl.store(pointers, values.to(ELEMENT), mask=place[1], eviction_policy="evict_first" if YIELDS else "")


@triton.jit
def load_bits(layer: Layer, block: tl.tensor, tile: tl.tensor) -> tl.tensor:
    if layer.mask_in_bytes:
        index, live = place_of(layer, block, tile, 8)
        packed = tl.load(layer.arrays.mask.start + offsets_of(layer.arrays.mask, index), mask=live, other=0).to(
            tl.int32
        )
        bits = (packed[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]).reshape(layer.ROWS, layer.COLUMNS)
    else:
        index, live = place_of(layer, block, tile)
        number = offsets_of(layer.arrays.mask, index)
        bits = (
            tl.load(layer.arrays.mask.start + (number >> 3), mask=live, other=0).to(tl.int32)
            >> (number & 7).to(tl.int32)
            & 1
        )
    return bits != 0


@triton.jit
def store_bits(layer: Layer, block: tl.tensor, tile: tl.tensor, bits: tl.tensor) -> None:
    index, live = place_of(layer, block, tile, 8)
    octets = bits.reshape(layer.ROWS, layer.COLUMNS // 8, 8)
    packed = tl.sum(tl.where(octets, (1 << tl.arange(0, 8))[None, None, :], 0), 2)
    tl.store(layer.arrays.mask.start + offsets_of(layer.arrays.mask, index), packed.to(tl.uint8), mask=live)
