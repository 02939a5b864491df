"""One product of matrices on convolution's Hopper kernel: rows are pixels, and each column of `b` is a filter."""

import functools
from dataclasses import replace

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu import hopper
from dnnkit.ops.conv.gpu.boxes import DEPTH
from dnnkit.ops.conv.gpu.layer import Phase
from dnnkit.ops.conv.gpu.variant import Variant, on_arrays
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.matmul.gpu.operands import CACHE_BYTES, arrays_of, laid_out, memory_bytes, tile_count
from dnnkit.ops.matmul.problem import OUT, A, B, MatmulProblem


def variants(problem: MatmulProblem, card: Card) -> list[Variant]:
    batch, rows, columns, terms = problem.matrices
    if len(batch) > 1 or any(loop.strides[B] for loop in batch) or not problem.operations:
        return []
    if problem.out.dtype != problem.dtype:
        return []

    def image(spec: ArraySpec, slot: int, channels: Loop) -> ArraySpec:
        loops = batch[0] if batch else Loop(1, (0,) * (OUT + 1)), channels, rows
        return replace(spec, shape=tuple(each.size for each in loops), strides=tuple(e.strides[slot] for e in loops))

    w, backwards = laid_out(problem, B)
    convolution = (Phase if backwards else ConvProblem)(
        x=image(problem.a, A, terms),
        w=replace(w, shape=(*w.shape[:2], 1)),
        bias=problem.bias,
        residual=None,
        out=image(problem.out, OUT, columns),
        axes=(Axis(rows.size),),
        groups=1,
        padding_mode="zeros",
        epilogue=problem.epilogue,
    )
    a, b, bias, out = arrays_of(problem)
    found = hopper.variants(convolution, card, functools.partial(_seconds, problem, card))
    return [on_arrays(each, problem, a, b, bias, None, out) for each in found]


def _seconds(problem: MatmulProblem, card: Card, rows: int, columns: int, teams: int) -> float:
    """Fitted together with the other kernels' estimates, which convolution's own was not."""
    height = problem.matrices.rows.size
    column_ns = 1.6 if height > 256 else 1.9  # Few rows leave few programs to ask for the same columns together.
    step_ns = max(rows * columns / 45, 1.6 * min(rows, height) + column_ns * columns, 150)
    products_ns, epilogue_ns = problem.matrices.terms.size // DEPTH * step_ns, 480 + rows * columns / 30
    tile_ns, count = max(products_ns, (products_ns + epilogue_ns) / teams), tile_count(problem, rows, columns)
    # Tiles go row by row, so every wave reads much of `b` again.
    again = problem.b.nbytes // 5 * (ceil_div(count, card.multiprocessors) - 1) if problem.b.nbytes > CACHE_BYTES else 0
    moved = memory_bytes(problem) + again
    seconds = cost.seconds(card, programs=count, resident=1, busy_ns=tile_ns, alone_ns=tile_ns, memory_bytes=moved)
    return seconds + (epilogue_ns * 1e-9 if teams > 1 else 0)
