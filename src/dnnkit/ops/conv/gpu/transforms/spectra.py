"""Fourier transforms of tiles, and the products of their spectra.

Spectra stay as PyTorch lays them out, with the frequency innermost, so each thread takes one frequency and a small
matrix of complex sums. A deep layer is bound by those multiply-adds, and a depthwise one by memory.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import Pointer, real
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import Array, Step
from dnnkit.core.integers import ceil_div
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.variant import Variant

_FREQUENCIES = 32  # in a program, which is one warp
_BORROWED_COPIES = 4  # of the spectra, at the most, within one of PyTorch's transforms
_HOST_NS = 15_000  # of such a call


def spectrum_shape(lengths: tuple[int, ...]) -> tuple[int, ...]:
    """A real tile needs half of its last axis. A complex number is a pair."""
    return *lengths[:-1], lengths[-1] // 2 + 1, 2


def transforming(tiles: ArraySpec, spectra: ArraySpec, card: Card, *, inverse: bool = False) -> Variant:
    """Takes the tiles and the spectra, which both have one dimension before the tile's. Neither way is scaled."""
    lengths = tiles.shape[1:]
    dimensions = tuple(range(1, len(tiles.shape)))

    def work(cells: Any, pairs: Any) -> None:
        if inverse:
            torch.fft.irfftn(torch.view_as_complex(pairs), lengths, dimensions, norm="forward", out=cells)
        else:
            torch.fft.rfftn(cells, lengths, dimensions, out=torch.view_as_complex(pairs))

    passes = sum(length > 1 for length in lengths) + 1 + inverse
    seconds = _HOST_NS * 1e-9 + cost.pass_seconds(card, 2.4 * passes * spectra.nbytes)
    borrowed = _BORROWED_COPIES * (spectra.nbytes + 512)
    return Variant("fft", seconds, lambda: [Step(work, (Array(tiles, 0), Array(spectra, 1)))], borrowed_bytes=borrowed)


class Matrices(NamedTuple):
    """One matrix of spectra for each group. Steps count spectra."""

    group_step: Any
    row_step: Any
    column_step: Any


@dataclass(frozen=True, kw_only=True)
class Product:
    """out[i, j] = scale * sum over r of left[i, r] * conjugate(right[j, r]), for each group and frequency."""

    groups: int
    rows: int
    columns: int
    depth: int
    left: Matrices
    right: Matrices
    out: Matrices
    scale: float
    adds: bool = False  # to what `out` holds
    sums_tiles: bool = False  # Otherwise the rows are tiles, whose number must not shape the kernel.


def multiplying(product: Product, specs: tuple[ArraySpec, ArraySpec, ArraySpec], card: Card) -> Variant:
    """Takes left, right and out."""
    frequencies = math.prod(specs[0].shape[1:-1])
    side = 8 if specs[0].dtype.size == 4 else 4
    rows = min(triton.next_power_of_2(product.rows), side) if product.sums_tiles else side
    columns = min(triton.next_power_of_2(product.columns), side)
    blocks = ceil_div(product.columns, columns), ceil_div(product.rows, rows), ceil_div(frequencies, _FREQUENCIES)
    count = math.prod(blocks) * product.groups
    step_ns = specs[0].dtype.size * max(0.25 * rows * columns, 1.3 * (rows + columns))
    seconds = cost.seconds(
        card,
        programs=count,
        resident=8 if rows * columns > 16 else 32,
        busy_ns=product.depth * step_ns + 4 * rows * columns,
        alone_ns=product.depth * (4 * step_ns + 200) + 1000,
        memory_bytes=sum(spec.nbytes for spec in specs),
    )
    program = functools.partial(_program, product, specs, card, frequencies, (rows, columns), blocks)
    return Variant.on(specs, "product", seconds, program)


def _program(
    product: Product,
    specs: tuple[ArraySpec, ...],
    card: Card,
    frequencies: int,
    tile: tuple[int, int],
    blocks: tuple[int, ...],
) -> Program:
    grid, dtype = grid_for(card, [spec.size + 16 * frequencies for spec in specs]), specs[0].dtype

    def operand(slot: int, steps: Matrices) -> tuple[Any, ...]:
        return Pointer(slot, dtype, aligned=True), *(grid.integer(2 * frequencies * step, 2) for step in steps)

    arguments = {
        "grid": grid,
        "left": operand(0, product.left),
        "right": operand(1, product.right),
        "out": operand(2, product.out),
        "sizes": (
            *map(grid.integer, (product.groups, product.rows, product.columns, product.depth)),
            grid.integer(2 * frequencies, 2),
        ),
        "blocks": tuple(map(grid.integer, blocks)),
        "scale": real(product.scale, dtype),
        "ROWS": tile[0],
        "COLUMNS": tile[1],
        "LANES": 2 * _FREQUENCIES,
        "ADDS": product.adds,
    }
    return Program(kernel=_multiply_spectra, arguments=arguments, count=math.prod(blocks) * product.groups, warps=1)


@triton.jit
def _multiply_spectra(
    grid: Grid,
    left: tl.tuple,
    right: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    blocks: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """An operand is its start, and then the steps of its Matrices in elements."""
    groups, rows, columns, depth, lanes = sizes
    program = begin(grid)
    column = program % blocks[0] * COLUMNS + tl.arange(0, COLUMNS)[None, :, None]
    row = program // blocks[0] % blocks[1] * ROWS + tl.arange(0, ROWS)[:, None, None]
    lane = program // (blocks[0] * blocks[1]) % blocks[2] * LANES + tl.arange(0, LANES)[None, None, :]
    group = program // (blocks[0] * blocks[1] * blocks[2])
    live = (lane < lanes) & (group < groups)
    lefts = left[0] + group * left[1] + row * left[2] + lane
    rights = right[0] + group * right[1] + column * right[2] + lane

    reals = tl.zeros((ROWS, COLUMNS, LANES // 2), scale.dtype)
    imaginaries = tl.zeros_like(reals)
    for step in range(depth):
        a, b = _parts(tl.load(lefts + as_index(step, grid) * left[3], mask=live & (row < rows), other=0.0))
        c, d = _parts(tl.load(rights + as_index(step, grid) * right[3], mask=live & (column < columns), other=0.0))
        reals = reals + a * c + b * d
        imaginaries = imaginaries + b * c - a * d

    result = scale * tl.join(reals, imaginaries).reshape(ROWS, COLUMNS, LANES)
    pointers = out[0] + group * out[1] + row * out[2] + column * out[3] + lane
    exists = live & (row < rows) & (column < columns)
    if ADDS:
        result += tl.load(pointers, mask=exists, other=0.0)
    tl.store(pointers, result, mask=exists)


@triton.jit
def _parts(pairs: tl.tensor) -> tl.tuple:
    return pairs.reshape(pairs.shape[0], pairs.shape[1], pairs.shape[2] // 2, 2).split()
