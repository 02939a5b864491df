"""Working through a problem in boxes of images and positions, so that its workspace stays within a limit."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dnnkit.backends.gpu.steps import Array, Step
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.layer import arrays_of
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, fits
from dnnkit.ops.conv.problem import ConvProblem

USUAL_BYTES = 256 << 20  # Larger pieces would be no faster.
MOST_PIECES = 1024  # because each has launches of its own, which are prepared ahead

Box = tuple[int, ...]  # images, then outputs along each axis


@dataclass(frozen=True, slots=True)
class _Part(Axis):
    """Some outputs of an axis. Cropping the others away must not change what circular padding repeats."""

    whole_period: int = 1

    @property
    def period(self) -> int:
        return self.whole_period


def piece_bytes(settings: Settings) -> int:
    """The workspace that one piece may take."""
    return USUAL_BYTES if settings.workspace_limit is None else min(settings.workspace_limit, USUAL_BYTES)


def in_pieces(
    problem: ConvProblem,
    settings: Settings,
    solve: Callable[[ConvProblem, Settings], Variant],
    *,
    grain: Sequence[int] = (),
    adds: bool = False,
) -> Variant:
    """`solve` on the largest pieces that fit, or else on the smallest.

    grain: for each axis, the outputs that belong together.
    adds: whether the pieces sum into `w`, so that all but the first add to it.
    """
    limit = piece_bytes(settings)
    room, sizes = replace(settings, workspace_limit=limit), (problem.batch, *problem.out.shape[2:])
    box, first = sizes, solve(problem, room)
    if fits(first, room):
        return first
    whole_bytes, smaller = first.workspace_bytes, list(_smaller_boxes(sizes, (1, *(grain or [1] * len(sizes[1:])))))
    for box in smaller:
        if box is smaller[-1] or whole_bytes * math.prod(box) <= limit * math.prod(sizes):
            first = solve(_piece(problem, [range(side) for side in box])[0], room)
            if fits(first, room):
                break

    def steps() -> list[Step]:
        recipe, within_first = Recipe(problem, room), replace(room, workspace_limit=first.workspace_bytes)
        cuts = [[range(size)[start : start + side] for start in range(0, size, side)] for size, side in zip(sizes, box)]
        for number, ranges in enumerate(itertools.product(*cuts)):
            piece, arrays = _piece(problem, ranges)
            if adds and number:
                piece = replace(piece, epilogue=replace(piece.epilogue, beta=1.0))
            recipe.add(solve(piece, within_first) if number else first, *arrays)
        whole = recipe.variant(first.name)
        assert whole.scratch_bytes == first.scratch_bytes, "no piece is larger than the first"
        return whole.steps()

    return replace(first, seconds=first.seconds * _count(sizes, box), steps=steps)


def _count(sizes: Box, box: Box) -> int:
    return math.prod(map(ceil_div, sizes, box))


def _smaller_boxes(sizes: Box, grain: Box) -> Iterator[Box]:
    """Each is about half of the one before. Outer dimensions shrink first."""
    box = list(sizes)
    for dimension, least in enumerate(grain):
        while box[dimension] > least:
            box[dimension] = round_up(ceil_div(box[dimension], 2), least)
            if _count(sizes, tuple(box)) > MOST_PIECES:
                return
            yield tuple(box)


def _piece(problem: ConvProblem, ranges: Sequence[range]) -> tuple[ConvProblem, tuple[Array | None, ...]]:
    images, *outputs = ranges
    x, w, bias, residual, out = arrays_of(problem)
    x, out = x.sliced(images), out.sliced(images, None, *outputs)
    residual = residual and residual.sliced(images, None, *outputs)
    axes = []
    for axis, taken in zip(problem.axes, outputs):
        before, after = axis.before - taken.start * axis.stride, axis.after - (axis.output - taken.stop) * axis.stride
        axes.append(_Part(axis.size, axis.window, axis.stride, axis.dilation, before, after, axis.period))
    piece = replace(problem, x=x.spec, residual=residual and residual.spec, out=out.spec, axes=tuple(axes))
    return piece, (x, w, bias, residual, out)
