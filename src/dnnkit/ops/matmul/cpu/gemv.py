"""The algorithm "gemv": one row of a, or one column of b, against a matrix that is not packed first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.core.arrays import addresses, unpacked
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.matmul.cpu.batches import batch_arguments
from dnnkit.ops.matmul.cpu.blocking import LONGEST_SEGMENT, WIDEST
from dnnkit.ops.matmul.cpu.ends import Ends, is_dense
from dnnkit.ops.matmul.cpu.single_row import SingleRow
from dnnkit.ops.matmul.cpu.tiled import TERMS
from dnnkit.ops.matmul.problem import BIAS, OUT, A, B, MatmulProblem, Matrices

_NEAR = 4096  # values that stay in the nearest cache while the matrix passes through it


@dataclass(frozen=True)
class RowProduct:
    problem: MatmulProblem

    @property
    def is_swapped(self) -> bool:
        """Whether b is the row, as in the transpose of the product. A launch then takes b first."""
        return self.problem.matrices.rows.size > 1

    @cached_property
    def _matrices(self) -> Matrices:
        batch, rows, columns, terms = matrices = self.problem.matrices
        if not self.is_swapped:
            return matrices

        def swapped(loop: Loop) -> Loop:
            return Loop(loop.size, tuple(loop.strides[array] for array in (B, A, BIAS, OUT)))

        return Matrices(tuple(map(swapped, batch)), swapped(columns), swapped(rows), swapped(terms))

    @cached_property
    def _kernel(self) -> SingleRow:
        problem, (batch, _, columns, terms) = self.problem, self._matrices
        row, matrix = (problem.b.dtype, problem.a.dtype) if self.is_swapped else (problem.a.dtype, problem.b.dtype)
        sizes = {
            name: loop.size for name, loop in (("columns", columns), ("terms", terms)) if is_dense(loop, B, matrix)
        }
        dense, ends = max(sizes, key=sizes.__getitem__, default=None), Ends.of(problem, columns)
        return SingleRow(
            targets.current(row.accumulator), row, is_dense(terms, A, row), matrix, dense, ends, len(batch)
        )

    @property
    def cycles(self) -> float:
        kernel, matrices = self._kernel, self._matrices
        along, across = (matrices.columns, matrices.terms)[:: -1 if kernel.dense == "terms" else 1]
        vectors = across.size * ceil_div(along.size, kernel.target.lanes(kernel.row))
        nbytes = along.size * across.size * kernel.matrix.size
        # From beyond the core's cache, its many streams come a little slower than packed panels do.
        reading = nbytes / (14 if nbytes > kernel.target.cache_bytes else 32)
        return matrices.products * (max(vectors * (1 if kernel.dense else 40), reading) + 3 * across.size + 100)

    def work(self, threads: int) -> Work:
        kernel, matrices = self._kernel, self._matrices
        batch, _, columns, terms = matrices
        share = ceil_div(columns.size, ceil_div(threads, max(matrices.products, 1)))
        width = round_up(even_share(max(share, 1), _NEAR), WIDEST)
        groups, size = ceil_div(columns.size, width), kernel.row.accumulator.size
        segment = _NEAR if kernel.dense == "terms" else LONGEST_SEGMENT
        arguments = {
            **{"groups": groups, "group_columns": width, "segment": segment},
            **{"a.term": terms.strides[A], "b.term": terms.strides[B], "b.column": columns.strides[B]},
            **batch_arguments(batch),
            **Ends.arguments(self.problem, columns),
        }
        most = min(round_up(columns.size, WIDEST), _NEAR) + WIDEST
        scratch = {
            "row": min(round_up(terms.size, WIDEST), segment) * size,
            **kernel.ends.scratch(most),
            "partial": most * size,
        }
        return Work(kernel, matrices.products * groups, arguments, scratch)

    def launch(self, threads: int, settings: Settings) -> Launch:
        """It takes what that of a `Product` does."""
        return Launch(self.work(threads), TERMS + 1, threads, settings)


def why_not(problem: MatmulProblem, settings: Settings) -> str | None:
    rows, columns = problem.matrices.rows.size, problem.matrices.columns.size
    return f"needs a single row or a single column, got {rows} by {columns}" if min(rows, columns) > 1 else None


def candidates(problem: MatmulProblem, settings: Settings) -> Iterator[Candidate]:
    product = RowProduct(problem)
    scratch_bytes, order = product.work(1).scratch_bytes, (B, A) if product.is_swapped else (A, B)

    def build() -> Kernel:
        threads = threads_within(settings, product.cycles, 0, scratch_bytes)
        launch, terms = product.launch(threads, settings), problem.matrices.terms.size

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            if problem.b.packed:
                (at[B],) = addresses([unpacked(arrays[B])])
            scratch = borrow(launch.scratch_bytes)
            launch.run(scratch.address, at[order[0]], at[order[1]], at[BIAS], at[OUT], 1, terms)
            give_back(scratch)

        return Kernel(run, launch.scratch_bytes)

    yield Candidate("in place", product.cycles / CLOCK, scratch_bytes, build)
