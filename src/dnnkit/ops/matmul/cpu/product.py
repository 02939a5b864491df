"""Planning the general product: its tile, how its operands are read, its tasks, and what all that costs."""

from collections.abc import Iterator
from dataclasses import dataclass

from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.launch import Launch, Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.ops.matmul.cpu.batches import batch_arguments
from dnnkit.ops.matmul.cpu.blocking import WIDEST, Blocking, blockings, segment_of
from dnnkit.ops.matmul.cpu.ends import Ends, is_dense
from dnnkit.ops.matmul.cpu.packing import Packing
from dnnkit.ops.matmul.cpu.tiled import BY_COLUMNS_BYTES, TERMS, Tiled
from dnnkit.ops.matmul.problem import OUT, A, B, MatmulProblem

_TASKS_A_THREAD = 4
_MOST_ROWS = 288  # of a block
_WAITING_COLUMNS = 512  # of a group whose sums wait in scratch for their next segment


@dataclass(frozen=True)
class Product:
    """Unlike a caller's, the arrays of its problem may differ in type, if they share that of their sums."""

    problem: MatmulProblem
    blocking: Blocking
    on_the_fly: bool

    @property
    def variant(self) -> str:
        return self.blocking.name + " on the fly" * self.on_the_fly

    @cached_property
    def packing(self) -> Packing:
        """Of all of b. On the fly, only its way to write a panel is used."""
        batch, _, columns, terms = self.problem.matrices
        own = [Loop(loop.size, loop.strides[B : B + 1]) for loop in (terms, columns, *batch)]
        moving = tuple(loop for loop in own[2:] if loop.strides[0])
        return Packing.of(self.blocking, self.problem.b.dtype, *own[:2], batch=moving)

    @property
    def packed_bytes(self) -> int:
        """Of the workspace that holds b's panels."""
        return 0 if self.on_the_fly or self.problem.b.packed else self.packing.nbytes

    @cached_property
    def _kernel(self) -> Tiled:
        (batch, rows, columns, terms), a, operand = self.problem.matrices, self.problem.a.dtype, self.blocking.operand
        if is_dense(terms, A, a):
            has_whole_steps = self.blocking.tile.step_inputs == 1 or terms.size % 2 == 0
            reading = "in place" if a == operand and has_whole_steps else "copied"
        elif not is_dense(rows, A, a):
            reading = "gathered"
        else:  # A stride of many lines, a power of two, would use only a few sets of the cache.
            is_ready = a == operand == a.accumulator and terms.strides[A] % (4 * CACHE_LINE) and not self.on_the_fly
            reading = "by columns" if is_ready else "transposed"
        writer = self.packing.writer if self.on_the_fly else None
        return Tiled(self.blocking, a, reading, writer, Ends.of(self.problem, columns), len(batch))

    @property
    def _segment(self) -> int:
        return segment_of(self.problem.matrices.terms.size)

    @cached_property
    def _block_rows(self) -> int:
        """Packing on the fly is repeated for each block, so there the blocks are taller."""
        blocking, rows = self.blocking, max(self.problem.matrices.rows.size, 1)
        room = blocking.target.cache_bytes // (2 if self.on_the_fly else 4)
        fitting = min(max(room // (self._segment * blocking.operand.size), 48), _MOST_ROWS)
        if self._kernel.reading == "by columns":
            return min(BY_COLUMNS_BYTES // blocking.operand.size, rows)
        return min(round_up(even_share(rows, fitting), blocking.rows), rows)

    @cached_property
    def cycles(self) -> float:
        """For one thread, with any packing that a call does."""
        matrices, blocking = self.problem.matrices, self.blocking
        rows, terms, columns = matrices.rows.size, matrices.terms.size, matrices.columns.size
        blocks = ceil_div(rows, self._block_rows)
        cycles = matrices.products * (blocking.cycles(rows, terms, columns, blocks) + 200)
        if self.on_the_fly:
            vectors = matrices.products * blocks * terms * round_up(columns, blocking.width) / blocking.lanes
            return cycles + vectors * self.packing.writer.vector_cycles
        return cycles + (self.packing.cycles + 3000) * (not self.problem.b.packed)

    def work(self, threads: int) -> Work:
        """More threads cut it into more tasks, which changes no sum, and never needs more scratch."""
        matrices, blocking, kernel, segment = self.problem.matrices, self.blocking, self._kernel, self._segment
        _, rows, columns, terms = matrices
        size, tiles, height = blocking.operand.accumulator.size, ceil_div(columns.size, blocking.span), self._block_rows
        waits = terms.size > segment and not kernel.ends.sums_in_place
        widest = even_share(max(tiles, 1), _WAITING_COLUMNS // blocking.span) if waits else max(tiles, 1)

        wanted = ceil_div(threads * _TASKS_A_THREAD if threads > 1 else 1, max(matrices.products, 1))
        if 0 < tiles * ceil_div(rows.size, height) < wanted:
            height = min(round_up(ceil_div(rows.size, ceil_div(wanted, tiles)), 2 * blocking.rows), height)
        blocks = ceil_div(rows.size, height)
        group = min(max(tiles // ceil_div(wanted, max(blocks, 1)), 1), widest)
        groups = ceil_div(tiles, group)

        scratch = {
            "bias": blocking.span * size,
            **kernel.ends.scratch((widest if waits else 1) * height * blocking.span),
        }
        transposed = kernel.reading == "transposed"
        pitch = odd_lines(round_up(height, WIDEST) * size if transposed else segment * blocking.operand.size)
        if kernel.reading not in ("in place", "by columns"):
            scratch["inputs"] = pitch * (segment // blocking.tile.step_inputs if transposed else height)
        panel_bytes = segment * blocking.term_bytes if self.on_the_fly else self.packing.panel_bytes
        if self.on_the_fly:
            scratch["panels"] = blocking.abreast * panel_bytes
        arguments = {
            **{"groups": groups, "blocks": blocks, "block_rows": height, "group_columns": group * blocking.span},
            **{"segment": segment, "sum_rows": height * waits, "staged_pitch": pitch, "panel_bytes": panel_bytes},
            **{"a.row": rows.strides[A], "a.term": terms.strides[A], "out.row": rows.strides[OUT]},
            **{"b.column": columns.strides[B], "b.term": terms.strides[B]},
            "looks_ahead": not self.on_the_fly and blocking.looks_ahead(height, self.packing.nbytes),
            **batch_arguments(matrices.batch if self.on_the_fly else self._over_panels()),
            **Ends.arguments(self.problem, columns),
        }
        return Work(kernel, matrices.products * blocks * groups, arguments, scratch)

    def _over_panels(self) -> list[Loop]:
        """The batch's loops, with b's strides those of its packed form."""
        loops, stride = [], self.packing.panels * self.packing.panel_bytes
        for loop in reversed(self.problem.matrices.batch):
            strides = list(loop.strides)
            if strides[B]:
                strides[B], stride = stride, stride * loop.size
            loops.append(Loop(loop.size, tuple(strides)))
        return loops[::-1]

    def launch(self, threads: int, settings: Settings) -> Launch:
        """It takes a, b or its panels, the bias, the result, and the rows and terms, which may be under the plan's."""
        return Launch(self.blocking.linked(self.work(threads)), TERMS + 1, threads, settings)


def products(problem: MatmulProblem, dtype: DType) -> Iterator[Product]:
    """The ways to multiply, at the precision of `dtype`."""
    for blocking in blockings(targets.current(dtype), dtype, problem.matrices.rows.size):
        if problem.b.dtype != dtype:  # Narrow panels would round it.
            blocking = blocking._replace(stored=blocking.operand)
        for on_the_fly in (False,) if problem.b.packed else (True, False):
            yield Product(problem, blocking, on_the_fly)
