"""A matrix product as its GPU kernels see it. Layouts and the epilogue are compiled in, and every size is not."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Given
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish, kernel_epilogue, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, begin, grid_for
from dnnkit.backends.gpu.steps import in_slots
from dnnkit.backends.gpu.views import reaches, view_of
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.matmul.problem import BIAS, OUT, A, B, MatmulProblem

CACHE_BYTES = 48 << 20
_BAND = tl.constexpr(8)  # rows of tiles that are taken column by column, so that a wave's operands fit the L2 cache


@dataclass(frozen=True, kw_only=True)
class Varying(MatmulProblem):
    """A product whose rows or terms are only bounded by its arrays' shapes. Each launch is told how many there are."""

    dimension: str
    place: int  # of that number among the launch's addresses


class Matrix(NamedTuple):
    view: Any  # Its channels are the dimension that lies closer together, and its positions are the batch.
    transposed: Any  # whether that dimension is the first


class Sizes(NamedTuple):
    rows: Any
    columns: Any
    terms: Any
    splits: Any  # of each sum. Split s stores its share `split_step * s` elements further on.
    split_step: Any


class Operands(NamedTuple):
    a: Any  # rows by terms
    b: Any  # columns by terms
    out: Any  # rows by columns
    epilogue: Any
    sizes: Any
    batch: Any
    is_split: Any


def specs_of(problem: MatmulProblem) -> tuple[ArraySpec | None, ...]:
    return problem.a, problem.b, problem.bias, problem.out


def arrays_of(problem: MatmulProblem) -> tuple[Any, ...]:
    """An Array or None for each slot."""
    return in_slots(specs_of(problem))


def laid_out(problem: MatmulProblem, slot: int) -> tuple[ArraySpec, bool]:
    """An array with the dimensions of a View, and whether its matrices were transposed for that."""
    batch, rows, columns, terms = problem.matrices
    first, second = {A: (rows, terms), B: (columns, terms), OUT: (rows, columns)}[slot]
    spec = specs_of(problem)[slot]
    assert spec is not None
    distances = [loop.strides[slot] or float("inf") for loop in (first, second)]
    transposed = distances[0] < distances[1] and (second.size > 1 or distances[0] == spec.dtype.size)
    loops = (*((second, first) if transposed else (first, second)), *(batch or [Loop(1, (0,) * (OUT + 1))]))
    shape, strides = zip(*((loop.size, loop.strides[slot]) for loop in loops))
    return replace(spec, shape=shape, strides=strides), transposed


def has_whole_vectors(problem: MatmulProblem, slot: int) -> bool:
    spec = laid_out(problem, slot)[0]
    return views.vector_length(spec) * spec.dtype.size == VECTOR_BYTES


def tile_count(problem: MatmulProblem, rows: int, columns: int) -> int:
    matrices = problem.matrices
    return matrices.products * ceil_div(matrices.rows.size, rows) * ceil_div(matrices.columns.size, columns)


def memory_bytes(problem: MatmulProblem) -> int:
    """For an estimate. Operands that fit the L2 cache count half, since some are found there."""
    return problem.bytes_moved // (1 if problem.bytes_moved > CACHE_BYTES else 2)


def operand_arguments(problem: MatmulProblem, card: Card, splits: int = 1) -> dict[str, Any]:
    """The arguments `grid` and `operands`."""
    grid = grid_for(card, [splits * problem.out.size, problem.a.shape[-1], *reaches(*specs_of(problem))])
    matrices, multiples = [], {"rows": 1, "columns": 1, "terms": 1}
    for slot, names in ((A, ("rows", "terms")), (B, ("columns", "terms")), (OUT, ("rows", "columns"))):
        spec, transposed = laid_out(problem, slot)
        matrices.append(Matrix(view_of(slot, spec, grid)._replace(channels_inner=True), transposed))
        inner = names[not transposed]  # A mask that may end within a vector would split it.
        multiples[inner] = max(multiples[inner], views.vector_length(spec))
    sizes = Sizes(
        **{name: grid.integer(getattr(problem.matrices, name).size, each) for name, each in multiples.items()},
        splits=grid.integer(splits),
        split_step=grid.integer(problem.out.size, views.vector_length(laid_out(problem, OUT)[0])),
    )
    if isinstance(problem, Varying):
        sizes = sizes._replace(**{problem.dimension: Given(problem.place, wide=grid.wide)})
    epilogue = kernel_epilogue(problem.epilogue, problem.dtype, BIAS, problem.bias, grid)
    batch = tuple(map(grid.integer, laid_out(problem, OUT)[0].shape[2:]))
    return {"grid": grid, "operands": Operands._make([*matrices, epilogue, sizes, batch, splits > 1])}


@triton.jit
def begin_product(grid: Grid, operands: Operands, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's split, place in the batch, first row and first column. A spare one is past the last split."""
    program = as_index(tl.program_id(1), grid) * tl.num_programs(0) + tl.program_id(0)
    down, across = tl.maximum(tl.cdiv(operands.sizes.rows, ROWS), 1), tl.cdiv(operands.sizes.columns, COLUMNS)
    rest, tile = program // (down * across), program % (down * across)
    top = tile // (_BAND * across) * _BAND
    height, within = tl.minimum(down - top, _BAND), tile - top * across
    place: tl.tuple = ()
    for axis in tl.static_range(len(operands.batch) - 1, -1, -1):
        place = (rest % operands.batch[axis],) + place  # noqa: RUF005
        rest //= operands.batch[axis]
    top, left = (top + within % height) * ROWS, within // height * COLUMNS
    begin(grid)  # The divisions are slow, so they are done while the kernel before is ending.
    return rest, place, top, left


@triton.jit
def terms_of(grid: Grid, operands: Operands, split: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """The first step of a split, and the one past its last."""
    first, end = as_index(0, grid), tl.cdiv(operands.sizes.terms, DEPTH)
    if operands.is_split:
        share = tl.cdiv(end, operands.sizes.splits)
        first, end = split * share, tl.minimum(split * share + share, end)
    return first, end


@triton.jit
def offsets_of(matrix: Matrix, place: tl.tuple, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """For the tile with those indices, turned as it lies in memory."""
    if matrix.transposed:
        offsets = views.offsets_at(matrix.view, second[:, None], place, first[None, :])
    else:
        offsets = views.offsets_at(matrix.view, first[:, None], place, second[None, :])
    return offsets


@triton.jit
def load_tile(matrix: Matrix, offsets: tl.tensor, first_exists: tl.tensor, second_exists: tl.tensor) -> tl.tensor:
    if matrix.transposed:
        tile = views.load(matrix.view, offsets, second_exists[:, None] & first_exists[None, :]).trans()
    else:
        tile = views.load(matrix.view, offsets, first_exists[:, None] & second_exists[None, :])
    return tile


@triton.jit
def term_step(matrix: Matrix) -> tl.tensor:
    return matrix.view.outer_step if matrix.transposed else matrix.view.channel_step


@triton.jit
def bias_of(operands: Operands, column: tl.tensor) -> tl.tensor:
    return load_bias(operands.epilogue, column[None, :], column[None, :] < operands.sizes.columns)


@triton.jit
def store_tile(
    operands: Operands,
    sums: tl.tensor,
    bias: tl.tensor,
    split: tl.tensor,
    place: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    """The epilogue, and the store."""
    offsets = offsets_of(operands.out, place, row, column)
    if operands.is_split:
        offsets += split * operands.sizes.split_step
    has_row, has_column = row < operands.sizes.rows, column < operands.sizes.columns
    result = finish(operands.epilogue, sums.to(operands.epilogue.alpha.dtype), bias, None)
    if operands.epilogue.blends:
        result += operands.epilogue.beta * load_tile(operands.out, offsets, has_row, has_column).to(result.dtype)
    if operands.out.transposed:
        views.store(operands.out.view, offsets, result.trans(), has_column[:, None] & has_row[None, :])
    else:
        views.store(operands.out.view, offsets, result, has_row[:, None] & has_column[None, :])
